import pytest
import torch
import torch.nn.functional as F

import torchweld
from tests.registry.embedding import SPEC, call
from tests.support.accuracy import check
from tests.support.running import assert_same_bits, evaluate
from tests.support.spec import Maker, kernel_targets, main_targets, on_targets


@pytest.mark.parametrize("padding_idx", [None, 1, -2])
def test_the_reference_is_pytorchs(padding_idx):
    arguments = call(Maker(dtype=torch.float64), (3, 20), 7, 5, padding_idx=padding_idx)
    torch.testing.assert_close(evaluate(SPEC, SPEC.reference, arguments), evaluate(SPEC, F.embedding, arguments))


@on_targets(SPEC, choose=main_targets)
def test_a_very_frequent_id_loses_nothing_to_rounding(target):
    arguments = call(Maker(target.device, torch.bfloat16), (70001,), 300, 16, frequent=0.9, backend=target.backend)
    upstream = {"out": arguments["weight"].new_ones(70001, 16)}
    counts = arguments["input"].bincount(minlength=300).bfloat16()
    assert torch.equal(evaluate(SPEC, SPEC.function, arguments, upstream=upstream)["dweight"].T, counts.expand(16, -1))


@on_targets(SPEC, choose=main_targets)
def test_a_nan_reaches_only_its_own_row(target):
    arguments = call(target.maker(), (400,), 9, 24, frequent=0.5, padding_idx=2, backend=target.backend)
    poisoned = (arguments["input"] == 2) | (arguments["input"] == 4)
    upstream = {"out": target.maker().normal(400, 24).masked_fill(poisoned[:, None], torch.nan)}
    gradient = evaluate(SPEC, SPEC.function, arguments, upstream=upstream)["dweight"]
    assert gradient.isnan().any(1).tolist() == [row == 4 for row in range(9)] and not gradient[2].any()


@on_targets(SPEC, choose=kernel_targets)
def test_many_rows_and_tokens(target):
    arguments = call(target.maker(), (70001,), 66000, 40, frequent=0.3)
    first = check(SPEC, target, arguments)
    assert_same_bits(evaluate(SPEC, SPEC.function, arguments, upstream=first.upstream), first)


def test_autograd_keeps_only_the_ids():
    arguments, saved = SPEC.typical(Maker(), 70), []
    arguments["weight"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        torchweld.embedding(**arguments)
    assert saved == [arguments["input"].data_ptr()]


@pytest.mark.full
@pytest.mark.xdist_group("huge")
@on_targets(SPEC, choose=kernel_targets)
def test_past_32_bits(target):
    size = 2**20 + 3
    weight = torch.zeros(size, 4096, device="cuda", dtype=target.dtype)
    weight[-3:].normal_()
    ids = torch.arange(size, device="cuda")
    ids[-2] = 0
    out = torchweld.embedding(ids, weight.requires_grad_())
    expected = weight[-3:].detach() * torch.tensor([[1], [0], [1]], device="cuda")
    assert torch.equal(out[-3:], expected)
    assert torch.equal(torch.autograd.grad(out, weight, out.detach())[0][-3:], expected)
    del weight, out
    torch.cuda.empty_cache()  # other processes share the card


def test_the_module_stands_in_for_pytorchs():
    theirs = torch.nn.Embedding(9, 5, padding_idx=-1)
    ours = torchweld.nn.Embedding.from_pretrained(theirs.weight.detach().clone(), freeze=False, padding_idx=-1)
    ids = Maker().integers(9, 4, 20)
    for module in (theirs, ours):
        module(ids).exp().sum().backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}, {"sparse": True}], ids=str)
def test_the_module_refuses_what_it_lacks(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        torchweld.nn.Embedding(9, 5, **option)
