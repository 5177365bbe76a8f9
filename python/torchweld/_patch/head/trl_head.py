"""TRL's chunked LM head, which its trainers put in the place of a model's `forward`.

That `forward` calls the backbone itself, and gives the hidden states to an autograd Function that it finds by a global
name. A copy of it finds `_Logprobs` under that name, so TRL keeps its handling of peft, FSDP and the router's loss.
"""

import functools
import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._autograd import differentiates_once
from torchweld._ops.linear_loss import linear_logprobs
from torchweld._patch.batch.labels import with_labels
from torchweld._patch.code import copy_function, home, parameters_of
from torchweld._patch.deferred import CallVariable
from torchweld._patch.guards import are_plain, beside, can_run, matmul_dtype
from torchweld._patch.head.logits import UnlabelledTokens
from torchweld._patch.probe import agrees, noise, probing
from torchweld._patch.recompute import AsInForward
from torchweld._patch.subclass import Finding, Rule, are_transforms_active, by_name, rule_of, trace_time_constant
from torchweld._patch.wrappers import insert_link, links_of

_FUNCTION = "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"),
    *("outputs", "support_ids", "score_ids", "vocab_size"),
)
_STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # in the order of the Function's results
_entropy_has_gradient = AsInForward()
_unlabelled = CallVariable()
UNKNOWN_HEAD = "this trainer or release of TRL has an LM head that torchweld does not know"


@dataclass(frozen=True)
class TrlHead(Rule):
    """While a model has this rule, the link that `insert_head` made runs the copy."""

    strict: bool


class _LateEntropy(torch.autograd.Function):
    """Gives the entropy a gradient that costs nothing unless it is asked for. Most trainers only log the entropy."""

    @staticmethod
    def forward(context: Any, entropy: Tensor, owner: "_Logprobs", options: Any, *head: Any) -> Tensor:
        context.owner, context.options = owner, options
        context.set_materialize_grads(False)
        context.save_for_backward(*head)
        return entropy.clone()

    @staticmethod
    @differentiates_once
    def backward(context: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:  # DDP's search for unused parameters reaches every output.
            return (None,) * len(context.needs_input_grad)
        context.owner.differentiates_entropy = True
        needed = context.needs_input_grad[3:]
        head = [
            x.detach().requires_grad_() if is_needed else x
            for x, is_needed in zip(context.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            _, entropy = linear_logprobs(*head, return_entropy=True, **context.options)
        leaves = [x for x, is_needed in zip(head, needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(entropy, leaves, upstream))
        return None, None, None, *(next(gradients) if is_needed else None for is_needed in needed)


class _Logprobs:
    """Stands in for TRL's Function, and runs that for a call which `linear_logprobs` does not serve."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.differentiates_entropy = False

    def _expects_entropy_gradient(self) -> bool:
        """A compiled backward sends a gradient to every result, if only of zeros."""
        if torch.compiler.is_compiling():
            return True
        # A checkpoint's recomputation must not use what backward has learnt since the first pass.
        is_first_pass = torch._C._current_autograd_node() is None
        return _entropy_has_gradient.holds(self, self.differentiates_entropy and is_first_pass)

    def apply(self, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        if kwargs or len(args) != len(_PARAMETERS):
            return self.stock.apply(*args, **kwargs)
        hidden, weight, bias, target, temperature, _, cap, scale, outputs, support_ids, score_ids, classes = args
        is_known = support_ids is None and score_ids is None and {*outputs} <= {"log_probs", *_STATISTICS}
        if not (is_known and scale > 0 and are_plain(weight, bias) and can_run("linear_cross_entropy", hidden)):
            return self.stock.apply(*args)

        if classes is not None and classes < len(weight):
            weight, bias = weight[:classes], None if bias is None else bias[:classes]
        dtype = matmul_dtype(hidden)
        hidden = hidden.to(dtype)
        head = hidden, weight.to(dtype), target, beside(hidden, bias)
        options: dict[str, Any] = {"temperature": temperature / scale, "softcap": None if cap is None else cap / scale}
        has_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in head)
        with_entropy = self._expects_entropy_gradient() and "entropy" in outputs and has_gradient
        # Every call computes the entropy, because asking for it can change how the softmax is rounded. TRL asks for it
        # only from the policy, and DPO's first rewards are 0 only if the reference model rounds in the same way.
        names = [name for name in _STATISTICS[int(with_entropy) :] if name in (*outputs, "entropy")]
        results = linear_logprobs(*head, return_entropy=with_entropy, statistics=names, **options)
        logprobs, found = results[0], results[-1] if names else {}
        if with_entropy:
            found["entropy"] = results[1]
        elif "entropy" in outputs and has_gradient:
            found["entropy"] = _LateEntropy.apply(found["entropy"], self, options, *head)
        return logprobs, *(found[name] if name in outputs else None for name in _STATISTICS), None


@functools.cache
def _is_known(function: Any) -> bool:
    """The Function is private to TRL, so it must take the arguments and give the results that ours does."""
    if not hasattr(function, "forward") or parameters_of(function.forward)[1:] != _PARAMETERS:
        return False

    def run(kind: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        target = torch.where(torch.arange(6) < 3, torch.arange(6), (hidden @ weight.T + bias)[:, :7].argmax(-1))
        *results, scores = kind.apply(hidden, weight, bias, target, 0.7, 4, 5.0, 0.5, _STATISTICS, None, None, 7)
        return torch.stack([result.float() for result in results], -1) if scores is None else scores

    with probing():
        stock, ours = (functools.partial(run, kind) for kind in (function, _Logprobs(function)))
        return agrees(stock, ours, noise(6, 8), noise(9, 8), noise(9))


def _stock_head(model: nn.Module) -> Any:
    heads = (link for link in links_of(model) if home(link).startswith("trl."))
    return next((link for link in heads if _FUNCTION in link.__code__.co_names), None)


def has_trl_head(model: nn.Module) -> bool:
    return _stock_head(model) is not None


def _has_link(model: nn.Module) -> bool:
    """A later trainer wraps the model again, and its head then hides our link."""
    return next((home(link) for link in links_of(model) if home(link).startswith(("trl.", __name__))), "") == __name__


def _skips_unlabelled(by_default: Any, device: torch.device) -> bool:
    """TRL's way to leave tokens out makes the host wait for the GPU four times, which a few tokens do not repay."""
    if torch.compiler.is_compiling() or (known := _unlabelled.get()) is None:
        return by_default(device)
    unlabelled, weight = known
    return unlabelled.are_worth_skipping(weight)


def insert_head(model: nn.Module) -> None:
    """The link does nothing until `patch` gives the model the rule."""
    if _has_link(model):
        return
    stock = _stock_head(model)
    namespace = {name: value for name, value in stock.__globals__.items() if name != "__name__"}  # as in `rebind`
    function = namespace[_FUNCTION]
    namespace[_FUNCTION] = _Logprobs(function)
    if drops_ignored := namespace.get("_use_triton"):  # TRL scores only the labelled tokens where this is true
        namespace["_use_triton"] = functools.partial(_skips_unlabelled, drops_ignored)
    copy = copy_function(stock, namespace, stock.__closure__)

    @trace_time_constant
    def is_replaced() -> bool:
        """Whether another library has put its own Function in the place of TRL's since the copy was made."""
        return stock.__globals__.get(_FUNCTION) is not function

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        rule = rule_of(self, TrlHead)
        if rule is None or not kwargs.get("fused_lm_head") or is_replaced() or are_transforms_active():
            return stock(self, *args, **kwargs)
        for name in ("support_ids", "score_ids"):
            if kwargs.get(name) is not None:
                message = f"patch_trainer: TRL's own LM head runs, because the call has {name}"
                if rule.strict:
                    raise RuntimeError(message)
                if not torch.compiler.is_compiling():
                    warnings.warn(message, stacklevel=1)
        call, weight = by_name(self, args, kwargs), self.get_output_embeddings().weight
        unlabelled = UnlabelledTokens.of(call)
        if unlabelled is None or weight.is_meta:
            return with_labels(self, call, copy, self, *args, **kwargs)
        outer = _unlabelled.set((unlabelled, weight))
        try:
            return with_labels(self, call, copy, self, *args, **kwargs)
        finally:
            _unlabelled.set(outer)

    insert_link(model, stock, forward)


def find_trl_head(model: Any, strict: bool) -> Finding | None:
    if not _has_link(model):
        return None
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

    stock = _stock_head(model)
    if not _is_known(stock.__globals__[_FUNCTION]):
        return Finding(reason=UNKNOWN_HEAD)
    if is_deepspeed_zero3_enabled():
        return Finding(reason="ZeRO-3 shards its head, which only TRL's own code gathers again in backward")
    if inspect.getclosurevars(stock).nonlocals.get("cast_lm_head_to_fp32"):
        return Finding(TrlHead(strict), "under cast_lm_head_to_fp32 there is no kernel, so a GPU runs TRL's own head")
    return Finding(TrlHead(strict))
