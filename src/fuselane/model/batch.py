"""What one forward pass reads and writes, planned once a step and passed down frozen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fuselane.model.config import ModelConfig


@dataclass(frozen=True, slots=True)
class Batch:
    """The new tokens of some sequences, packed end to end. Every tensor is contiguous int32 on the model's device.

    A padding row, as a CUDA graph needs, has any valid token and position, a negative slot and a length of 0.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's key and value go, as page * page_size + row
    page_table: Tensor  # [sequences, pages]; entries past a sequence's length are never read
    kv_lens: Tensor  # [sequences]: cached tokens, the new ones included
    cu_seqlens_q: Tensor | None = None  # [sequences + 1]; None is one token a sequence
    wanted: Tensor | None = None  # the tokens whose hidden states are returned; None is all


class KVCache:
    """Keys and values of every layer, [pages, page_size, kv_heads, dim] each. It starts uninitialized."""

    def __init__(self, config: ModelConfig, pages: int, page_size: int, dtype: torch.dtype, device: torch.device):
        shape = (config.layers, 2, pages, page_size, config.kv_heads, config.head_dim)
        self.layers = [(k, v) for k, v in torch.empty(shape, dtype=dtype, device=device)]

    @staticmethod
    def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
        return config.layers * 2 * config.kv_heads * config.head_dim * dtype.itemsize
