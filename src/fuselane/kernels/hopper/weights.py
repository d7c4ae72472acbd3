"""Weights on their way from memory, through a ring in shared memory, to a tensor core's left operand."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fuselane.kernels.hopper.dialect import async_load, describe
from fuselane.kernels.problems import Int4Weight, Weight


def describe_weight(weight: Weight, rows: int, chunk: int) -> tuple[TensorDescriptor, TensorDescriptor | None]:
    """Descriptors for `rows` outputs by `chunk` inputs: of the matrix, and of its groups if it has any."""
    if not isinstance(weight, Int4Weight):
        return describe(weight, [rows, chunk]), None
    groups = describe(weight.packed_groups(), [chunk // weight.group_size, rows], swizzled=False)
    return describe(weight.words, [rows, chunk // 8]), groups


class WeightRing(NamedTuple):
    """Stages of shared memory, each with a barrier that completes when its copies have landed."""

    matrix: gl.shared_memory_descriptor
    groups: gl.shared_memory_descriptor
    landed: gl.shared_memory_descriptor


@gluon.jit
def stages_for(source: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_type.shape, source.layout)


@gluon.jit
def weight_ring(matrix: gl.tensor, groups: gl.tensor, STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> WeightRing:
    landed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(landed.index(stage), count=ARRIVALS)
    fence_async_shared()
    boxes = stages_for(matrix, STAGES)
    return WeightRing(boxes, boxes if groups is None else stages_for(groups, STAGES), landed)


@gluon.jit
def fetch_weights(
    ring: WeightRing, matrix: gl.tensor, groups: gl.tensor, stage: gl.tensor, row: gl.tensor, chunk: gl.tensor
) -> None:
    landed = ring.landed.index(stage)
    mbarrier.expect(landed, matrix.block_type.nbytes + (0 if groups is None else groups.block_type.nbytes))
    async_load(matrix, [row, chunk * matrix.block_type.shape[1]], landed, ring.matrix.index(stage))
    if groups is not None:
        async_load(groups, [chunk * groups.block_type.shape[0], row], landed, ring.groups.index(stage))


@gluon.constexpr_function
def _word_layout(rows: int, words: int, row_warps: int, word_warps: int) -> gl.DistributedLinearLayout:
    """Thread c of quad r holds word c of each four, for rows r and r + 8: its own fragments once dequantized."""

    def doubling(start: int, stop: int) -> list[int]:
        return [start << i for i in range((stop // start).bit_length() - 1)]

    span = words // word_warps
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0]] + [[0, w] for w in doubling(4, span)] + [[r, 0] for r in doubling(16 * row_warps, rows)],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[r, 0] for r in doubling(16, 16 * row_warps)] + [[0, w] for w in doubling(span, words)],
        block_bases=[],
        shape=[rows, words],
    )


@gluon.jit
def read_words(ring: WeightRing, stage: gl.tensor, ROW_WARPS: gl.constexpr, WORD_WARPS: gl.constexpr) -> tuple:
    """A stage's words, and beside each its group, as `dequantize` takes them."""
    ROWS: gl.constexpr = ring.matrix.shape[1]
    WORDS: gl.constexpr = ring.matrix.shape[2]
    GROUPS: gl.constexpr = ring.groups.shape[1]
    words = ring.matrix.index(stage).load(_word_layout(ROWS, WORDS, ROW_WARPS, WORD_WARPS))
    words = words.reshape([ROWS, GROUPS, WORDS // GROUPS])
    groups = ring.groups.index(stage).permute((1, 0)).load(gl.SliceLayout(2, words.type.layout))
    return gl.broadcast(words, groups[:, :, None])
