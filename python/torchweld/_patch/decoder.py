"""The stack of layers. It finds the batch's layout once, and hands it to the layers as a keyword.

Checkpointing replays keywords, and nothing global is registered. A call whose mask a `Layout` cannot express goes on as
it came, and the attention layers, which then get none, run their stock code.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._patch.layout import Layout, document_bounds, padded_layout
from torchweld._patch.rule import Rule, by_name, cache_in, in_transformers, parameter_names

_PLAIN_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{number}" for number in (2, 3, 4)))


def mixers(decoder: Any) -> Iterator[tuple[str, nn.Module]]:
    for layer in decoder.layers if hasattr(decoder, "layers") else decoder.h:
        yield from ((name, child) for name, child in layer.named_children() if name.endswith(("attn", "attention")))


def _foreign_attention(decoder: Any, ancestors: Sequence[nn.Module] = ()) -> str | None:
    """Sequence parallelism hides its exchanges in attention, so going round it would give wrong results."""
    config = decoder.config
    implementation = config._attn_implementation
    if implementation not in _PLAIN_IMPLEMENTATIONS:
        return f"it uses the custom attention {implementation!r}"
    if "flash" in implementation:
        flash = sys.modules["transformers.integrations.flash_attention"]._flash_attention_forward
        if not flash.__module__.startswith("transformers."):
            return f"{flash.__module__} has replaced its flash attention"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "it is not causal"
    return None


def _find_layout(decoder: Any, windows: tuple[int | None, ...], call: dict[str, Any]) -> Layout | None:
    mask, cache, bounds = call.get("attention_mask"), cache_in(call), call.get("cu_seq_lens_q")
    tokens = call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"][..., 0]
    if (
        tokens is None
        or tokens.dim() != 2
        or tokens.numel() == 0
        or not (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2))
        or not (cache is None or type(cache).__name__ == "DynamicCache")
        or call.get("output_attentions", decoder.config.output_attentions)
        or call.get("is_causal") is False
        or _foreign_attention(decoder)
    ):
        return None
    if bounds is not None:
        if cache is not None:
            raise ValueError("cu_seq_lens_q packs several documents in a row, so it cannot go with a cache")
        if mask is not None:
            torch._assert_async(
                mask.bool().int().diff().le(0).all(), "with cu_seq_lens_q, attention_mask may pad only on the right"
            )
        return Layout(windows, bounds.to(tokens.device))
    if mask is not None:
        fits = mask.shape == (len(tokens), tokens.shape[1] + (0 if cache is None else cache.get_seq_length()))
        return padded_layout(windows, mask.to(tokens.device)) if fits else None
    positions = call.get("position_ids")
    if positions is not None and positions.dim() == 3:
        positions = positions[0] if len(positions) == 4 else None  # only then do the text's precede the image's three
    if positions is None or cache is not None:
        return Layout(windows)
    return Layout(windows, document_bounds(positions, len(tokens)))


def _run(decoder: Any, windows: Sequence[int | None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = by_name(decoder, args, kwargs)
    layout = _find_layout(decoder, tuple(windows), call)
    if layout is None:
        return decoder._stock_forward(**call)
    if layout.cu_seqlens is not None:
        call["use_cache"] = False
    # transformers passes a mask of four axes on as it is, and so builds none.
    return decoder._stock_forward(**call | {"attention_mask": torch.empty(0, 0, 0, 0), "torchweld_layout": layout})


def _without_windows(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _run(self, [None] * self.config.num_hidden_layers, args, kwargs)


def _with_one_window(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _run(self, [self.config.sliding_window] * self.config.num_hidden_layers, args, kwargs)


def _with_layer_types(self: Any, *args: Any, **kwargs: Any) -> Any:
    windows = [self.config.sliding_window if kind == "sliding_attention" else None for kind in self.config.layer_types]
    return _run(self, windows, args, kwargs)


def _unless_self_attention(decoder: Any, ancestors: Sequence[nn.Module]) -> str | None:
    return (
        "it has cross-attention"
        if getattr(decoder.config, "add_cross_attention", False)
        else _foreign_attention(decoder)
    )


def _rule(forward: Callable[..., Any], **exemplars: str) -> Rule:
    return Rule(in_transformers(**exemplars), forward, _unless_self_attention, parameter_names)


RULES = [
    _rule(_without_windows, llama="LlamaModel", deepseek_v3="DeepseekV3Model", gpt2="GPT2Model"),
    _rule(_with_one_window, mistral="MistralModel", qwen3_moe="Qwen3MoeModel"),
    _rule(
        _with_layer_types,
        gemma2="Gemma2Model",
        qwen2="Qwen2Model",
        qwen2_moe="Qwen2MoeModel",
        qwen2_5_vl="Qwen2_5_VLTextModel",
        qwen3_next="Qwen3NextModel",
        qwen3_5="Qwen3_5TextModel",
        qwen3_5_moe="Qwen3_5MoeTextModel",
    ),
]
