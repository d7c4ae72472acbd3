"""The geometry of a model, with every default and alternative spelling already resolved."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_eps: float
    windows: tuple[int | None, ...]  # one a layer: the keys a token sees, itself included; None is all
    rope_frequencies: tuple[float, ...]  # head_dim / 2 angles a position, after any scaling
    rope_gain: float = 1.0  # multiplies cosines and sines (YaRN)
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)
