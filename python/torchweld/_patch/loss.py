"""A language model's head and loss, without the logits."""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchweld._ops.linear_loss import linear_cross_entropy
from torchweld._patch.rule import Rule, by_name, cache_in, in_transformers, parameter_names, rule_of


# The loss is computed inside the head's own call, since only there does FSDP hold its whole weight.
def _head(self: Any, input: Tensor, target: Tensor | None = None, **options: Any) -> Tensor:
    if target is None:
        return self._stock_forward(input)
    return linear_cross_entropy(input, self.weight, target.to(input.device), self.bias, **options)


HEAD_RULE = Rule(("torch.nn.Linear",), _head)


def _can_fuse(model: Any, call: dict[str, Any]) -> bool:
    """The head may have gained an adapter since `patch`."""
    kept = call.get("logits_to_keep", 0)
    return_dict = model.config.return_dict if call.get("return_dict") is None else call["return_dict"]
    return bool(
        model.training
        and call.get("labels") is not None
        and isinstance(kept, int)
        and kept == 0
        and return_dict
        and type(model.lm_head).forward is _head
        and "forward" not in vars(model.lm_head)
        and model.loss_function is model._stock_loss
    )


def _token_loss(model: Any, hidden: Tensor, labels: Tensor, call: dict[str, Any]) -> Tensor:
    ignore_index, target, count = (
        call.get("ignore_index", -100),
        call.get("shift_labels"),
        call.get("num_items_in_batch"),
    )
    if target is None:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    loss = model.lm_head(
        hidden,
        target=target.reshape(hidden.shape[:-1]),
        ignore_index=ignore_index,
        reduction="mean" if count is None else "sum",
        softcap=model.config.final_logit_softcapping if model._caps_logits else None,
    )
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    call = by_name(self, args, kwargs)
    if not _can_fuse(self, call):
        return self._stock_forward(**call)
    labels = call.pop("labels")
    call.pop("logits_to_keep", None)
    if call.get("use_cache") is None and cache_in(call) is None:
        call["use_cache"] = False
    if "output_router_logits" in self._parameter_names and call.get("output_router_logits") is None:
        call["output_router_logits"] = getattr(self.config.get_text_config(), "output_router_logits", False)

    outputs = self.base_model(**call)
    results: dict[str, Any] = {name: getattr(outputs, name, None) for name in self._output_names}
    results["loss"] = _token_loss(self, outputs.last_hidden_state, labels, call)
    is_asked_for = call.get("output_router_logits") or not self._reads_router_flag
    if self._balancing_loss and is_asked_for and outputs.router_logits is not None:
        routing = self if hasattr(self, "num_experts") else self.config.text_config
        results["aux_loss"] = self._balancing_loss(
            outputs.router_logits, routing.num_experts, routing.num_experts_per_tok, call.get("attention_mask")
        )
        results["loss"] = results["loss"] + routing.router_aux_loss_coef * results["aux_loss"].to(
            results["loss"].device
        )
    return self._output_type(**results)


def _attributes(stock: Any) -> dict[str, Any]:
    forward = inspect.unwrap(stock.forward)
    named = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    output_type: Any = next(value for name, value in named.items() if "CausalLMOutput" in name)
    return parameter_names(stock) | {
        "_output_type": output_type,
        "_output_names": tuple(field.name for field in fields(output_type)),
        "_caps_logits": "final_logit_softcapping" in named,
        # Before transformers 5.27 the flag decides on the router's loss, and from then on the presence of its logits.
        "_reads_router_flag": "output_router_logits" in (*forward.__code__.co_varnames, *forward.__code__.co_consts),
        "_balancing_loss": staticmethod(named["load_balancing_loss_func"])
        if "load_balancing_loss_func" in named
        else None,
        "_stock_loss": staticmethod(sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss),
    }


def _unless_plain_head(model: Any, ancestors: Sequence[nn.Module]) -> str | None:
    is_plain = HEAD_RULE.takes(type(model.lm_head)) or rule_of(model.lm_head)
    return None if is_plain else "its lm_head is not a plain Linear"


RULES = [
    Rule(
        in_transformers(
            llama="LlamaForCausalLM",
            deepseek_v3="DeepseekV3ForCausalLM",
            gemma2="Gemma2ForCausalLM",
            gpt2="GPT2LMHeadModel",
            qwen3_moe="Qwen3MoeForCausalLM",
            qwen2_5_vl="Qwen2_5_VLForConditionalGeneration",
            qwen3_5="Qwen3_5ForConditionalGeneration",
            qwen3_5_moe="Qwen3_5MoeForConditionalGeneration",
        ),
        _forward,
        _unless_plain_head,
        _attributes,
    )
]
