"""Copies of data that is read once, which L2 drops first.

Without that hint a layer's weights flush the cache. Activations, tables and even code must then come from memory,
queueing behind the next weights for microseconds.
"""

import re

from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fuselane.kernels.hopper.dialect import async_load
from fuselane.kernels.toolchain import TRITON

_NATIVE = gl.constexpr(TRITON >= (3, 9))
_OPEN, _CLOSE = gl.constexpr("// fuselane: read once"), gl.constexpr("// fuselane: end")
_COPY = re.compile(r"(@%p\d+ cp\.async\.bulk\.tensor\S+) ([^;]+);")
_HINTED = r"{ .reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p, 1.0; \1.L2::cache_hint \2, p; }"


@gluon.jit
def _comment(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT + " $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def load_box(
    source: gl.tensor,
    corner: gl.tuple,
    landed: gl.shared_memory_descriptor,
    box: gl.shared_memory_descriptor,
    ONCE: gl.constexpr,
) -> None:
    if not ONCE:
        async_load(source, corner, landed, box)
    elif _NATIVE:
        async_load(source, corner, landed, box, cache_policy=gl.CachePolicy(eviction_policy="evict_first"))
    else:
        _comment(_OPEN)
        async_load(source, corner, landed, box)
        _comment(_CLOSE)


def _with_hints(ptx: str) -> str:
    return re.sub(f"{_OPEN.value}.*?{_CLOSE.value}", lambda marked: _COPY.sub(_HINTED, marked[0]), ptx, flags=re.S)


def _hint_marked_copies() -> None:
    """Before 3.9 Triton has no word for the hint, so it is added to the PTX. Other kernels stay as they are.

    Triton's own hook for its stages would change the cache key of every kernel in the process.
    """
    make_ptx = CUDABackend.make_ptx
    CUDABackend.make_ptx = lambda *arguments: _with_hints(make_ptx(*arguments))


if not _NATIVE:
    _hint_marked_copies()
