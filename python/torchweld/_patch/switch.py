"""`patch` and `unpatch`."""

import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from torchweld._patch.batch.rearrange import find_rearrangements
from torchweld._patch.batch.stack import Stack, makes_masks, tests_for_a_tensor
from torchweld._patch.code import find_replaced_code, home, methods_of, names_used_by
from torchweld._patch.guards import flags_of
from torchweld._patch.head.logits import Head
from torchweld._patch.head.loss import find_loss
from torchweld._patch.head.trl_head import find_trl_head
from torchweld._patch.layers.attention import Attention, find_attention
from torchweld._patch.layers.deferred_scores import Indexer
from torchweld._patch.layers.delta_net import DeltaNet, find_delta_net
from torchweld._patch.layers.diffusion import find_resnet_block
from torchweld._patch.layers.diffusion_attention import find_diffusers_attention
from torchweld._patch.layers.experts import find_experts
from torchweld._patch.layers.feed_forward import find_mlp
from torchweld._patch.layers.implementations import attention_kind
from torchweld._patch.layers.listed_keys import ListedAttention, find_listed_attention
from torchweld._patch.layers.lora import find_lora
from torchweld._patch.layers.mla import find_latent_attention
from torchweld._patch.layers.norms import find_norm, find_torch_layer
from torchweld._patch.layers.rope import ropes_of
from torchweld._patch.layers.sparse_layer import KINDS, Part, SparseLayer, parts_of
from torchweld._patch.layers.sparse_mla import find_sparse_latent_attention
from torchweld._patch.layers.sparse_pooled import find_pooled_attention
from torchweld._patch.layers.upsampling import find_upsample
from torchweld._patch.parallel import can_switch_inside, switch_inside
from torchweld._patch.probe import probing, projection_sizes, shape_of
from torchweld._patch.report import PatchReport, pattern_of
from torchweld._patch.subclass import RULES, Finding, Rule, has_foreign_forward, stock_class
from torchweld._patch.wrappers import reaches_rules

LOSS_IS_OFF = "fuse_loss is off"
_MIXER = re.compile(r"(Attention|Attn|Mixer|DeltaNet|Mamba\w*Layer|ShortConv|RecurrentBlock|LSTMLayer|SSM)$")
_FINDERS: dict[Callable[[nn.Module], Finding | None], str] = {
    find_torch_layer: "other",
    find_lora: "other",
    find_attention: "mixer",
    find_diffusers_attention: "mixer",
    find_delta_net: "mixer",
    find_experts: "experts",
    find_norm: "other",
    find_mlp: "other",
    find_resnet_block: "other",
    find_upsample: "other",
}


@dataclass
class _Outcome:
    """What is to become of one module. A module of the role "other" can be left without a warning."""

    role: str = "other"
    rules: list[Rule] = field(default_factory=list)
    reason: str | None = None
    left_functions: list[str] = field(default_factory=list)

    def has(self, kind: type[Rule]) -> bool:
        return any(isinstance(rule, kind) for rule in self.rules)


def patch(
    model: nn.Module,
    *,
    fuse_loss: bool | Literal["always"] = True,
    strict: bool = False,
    share_prefixes: bool = False,
    context_parallel: object = None,
) -> PatchReport:
    """Switches a transformers or diffusers model to torchweld's ops, in place.

    Parameters, ``state_dict`` keys, the configuration and all other models stay as they are. A part that torchweld's
    ops do not compute is left alone, and named in the report. Patching again applies the new options.

    Args:
        model: Any module.
        fuse_loss: In training mode with ``labels``, take the loss from `linear_cross_entropy`, and return no logits.
            ``"always"`` does so in evaluation mode too.
        strict: Raise, and change nothing, where there would be a warning that attention, another layer that mixes
            tokens, the experts or the loss is left.
        share_prefixes: Compute once the tokens with which several rows of a batch begin.
        context_parallel: A process group or a one-dimensional ``DeviceMesh``. Each of its ranks passes the whole
            batch, computes a shard of every sequence, and returns the whole result.
    """
    _check_model("patch", model)
    if not isinstance(fuse_loss, bool) and fuse_loss != "always":
        raise ValueError(f'patch: fuse_loss must be True, False or "always", but got {fuse_loss!r}')
    for name, flag in {"strict": strict, "share_prefixes": share_prefixes}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"patch: {name} must be True or False, but got {flag!r}")

    with probing():
        known: dict[Hashable, _Outcome] = {}
        outcomes = {module: _examine(module, known) for module in model.modules()}
        _add_parts(outcomes)
        _add_left_mixers(model, outcomes)
        _add_stacks(model, outcomes)
        rules = {module: outcome.rules for module, outcome in outcomes.items()}
        left = {module: outcome.reason for module, outcome in _mixers(model, outcomes) if outcome.reason}
        for stack, rule in find_rearrangements(model, rules, left, share_prefixes, context_parallel).items():
            outcomes[stack].rules.append(rule)
        _add_losses(model, outcomes, fuse_loss, strict)

    report = PatchReport()
    serious: dict[str, None] = {}
    for name, module in model.named_modules():
        outcome = outcomes[module]
        if outcome.reason is not None:
            report.skipped[name] = outcome.reason
        elif outcome.rules:
            report.switched.append(name)
        report.skipped.update({f"{name}.{item}": "rope does not compute it" for item in outcome.left_functions})
        if outcome.reason is not None and outcome.role != "other":
            serious[_describe(name, module, outcome)] = None
    if serious:
        message = "\n  ".join(["patch: these parts stay with the model's own code:", *serious])
        if strict:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    for module, outcome in outcomes.items():
        if outcome.rules or RULES in vars(module):
            switch_inside(module, tuple(outcome.rules))
    return report


def unpatch(model: Any) -> None:
    """Undoes `patch`, or for a trainer `patch_trainer`, in place. Wrappers and hooks that were added since stay."""
    if is_trainer(model):
        for name, value in list(vars(model).items()):
            if home(getattr(value, "__func__", None)).startswith("torchweld."):
                delattr(model, name)
        model = nn.ModuleList(models_of(model).values())
    _check_model("unpatch", model)
    for module in model.modules():
        if RULES in vars(module):
            switch_inside(module, ())


def is_trainer(value: object) -> bool:
    trainers = sys.modules.get("transformers.trainer")
    return trainers is not None and isinstance(value, trainers.Trainer)


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """By the prefix of their modules' names in a report."""
    models = {"": trainer.model, "ref_model": getattr(trainer, "ref_model", None)}
    return {prefix: model for prefix, model in models.items() if isinstance(model, nn.Module)}


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller}: model must be a torch.nn.Module, such as a pipeline's unet, but is a {type(model).__name__}"
        )


def _describe(name: str, module: nn.Module, outcome: _Outcome) -> str:
    if outcome.role == "loss":
        return f"the loss of {name or 'the model'}: {outcome.reason}."
    sees_documents = outcome.role == "mixer" and not stock_class(module).__module__.startswith("diffusers.")
    consequence = " It may mix the documents of a packed batch." if sees_documents else ""
    return f"{pattern_of(name)}: {outcome.reason}.{consequence}"


def _probe_key(module: nn.Module) -> Hashable:
    """Modules that are equal in this give the same result in every probe, so only one of them is probed."""
    if sizes := projection_sizes(module):
        return stock_class(module), sizes
    shapes = tuple((name, shape_of(parameter)) for name, parameter in module.named_parameters(recurse=False))
    children = tuple((name, _probe_key(child)) for name, child in module.named_children())
    flags = dict(flags_of(module, vars(module)))
    read = names_used_by(stock_class(module)) - {"training", "layer_idx"}
    others = tuple((name, id(vars(module)[name])) for name in sorted(read & vars(module).keys() - flags.keys()))
    return stock_class(module), id(vars(module).get("config")), tuple(flags.items()), others, shapes, children


def _examine(module: nn.Module, known: dict[Hashable, _Outcome]) -> _Outcome:
    if stock_class(module).__module__.startswith("torchweld."):
        return _Outcome()
    if (key := _probe_key(module)) not in known:
        known[key] = _probe(module)
    found = known[key]
    if found.rules and (reason := _find_obstacle(module)):
        return _Outcome(found.role, [], reason)
    return _Outcome(found.role, list(found.rules), found.reason, found.left_functions)


def _probe(module: nn.Module) -> _Outcome:
    # Another library's code may communicate with other ranks, so it is not run in a probe.
    replaced = find_replaced_code(stock_class(module))
    for find, role in _FINDERS.items():
        if replaced and find is not find_attention:
            continue
        try:
            finding = find(module)
        except Exception as error:
            finding = Finding(reason=f"its code could not be tried on stand-in weights ({error!r})")
        if finding is None:
            continue
        outcome = _Outcome(role, [finding.rule] if finding.rule else [], finding.reason)
        if outcome.has(Attention) and _follows_its_indexer(module):
            if sparse := _find_sparse_layer(module):
                return _Outcome(role, [sparse, *outcome.rules])
            if listed := find_listed_attention(module, finding):
                return _Outcome(role, [listed.rule] if listed.rule else [], listed.reason)
        if outcome.has(Attention) and finding.reason is None:
            if not replaced and (latent := find_latent_attention(module)):
                outcome.rules.insert(0, latent)
            else:
                outcome.left_functions = [name for name, is_served in ropes_of(module).items() if not is_served]
        return outcome
    name = type(module).__name__
    if replaced and (_MIXER.search(name) or re.search(r"(Norm\w*|MLP|Experts|Embedding|Block2D)$", name)):
        return _Outcome("mixer" if _MIXER.search(name) else "experts" if "Experts" in name else "other", [], replaced)
    return _Outcome()


def _follows_its_indexer(module: Any) -> bool:
    """Whether the layer's own code is transformers', and attends to just the keys that an indexer would list."""
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    is_replaced = any(find_replaced_code(stock_class(part)) for part in (module, *parts_of(module)))
    return attention_kind(name) in KINDS and not is_replaced


def _find_sparse_layer(module: Any) -> SparseLayer | None:
    try:
        return find_sparse_latent_attention(module) or find_pooled_attention(module)
    except AttributeError:  # its indexer or its compressor is made of other parts
        return None


def _add_parts(outcomes: dict[nn.Module, _Outcome]) -> None:
    for module, outcome in list(outcomes.items()):
        lists_keys = outcome.has(ListedAttention) and outcome.reason is None
        for part in parts_of(module) if lists_keys or outcome.has(SparseLayer) else ():
            reason = _find_obstacle(part)
            outcomes[part] = _Outcome("other", [] if reason else [Indexer() if lists_keys else Part()], reason)
            if reason:
                outcome.reason = "its indexer or its compressor is left"


def _find_obstacle(module: nn.Module) -> str | None:
    is_reached = RULES in vars(module) or reaches_rules(module) or can_switch_inside(module)
    if has_foreign_forward(module) and not is_reached:
        return "another library has replaced its forward"
    if replaced := vars(module).keys() & methods_of(stock_class(module)).keys() - {"forward"}:
        return f"another library has replaced its {min(replaced)}"
    if any(type(weight).__name__ not in ("Parameter", "DTensor") for weight in module.parameters(recurse=False)):
        return "its parameters are quantised"
    return None


def _add_left_mixers(module: nn.Module, outcomes: dict[nn.Module, _Outcome]) -> bool:
    """Gives a reason to each innermost layer that mixes tokens and has no rule. Returns whether there is any mixer."""
    outcome = outcomes[module]
    if outcome.role == "mixer" or any([_add_left_mixers(child, outcomes) for child in module.children()]):
        return True
    name = type(module).__name__
    if not _MIXER.search(name) or type(module).__module__.startswith("torchweld.nn"):
        return False
    outcome.role = "mixer"
    is_attention = name.endswith(("Attention", "Attn")) and not re.search("Linear|Delta|Lightning", name)
    outcome.reason = (
        "it does not call transformers' attention interface" if is_attention else "torchweld has no op for it"
    )
    return True


def _mixers(module: nn.Module, outcomes: dict[nn.Module, _Outcome]) -> Iterator[tuple[nn.Module, _Outcome]]:
    return ((part, outcomes[part]) for part in module.modules() if outcomes[part].role == "mixer")


def _add_stacks(model: nn.Module, outcomes: dict[nn.Module, _Outcome]) -> None:
    for module in model.modules():
        if not module._modules or outcomes[module].role != "other":
            continue
        # GLM-5.3-Flash makes no causal mask, but its KDA layers must still learn of documents.
        is_recurrent = "create_recurrent_attention_mask" in names_used_by(stock_class(module))
        has_delta_nets = is_recurrent and any(found.has(DeltaNet) for _, found in _mixers(module, outcomes))
        if not (makes_masks(module) or has_delta_nets):
            continue
        if reason := _find_obstacle(module):
            outcomes[module].role, outcomes[module].reason = "mixer", reason
            continue
        mixers = list(_mixers(module, outcomes))
        attention = [found for part, found in mixers if found.has(Attention) or "Attention" in type(part).__name__]
        attention = [found for found in attention if not found.has(DeltaNet)]
        takes_layouts = bool(attention) and all(found.has(Attention) and not found.reason for found in attention)
        parents = (part for part in module.modules() if part._modules and not outcomes[part].has(SparseLayer))
        carriers = {stock_class(part): part for part in parents}
        takes_layouts = takes_layouts and not any(map(tests_for_a_tensor, carriers.values()))
        outcomes[module].rules.insert(0, Stack(takes_layouts, any(found.has(DeltaNet) for _, found in mixers)))


def _add_losses(module: nn.Module, outcomes: dict[nn.Module, _Outcome], fuse_loss: bool | str, strict: bool) -> None:
    """Of models that share a head, such as a vision-language model and its text model, the outer computes the loss."""
    of_trl = find_trl_head(module, strict)
    finding, heads = (of_trl, []) if of_trl else find_loss(module, fuse_loss == "always", strict)
    outcome = outcomes[module]
    if finding is None:
        for child in module.children():
            _add_losses(child, outcomes, fuse_loss, strict)
    elif not fuse_loss:
        outcome.reason = LOSS_IS_OFF
    elif reason := _find_obstacle(module):
        outcome.role, outcome.reason = "loss", reason
    else:
        outcome.role, outcome.reason = "loss", finding.reason
        if finding.rule is not None:
            outcome.rules.insert(0, finding.rule)
        for head in heads:
            outcomes[head].rules = [Head()]
