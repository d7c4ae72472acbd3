"""What a backend is asked to compute. Every backend, PyTorch's included, takes these validated records."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fuselane.kernels.weights import Weight

UNBOUNDED = 1 << 30  # as a window; also the limit on lengths, so that a position plus a window fits int32
ATTENTION_TENSORS = 15  # the leading fields of `Attention`
# The encodings of FP8, each with its factor on attention's weights: the largest power of two that it holds.
FP8_GAINS = {torch.float8_e4m3fn: 256.0, torch.float8_e4m3fnuz: 128.0}
# Dropout's hash. The mixers are those of Chris Wellons's lowbias32, and the steps are large odd numbers.
MIXERS, QUERY_STEP, KEY_STEP = (0x7FEB352D, 0x846CA68B), 0x85EBCA6B, 0x9E3779B9


class Attention(NamedTuple):
    """Attention over dense, ragged or paged sequences, which differ only in addressing.

    |        | q                            | k, v                              | also set                         |
    | dense  | [batch, queries, heads, dim] | [batch, keys, kv_heads, dim]      |                                  |
    | ragged | [1, tokens, heads, dim]      | [1, tokens, kv_heads, dim]        | cu_seqlens_q, cu_seqlens_k       |
    | paged  | either of the above          | [pages, page_size, kv_heads, dim] | page_table, kv_lens              |

    The last axis of v may differ from that of q and k. Strides are arbitrary, except that index tensors are int32
    with a last stride of 1. Their values are not trusted: reading them would synchronize a GPU.

    Query i of n, over m keys, stands at position p = i + m - n and sees keys p - left to p + right, less those that
    `mask` hides. None is unbounded, so causal is right = 0. Its score for key j is

        softcap * tanh(scale * q . k / softcap) + bias - slope * |p - j|

    A sink is one more score, with no value. Dropout acts on the weights after the softmax. It keeps the same ones on
    every backend: in uint32, those with `bits >> 1 >= dropout_threshold`, where

        bits = mix(mix(mix(seed + sequence) + head) + i * QUERY_STEP + j * KEY_STEP)
        mix(x): x ^= x >> 16; x *= MIXERS[0]; x ^= x >> 15; x *= MIXERS[1]

    Either k and v are FP8, or q is too, in the same encoding. An element then stands for itself times its head's
    scale, and there is no backward pass. If q is FP8, each weight exp(score - the top score) may be multiplied by the
    encoding's gain and rounded to FP8 before it meets v. A kernel goes by the top score so far. The softmax's sum
    takes the weights unrounded, in fp32.

    A backend's `forward` returns the output, shaped like q but for v's last axis, and if asked the fp32 log-sum-exp
    [q.shape[0], heads, q.shape[1]], sink included. Both are contiguous. Rows that see no key get zeros, and -inf or
    their sink. So do rows that belong to no sequence.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None  # [sequences + 1]
    cu_seqlens_k: Tensor | None = None  # [sequences + 1]
    page_table: Tensor | None = None  # [sequences, pages of the longest]
    kv_lens: Tensor | None = None  # [sequences]
    mask: Tensor | None = None  # dense only: bool [batch, heads, queries, keys], where any axis may have size 1
    bias: Tensor | None = None  # likewise, of any float dtype
    alibi_slopes: Tensor | None = None  # contiguous fp32 [sequences or 1, heads]
    sinks: Tensor | None = None  # contiguous [heads], in fp32, or float64 if q is
    seed: Tensor | None = None  # int32 [1], set just when dropout > 0
    q_scale: Tensor | None = None  # contiguous fp32 [heads or 1], set just when q is FP8
    k_scale: Tensor | None = None  # contiguous fp32 [kv_heads or 1], set just when k and v are FP8
    v_scale: Tensor | None = None
    scale: float = 1.0  # above 0
    left: int | None = None
    right: int | None = None
    softcap: float | None = None  # above 0
    dropout: float = 0.0  # 0 to 1
    deterministic: bool = False
    return_lse: bool = False
    out_dtype: torch.dtype | None = None  # set just when q is FP8; otherwise the output has q's

    @property
    def dropout_threshold(self) -> int:
        return min(round(self.dropout * 2**31), 2**31 - 1)

    @property
    def dropout_gain(self) -> float:
        """The factor on the weights that are kept."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def widest(self) -> int:
        """The larger of the two head sizes."""
        return max(self.q.shape[3], self.v.shape[3])

    @property
    def page(self) -> int | None:
        """The page size to compile for. Caches of one page a sequence share a kernel, whatever their length."""
        if self.page_table is None:
            return None
        size = self.k.shape[1]
        return UNBOUNDED if self.page_table.shape[1] == 1 and size not in (16, 32, 64) else size

    @property
    def decoding(self) -> bool:
        """Whether all of a sequence's queries to one KV head fit the smallest tile, so that memory is the limit."""
        return self.cu_seqlens_q is None and self.q.shape[1] * self.group <= 16

    def kernel_limits(self) -> list[str]:
        """The reasons for which every GPU kernel would refuse this."""
        reasons = []
        if not self.scale > 0:
            reasons.append(f"it takes a positive scale, not {self.scale}")
        keys = self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])
        if max(self.q.shape[1] * self.group, keys, self.left or 0, self.right or 0) >= UNBOUNDED:
            reasons.append("it takes lengths and windows under 2^30")
        return reasons

    def new_results(self) -> tuple[Tensor, Tensor | None]:
        batch, queries, heads, _ = self.q.shape
        lse = self.q.new_empty(batch, heads, queries, dtype=torch.float32) if self.return_lse else None
        return self.q.new_empty(batch, queries, heads, self.v.shape[3], dtype=self.out_dtype), lse


class Backward(NamedTuple):
    """What a backend's `backward` takes beside the `Attention`, whose forward pass any backend may have run."""

    out: Tensor
    lse: Tensor
    d_out: Tensor  # with any strides
    d_lse: Tensor | None = None  # contiguous
    bias_gradient: bool = False


class Gradients(NamedTuple):
    """Contiguous, and of their inputs' shapes and dtypes. Rows that take no part get zeros."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # if asked for
    # Shaped like the log-sum-exp: out . d_out - d_lse. A score's gradient is its weight times (d_weight - delta).
    delta: Tensor


class NewTokens(NamedTuple):
    """Tokens to turn by the rotary angles of their positions, and to put in a cache. Token i stands at start + i.

    `rotate` turns q alone. `append` turns q and k if there are angles, stores k and v, and tells how attention then
    reads the cache: see `new_results`. Index tensors are int32 or int64, with a last stride of 1; other strides are
    arbitrary. Indices are not trusted: a position outside the angles takes the nearest row, and a kernel drops a token
    that has no place.
    """

    q: Tensor  # [batch, queries, heads, dim], or with cu_seqlens [1, tokens, heads, dim]
    cos: Tensor | None = None  # [positions, pairs]; elements past 2 * pairs do not turn
    sin: Tensor | None = None
    starts: Tensor | None = None  # [sequences]; `rotate` takes None for zeros
    interleaved: bool = False  # a pair is two neighbours, not elements j and j + pairs
    # For `append`:
    k: Tensor | None = None  # [batch, new tokens, kv_heads, dim]
    v: Tensor | None = None
    k_pages: Tensor | None = None  # [pages, page_size, kv_heads, dim]
    v_pages: Tensor | None = None
    page_table: Tensor | None = None  # [rows, pages of the longest]; without it, row r has page r alone
    rows: Tensor | None = None  # [batch]: each sequence's row, if not its own number
    padding: Tensor | None = None  # [batch]: the leading positions that attention must skip
    page_step: int = 1  # with padding, attention reads pages of one token, numbered page * page_step + row * row_step
    row_step: int = 0
    advancing: bool = True  # if not, every query stands at the start
    # For `rotate`:
    cu_seqlens: Tensor | None = None  # [sequences + 1]; tokens outside every sequence stand at 0
    conjugate: bool = False  # turn the other way
    inplace: bool = False

    def new_results(self) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """Those of `append`: q, a page table with -1 for no page, and the lengths. None where the input serves."""
        assert self.k_pages is not None
        q, table = self.q, None
        if self.page_table is None or self.rows is not None or self.padding is not None:
            pages = 1 if self.page_table is None else self.page_table.shape[1]
            columns = pages if self.padding is None else pages * self.k_pages.shape[1]
            table = q.new_empty(q.shape[0], columns, dtype=torch.int32)
        return None if self.cos is None else q.new_empty(q.shape), table, q.new_empty(q.shape[0], dtype=torch.int32)


class Norm(NamedTuple):
    """RMSNorm over the last axis."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Product:
    """residual + gate(norm(x) @ weight.T + bias), each step but the product being optional.

    If `gated`, outputs 2i and 2i + 1 are a gate and its value, and result i is silu(gate) * value.
    Every tensor is contiguous. A backend may overwrite `residual` with the result. With an `Fp8Weight` it may round
    norm(x) to FP8 too, each token with a scale of its own.
    """

    x: Tensor  # [tokens, inputs]
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]
    norm: Norm | None = None
    gated: bool = False
    residual: Tensor | None = None  # shaped like the result
    packed: object = None  # on a CPU, the weight again, from `cpu_products.pack`

    def new_result(self) -> Tensor:
        return self.x.new_empty(self.x.shape[0], self.weight.shape[0] // (2 if self.gated else 1))


@dataclass(frozen=True, slots=True)
class Rotation:
    """Normalize and rotate new queries and keys, and put the keys and values in the cache.

    A backend returns the queries, [tokens, heads, dim]. Element j of a head turns with element j + dim / 2.
    Every tensor is contiguous.
    """

    qkv: Tensor  # [tokens, heads + 2 * kv_heads, dim]
    turns: Tensor  # [tokens, dim] fp32: cosines, then sines
    slots: Tensor  # [tokens] int32: page * page_size + row; a negative slot stores nothing
    k_pages: Tensor  # [pages, page_size, kv_heads, dim]
    v_pages: Tensor
    q_norm: Norm | None = None  # both or neither, with one epsilon
    k_norm: Norm | None = None
    # fp32 [1] each. With k's and v's the cache is FP8, and with q's the queries are too.
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
