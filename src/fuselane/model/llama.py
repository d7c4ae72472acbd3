"""LLaMA 1 to 3.x, Mistral, Qwen2 and Qwen3: one decoder over packed tokens and a paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention, Norm, Rotation
from fuselane.model.batch import Batch, KVCache
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear, Unfused
from fuselane.ops.forms import Form
from fuselane.ops.layers import attend
from fuselane.ops.tokens import take_rows

LINEARS = ("qkv", "output", "gate_up", "down")  # of a Layer


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Linear | Unfused  # rows: queries, keys, values
    output: Linear
    gate_up: Linear | Unfused  # rows alternate: gate, up
    down: Linear
    window: int | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    form: Form | None = None  # what a quantizer has swapped in for plain attention

    def __call__(self, x: Tensor, turns: Tensor, batch: Batch, pages: tuple[Tensor, Tensor], last: bool) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, turns.shape[1]))
        rotation = Rotation(qkv, turns, batch.slots, *pages, self.q_norm, self.k_norm)
        problem = self._problem(qkv[:, : -2 * pages[0].shape[2]], batch, pages)
        attended = attend(rotation, problem, self.form).view(len(x), -1)
        if last and batch.wanted is not None:  # from here on, no token affects another
            x, attended = x.index_select(0, batch.wanted), attended.index_select(0, batch.wanted)
        x = self.output(attended, residual=x)
        return self.down(self.gate_up(x), residual=x)

    def _problem(self, q: Tensor, batch: Batch, pages: tuple[Tensor, Tensor]) -> Attention:
        return Attention(
            q.unsqueeze(1 if batch.cu_seqlens_q is None else 0),
            *pages,
            scale=q.shape[2] ** -0.5,
            left=None if self.window is None else self.window - 1,
            right=0,
            cu_seqlens_q=batch.cu_seqlens_q,
            page_table=batch.page_table,
            kv_lens=batch.kv_lens,
        )


class Llama:
    """Calling it gives hidden states; `head`, which holds the final norm, turns them into logits."""

    def __init__(self, config: ModelConfig, embedding: Tensor, layers: list[Layer], head: Linear):
        self.config, self.embedding, self.layers, self.head = config, embedding, layers, head
        self.dtype, self.device = embedding.dtype, embedding.device
        # Angles stay fp32 whatever the model's dtype: bf16 cannot tell position 256 from 257.
        positions = torch.arange(config.max_context, dtype=torch.float32, device=self.device)
        angles = positions[:, None] * torch.tensor(config.rope_frequencies, dtype=torch.float32, device=self.device)
        self.turns = torch.cat([angles.cos(), angles.sin()], 1) * config.rope_gain

    def __call__(self, batch: Batch, cache: KVCache) -> Tensor:
        """Cache the batch's keys and values, and return [wanted tokens, hidden]."""
        x, turns = take_rows(self.embedding, batch.token_ids), take_rows(self.turns, batch.positions)
        for layer, pages in zip(self.layers, cache.layers, strict=True):
            x = layer(x, turns, batch, pages, last=layer is self.layers[-1])
        return x
