"""`patch` and `unpatch`."""

import functools
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn

from torchweld._patch import attention, decoder, delta_net, diffusion, layers, loss
from torchweld._patch.likeness import fingerprint
from torchweld._patch.rule import TESTED, Rule, rule_of, switched_class

RULES_BY_LIBRARY = {
    "torch": layers.TORCH_RULES,
    "transformers": [*layers.TRANSFORMERS_RULES, *decoder.RULES, *attention.RULES, *delta_net.RULES, *loss.RULES],
    "diffusers": diffusion.RULES,
}

# Modules that a user would expect to be switched, so that the report names them if they are not.
_EXPECTED = re.compile(r"(Attention|Norm|NormGated|MLP|Experts|DeltaNet|ForCausalLM|ForConditionalGeneration)$")


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did, by module name. The model itself is named ``""``. It prints as a table."""

    switched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Each module that was left alone though torchweld has an op of its kind, and why."""

    def __str__(self) -> str:
        outcomes = dict.fromkeys(self.switched, "switched") | {
            name: f"left: {why}" for name, why in self.skipped.items()
        }
        counts: dict[tuple[str, str], int] = {}
        for name, outcome in outcomes.items():
            row = re.sub(r"\b\d+\b", "*", name) or "(the model)", outcome
            counts[row] = counts.get(row, 0) + 1
        rows = [("Module", "Count", "Outcome"), *((name, count, outcome) for (name, outcome), count in counts.items())]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:<{width}}  {count:>5}  {outcome}" for name, count, outcome in rows)


def patch(model: nn.Module, *, fuse_loss: bool = True) -> PatchReport:
    """Switches a transformers or diffusers model to torchweld's ops, in place.

    Parameters, ``state_dict`` keys, the configuration and all other models stay as they are. A module whose code
    torchweld does not know is left alone, and named in the report.

    Args:
        model: Any module. Patch it before it is sharded or wrapped for mixed precision.
        fuse_loss: In training mode with ``labels``, take the loss from `linear_cross_entropy`, and return no logits.
    """
    _check_model("patch", model)
    if any((getattr(module, "_tp_size", None) or 1) > 1 for module in model.modules()):
        raise NotImplementedError("patch: model is tensor-parallel, which torchweld does not support")
    # Another library may have changed a class since the last call.
    fingerprint.cache_clear()
    _rule_for_class.cache_clear()
    report, untested = PatchReport(), set()
    for name, module, ancestors in _walk(model):
        rule = rule_of(module) or _find_rule(module, ancestors)
        if rule is None:
            if _is_expected(module):
                report.skipped[name] = "torchweld does not know its code"
                untested.update(_untested_release(module))
        elif rule in loss.RULES and not fuse_loss:
            _restore(module)
            report.skipped[name] = "fuse_loss is off"
        elif rule_of(module):
            report.switched.append(name)
        elif reason := _find_obstacle(rule, module, ancestors):
            report.skipped[name] = reason
        else:
            module.__class__ = switched_class(_class_of(module), rule)
            report.switched.append(name)
    for library, version in sorted(untested):
        tested = TESTED["releases"][library]
        warnings.warn(
            f"patch: torchweld knows the code of {library} {tested[0]} to {tested[-1]}, and this is {version}. "
            "Modules whose code differs were left as they are; the report names them.",
            stacklevel=2,
        )
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, in place."""
    _check_model("unpatch", model)
    switched = {name: module for name, module in model.named_modules() if rule_of(module)}
    for name, module in switched.items():
        if "_torchweld_rule" not in vars(type(module)) or "forward" in vars(module):
            raise RuntimeError(f"unpatch: another library has wrapped {name or 'model'} since it was patched")
    for module in switched.values():
        _restore(module)


def _check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller}: model must be a torch.nn.Module, such as a pipeline's unet, but is a {type(model).__name__}"
        )


def _class_of(module: nn.Module) -> type:
    return type(module)  # mypy takes only a bare `type` for hashable


def _restore(module: nn.Module) -> None:
    if rule_of(module):
        module.__class__ = type(module).__bases__[0]


def _walk(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    """Each module with its ancestors, which come before it."""
    lines: dict[str, list[nn.Module]] = {}
    for name, module in model.named_modules():
        ancestors = lines[name.rpartition(".")[0]] if name else []
        lines[name] = [*ancestors, module]
        yield name, module, ancestors


def _is_expected(module: nn.Module) -> bool:
    kind = type(module)
    is_of_a_kind = isinstance(module, nn.Embedding) or _EXPECTED.search(kind.__name__) is not None
    return is_of_a_kind and not kind.__module__.startswith("torchweld")


def _untested_release(module: nn.Module) -> list[tuple[str, str]]:
    library = type(module).__module__.partition(".")[0]
    if library not in TESTED["releases"]:
        return []
    version, tested = sys.modules[library].__version__, TESTED["releases"][library]
    return [] if _numbers(tested[0]) <= _numbers(version) <= _numbers(tested[-1]) else [(library, version)]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _find_rule(module: nn.Module, ancestors: Sequence[nn.Module]) -> Rule | None:
    if ancestors and rule_of(ancestors[-1]) in loss.RULES and module is ancestors[-1].lm_head:
        return loss.HEAD_RULE
    return _rule_for_class(_class_of(module))


@functools.cache
def _rule_for_class(kind: type) -> Rule | None:
    rules = (rule for library, rules in RULES_BY_LIBRARY.items() if library in sys.modules for rule in rules)
    return next((rule for rule in rules if rule.takes(kind)), None)


def _find_obstacle(rule: Rule, module: nn.Module, ancestors: Sequence[nn.Module]) -> str | None:
    if "forward" in vars(module):
        return "another library has replaced its forward"
    if any(type(weight).__name__ not in ("Parameter", "DTensor") for weight in module.parameters(recurse=False)):
        return "its parameters are not plain tensors"
    if rule in decoder.RULES:
        # The layers get no mask from a switched stack, so all of them must be switched too.
        for name, mixer in decoder.mixers(module):
            its_rule = rule_of(mixer) or _rule_for_class(_class_of(mixer))
            takes_layout = its_rule in (*attention.DECODER_RULES, *delta_net.RULES) and "forward" not in vars(mixer)
            if not takes_layout or (its_rule in delta_net.RULES and _find_obstacle(its_rule, mixer, ancestors)):
                return f"its {name} cannot be switched"
    return rule.obstacle(module, ancestors) if rule.obstacle else None
