"""Rotary position embeddings. All of them are differentiable, through the tensor that they return."""

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.flash_attn.checks import check_shape
from fuselane.flash_attn.ops.triton.rotary import apply_rotary
from fuselane.ops.torch_new_tokens import overwrite, turn


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first 2 * pairs elements of each head.

    Args:
        x: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        cos, sin: [positions, pairs].
        interleaved: Pair each even element with the next. The default pairs element j with element j + pairs.
        inplace: Write the result into x as well.
        seqlen_offsets: The position of a sequence's first token: one number, or [batch].
        cu_seqlens: [batch + 1], as in `flash_attn_varlen_func`.
        max_seqlen: An optional upper bound. The result never depends on it.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate x [..., heads, dim] by a row of cos and sin [..., pairs] for each token, in their common dtype."""
    return turn(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of every pair."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate queries and keys in place. The keys may have tables of their own.

    qkv is [batch, length, 3, heads, dim], or [batch, length, num_heads_q + 2 * kv_heads, dim].
    """
    if num_heads_q is None or qkv.ndim == 5:
        check_shape("qkv without num_heads_q", qkv, batch=None, length=None, parts=3, heads=None, dim=None)
        (q, k, v), join = qkv.unbind(2), torch.stack
    else:
        check_shape("qkv", qkv, batch=None, length=None, heads=None, dim=None)
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 0 or num_heads_q < 0:
            raise ArgumentError(f"num_heads_q is {num_heads_q}; qkv's {qkv.shape[2]} heads must be that + 2 * kv_heads")
        (q, k, v), join = qkv.split([num_heads_q, kv_heads, kv_heads], 2), torch.cat
    if cos_k is None and sin_k is None and (qkv.ndim == 4 or qkv.is_contiguous()) and _no_gradient(qkv, cos, sin):
        both = qkv.flatten(2, -2)[:, :, : q.shape[2] + k.shape[2]]  # a view, with the keys as more heads
        apply_rotary(both, cos, sin, seqlen_offsets, interleaved=interleaved, inplace=True)
        return qkv
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return overwrite(qkv, join([q, k, v], 2))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate the keys of kv [batch, length, 2, heads, dim] in place."""
    check_shape("kv", kv, batch=None, length=None, parts=2, heads=None, dim=None)
    if _no_gradient(kv, cos, sin):
        apply_rotary(kv[:, :, 0], cos, sin, seqlen_offsets, interleaved=interleaved, inplace=True)
        return kv
    k, v = kv.unbind(2)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return overwrite(kv, torch.stack([k, v], 2))


def _no_gradient(*tensors: object) -> bool:
    return not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors))


class RotaryEmbedding(torch.nn.Module):
    """Rotation of the first `dim` elements of each head, with tables that grow as they are needed.

    The names that start with an underscore are flash-attn's, because models subclass this and use them.
    """

    inv_freq: Tensor
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ):
        super().__init__()
        if scale_base is not None:
            raise UnsupportedError(f"scale_base is {scale_base}; xPos is not implemented, so use None")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base = self.scale = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0, dim // 2)

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return 1 / self.base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    @torch.inference_mode(False)  # tables made while generating may serve in training
    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if seqlen <= self._seq_len_cached and (self._cos_cached.device, self._cos_cached.dtype) == (device, dtype):
            return
        # A module cast to 16 bits has rounded its frequencies, by enough to spoil the angles of far positions.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        self._seq_len_cached = max(seqlen, self._seq_len_cached)
        angles = torch.arange(self._seq_len_cached, device=device)[:, None] * frequencies.to(device)
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate qkv in place, or given kv, the queries in `qkv` and the keys in `kv`.

        Offsets in a tensor are not read, so the tables reach as far as `max_seqlen` or an earlier call took them.
        """
        if max_seqlen is None:
            max_seqlen = 0 if isinstance(seqlen_offset, Tensor) else seqlen_offset + qkv.shape[1]
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, None, None, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)
