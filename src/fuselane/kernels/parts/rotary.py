"""What a LLaMA does to a query or a key before attention: RMSNorm if it has one, RoPE, and rounding."""

import triton
import triton.language as tl

from fuselane.kernels.parts.fp8 import legible, narrow, widen
from fuselane.kernels.parts.products import inverse_rms
from fuselane.kernels.problems import Rotation


def head_norms(rotation: Rotation) -> tuple:
    """The gains of queries and of keys, and their epsilon."""
    q_norm, k_norm = rotation.q_norm, rotation.k_norm
    return (q_norm.weight, k_norm.weight, q_norm.eps) if q_norm and k_norm else (None, None, None)


def caches(rotation: Rotation) -> tuple:
    """The pages of keys and of values, as `put` takes them."""
    return (legible(rotation.k_pages), rotation.k_scale), (legible(rotation.v_pages), rotation.v_scale)


@triton.jit
def put(place: tl.tuple, at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Store in a tensor that comes with its FP8 scale, or None. Returns the elements as stored, in fp32."""
    stored = narrow(x, None if place[1] is None else tl.load(place[1]), place[0].dtype.element_ty)
    tl.store(place[0] + at, stored, mask)
    return widen(stored, tl.float32)


@triton.jit
def turned(
    heads: tl.tensor,
    present: tl.tensor,
    column: tl.tensor,
    turns: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """In fp32 [rows, columns], the `heads` [rows, 1] that are pointed to. `column` is [1, columns]."""
    low, inside = column < DIM // 2, column < DIM
    opposite = (column + DIM // 2) % DIM
    x = tl.load(heads + column, present & inside, 0).to(tl.float32)
    partner = tl.load(heads + opposite, present & inside, 0).to(tl.float32)
    cos, sin = tl.load(turns + column % (DIM // 2)), tl.load(turns + DIM // 2 + column % (DIM // 2))
    sin = tl.where(low, -sin, sin)
    if gains is not None:
        factor = inverse_rms(x * x, DIM, eps)
        x *= factor * tl.load(gains + column % DIM).to(tl.float32)
        partner *= factor * tl.load(gains + opposite).to(tl.float32)
    return x * cos + partner * sin
