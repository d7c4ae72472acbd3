"""From config.json to a ModelConfig.

transformers' per-model config classes take longer to import than torch does, so each family's defaults are listed
here, and tests hold them equal to those classes. Scaled RoPE comes from transformers, whose base classes are quick.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fuselane.checkpoint.folder import INDEX, WEIGHTS
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.model.config import ModelConfig

Fields = Mapping[str, Any]

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

_COMMON = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False, "mlp_bias": False}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

# Fields by which related models change the computation, and the values that leave it alone, as null does.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "per_layer_config": ({},),
    "transformers_weights": (WEIGHTS, INDEX),  # any other would send transformers, as a peer, to an unchecked file
    **dict.fromkeys(["quantization", "compression_config"], ()),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size"], ()),
    **dict.fromkeys(["attention_multiplier", "query_pre_attn_scalar", "no_rope_layers", "llama_4_scaling"], ()),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"], (1,)),
}

# "dynamic" is unscaled up to max_position_embeddings, past which we never run.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
_ROPE_INPUTS = {"hidden_size", "num_attention_heads", "max_position_embeddings", "original_max_position_embeddings"}


def parse_config(fields: Fields) -> ModelConfig:
    family = _family(fields)
    fields = _COMMON | _DEFAULTS[family] | dict(fields)
    for name, neutral in _NEUTRAL.items():
        refuse_unless(fields, name, neutral)

    hidden, heads = _size(fields, "hidden_size", 1 << 17), _size(fields, "num_attention_heads", 1 << 12)
    kv_heads = _size(fields, "num_key_value_heads", 1 << 12, if_null=heads)
    head_dim = _size(fields, "head_dim", 1 << 12, if_null=hidden // heads)
    if heads % kv_heads:
        raise CheckpointError(
            f"config.json: num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
        )
    if head_dim % 2:
        raise CheckpointError(f"config.json: head_dim must be even for RoPE, not {head_dim}")
    frequencies, gain, max_context = _rope(fields, head_dim)
    attention_bias = family in ("llama", "qwen3") and _flag(fields, "attention_bias")
    return ModelConfig(
        vocab_size=_size(fields, "vocab_size", 1 << 24),
        hidden_size=hidden,
        mlp_size=_size(fields, "intermediate_size", 1 << 20),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_context=max_context,
        norm_eps=_positive(fields, "rms_norm_eps"),
        windows=_windows(fields, family, max_context),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and _flag(fields, "mlp_bias"),
        qk_norm=family == "qwen3",
        tied_embeddings=_flag(fields, "tie_word_embeddings"),
    )


def stored_dtype(fields: Fields) -> torch.dtype | None:
    name = "dtype" if fields.get("dtype") is not None else "torch_dtype"
    refuse_unless(fields, name, tuple(DTYPES))
    return DTYPES.get(fields.get(name, ""))


def end_tokens(fields: Fields, generation: Fields) -> frozenset[int]:
    """Every end token that config.json or generation_config.json names."""
    found: list[int] = []
    for file, source in ("config.json", fields), ("generation_config.json", generation):
        value = source.get("eos_token_id")
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise CheckpointError(f"{file}: eos_token_id must be a token id or a list of them, not {value!r}")
        found += ids
    return frozenset(found)


def _family(fields: Fields) -> str:
    family = fields.get("model_type")
    if family is None:
        raise CheckpointError(f"config.json has no model_type; fuselane runs {', '.join(_DEFAULTS)}")
    refuse_unless(fields, "model_type", tuple(_DEFAULTS))
    expected = [f"{family.title()}ForCausalLM"]
    refuse_unless(fields, "architectures", (expected, ["LLaMAForCausalLM"]) if family == "llama" else (expected,))
    if "AutoModelForCausalLM" in str(fields.get("auto_map")):
        raise UnsupportedError("config.json: auto_map asks for the checkpoint's own model code, which is never run")
    return family


def _windows(fields: Fields, family: str, max_context: int) -> tuple[int | None, ...]:
    layers = _size(fields, "num_hidden_layers", 1 << 10)
    qwen = family.startswith("qwen")
    window = None
    if fields.get("sliding_window") is not None and (not qwen or _flag(fields, "use_sliding_window")):
        window = _size(fields, "sliding_window", 1 << 30)
    if family == "llama" and window is not None and window < max_context:
        refuse_unless(fields, "sliding_window", ())

    if (kinds := fields.get("layer_types")) is None:
        first = _size(fields, "max_window_layers", 1 << 30, least=0) if qwen and window else 0
        return tuple(window if layer >= first else None for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise CheckpointError(f"config.json: layer_types must list {layers} layers, as num_hidden_layers says")
    for kind in kinds:
        refuse_unless({"layer_types": kind}, "layer_types", ("full_attention", "sliding_attention"))
    if window is None and "sliding_attention" in kinds:
        raise CheckpointError("config.json: layer_types has sliding_attention, but sliding_window is null or off")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _rope(fields: Fields, head_dim: int) -> tuple[torch.Tensor, float, int]:
    """The frequencies, the gain, and the longest context. Where spellings disagree, transformers' order holds."""
    context = _size(fields, "max_position_embeddings", 1 << 24)
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(name) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise UnsupportedError(f"config.json: {name} must be one set of settings for all layers, not {given!r}")
    rope = {"rope_theta": fields.get("rope_theta", 10000.0), "rope_type": given.get("type", "default")} | given
    refuse_unless(rope, "rope_type", _ROPE_TYPES)
    refuse_unless(rope, "partial_rotary_factor", (1,))
    theta, kind = _positive(rope, "rope_theta"), rope["rope_type"]
    # transformers would drop this base, which it saves there itself, when a rope_scaling is added by hand.
    if isinstance(saved := fields.get("rope_parameters"), dict) and saved.get("rope_theta") not in (None, theta):
        raise CheckpointError(
            f"config.json: rope_scaling would replace rope_parameters, and its rope_theta {saved['rope_theta']!r:.80} "
            f"with {theta}; move the settings of rope_scaling into rope_parameters"
        )
    if kind in (None, "default"):
        if "factor" in rope and not given.keys() & {"type", "rope_type"}:
            raise CheckpointError(f"config.json: {name} has a factor but no rope_type")
        return 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0, context

    from transformers.configuration_utils import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = PreTrainedConfig(head_dim=head_dim)
    config.rope_parameters = rope
    for key in fields.keys() & _ROPE_INPUTS:
        setattr(config, key, fields[key])
    try:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
        if kind == "yarn" and rope["factor"]:  # these checkpoints often leave max_position_embeddings unscaled
            context = min(max(context, int(rope["factor"] * rope["original_max_position_embeddings"])), 1 << 24)
        if not (frequencies.isfinite().all() and frequencies.min() > 0 and 0 < gain < math.inf):
            raise ValueError("they must be positive and finite")
    except (KeyError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"config.json: {name} {given!r} gives no frequencies: {reason}") from error
    return frequencies, float(gain), context


def refuse_unless(fields: Fields, name: str, supported: tuple[Any, ...]) -> None:
    if (value := fields.get(name)) is not None and value not in supported:
        choices = ", ".join(map(repr, supported)) or "only checkpoints without it"
        raise UnsupportedError(f"config.json: {name} {value!r:.200} is not supported; fuselane takes {choices}")


def _size(fields: Fields, name: str, most: int, least: int = 1, if_null: int | None = None) -> int:
    value = if_null if fields.get(name) is None else fields[name]
    if type(value) is not int or not least <= value <= most:
        raise _invalid(name, value, f"a whole number from {least} to {most:,}")
    return value


def _positive(fields: Fields, name: str) -> float:
    value = fields[name]
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise _invalid(name, value, "a positive number")
    return float(value)


def _flag(fields: Fields, name: str) -> bool:
    if fields[name] not in (True, False, None):
        raise _invalid(name, fields[name], "true or false")
    return bool(fields[name])


def _invalid(name: str, value: Any, wanted: str) -> CheckpointError:
    return CheckpointError(f"config.json: {name} must be {wanted}, not {'missing' if value is None else repr(value)}")
