"""The geometry of well-known models, as their config.json gives it, for timing with random weights."""

from typing import Any

_LLAMA_2 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA_3 = _LLAMA_2 | {
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_LLAMA_3_2 = _LLAMA_3 | {
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def _sized(family: dict[str, Any], hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return family | {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


PRESETS = {
    "llama-2-7b": _sized(_LLAMA_2, hidden=4096, mlp=11008, layers=32, heads=32, kv_heads=32),
    "llama-2-13b": _sized(_LLAMA_2, hidden=5120, mlp=13824, layers=40, heads=40, kv_heads=40),
    "llama-3-8b": _sized(_LLAMA_3, hidden=4096, mlp=14336, layers=32, heads=32, kv_heads=8),
    "llama-3-70b": _sized(_LLAMA_3, hidden=8192, mlp=28672, layers=80, heads=64, kv_heads=8),
    "llama-3.2-1b": _sized(_LLAMA_3_2, hidden=2048, mlp=8192, layers=16, heads=32, kv_heads=8),
}
