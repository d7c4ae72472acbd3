"""What one forward pass reads and writes, planned once a step and passed down frozen."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fuselane.model.config import ModelConfig
from fuselane.ops.forms import Form, Fp8

Forms = Collection[Form | None]  # one a layer, or none at all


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
    """Keys and values of every layer, [pages, page_size, kv_heads, dim] each. It starts uninitialized.

    `forms` has those of the layers' attention, if any was swapped. A layer in FP8 is cached so.
    """

    def __init__(
        self,
        config: ModelConfig,
        pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        forms: Forms = (),
    ):
        shape, dtypes = (2, pages, page_size, config.kv_heads, config.head_dim), _dtypes(config, dtype, forms)
        pools = {d: iter(torch.empty(dtypes.count(d), *shape, dtype=d, device=device)) for d in set(dtypes)}
        self.layers = [(k, v) for k, v in (next(pools[d]) for d in dtypes)]

    @staticmethod
    def bytes_per_token(config: ModelConfig, dtype: torch.dtype, forms: Forms = ()) -> int:
        return 2 * config.kv_heads * config.head_dim * sum(d.itemsize for d in _dtypes(config, dtype, forms))


def _dtypes(config: ModelConfig, dtype: torch.dtype, forms: Forms) -> list[torch.dtype]:
    return [form.dtype if isinstance(form, Fp8) else dtype for form in forms] or [dtype] * config.layers
