"""Fused flash attention, and a LLaMA engine built on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuselane.errors import FuselaneError

if TYPE_CHECKING:
    from fuselane import flash_attn, nn
    from fuselane.integrations.transformers import register_transformers
    from fuselane.llm import LLM, Completion, Score
    from fuselane.ops.attention import attention, attention_paged, attention_varlen, explain, to_fp8
    from fuselane.ops.sdpa import scaled_dot_product_attention

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Completion",
    "FuselaneError",
    "Score",
    "attention",
    "attention_paged",
    "attention_varlen",
    "explain",
    "flash_attn",
    "nn",
    "register_transformers",
    "scaled_dot_product_attention",
    "to_fp8",
]

# Names load on first use, so that `fuselane --help` does not wait for torch.
_HOMES = {
    **dict.fromkeys(["LLM", "Completion", "Score"], "fuselane.llm"),
    **dict.fromkeys(["attention", "attention_paged", "attention_varlen", "explain"], "fuselane.ops.attention"),
    "to_fp8": "fuselane.ops.attention",
    "register_transformers": "fuselane.integrations.transformers",
    "scaled_dot_product_attention": "fuselane.ops.sdpa",
}


def __getattr__(name: str) -> Any:
    if name in ("flash_attn", "nn", "onnx", "quantize"):
        return import_module(f"fuselane.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fuselane' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
