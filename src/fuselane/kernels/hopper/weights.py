"""Weights on their way from memory, through a ring in shared memory, to a tensor core's left operand."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fuselane.kernels.hopper.channel import Channel, open_channel, receive, reserve, send, stages_for
from fuselane.kernels.hopper.dialect import describe
from fuselane.kernels.hopper.eviction import load_box
from fuselane.kernels.weights import Fp8Weight, Int4Weight, Weight

FP8_GROUP = 128  # the one size that the kernels take, beside a whole row


def parts_of(weight: Weight) -> tuple[Tensor, Tensor | None]:
    """The matrix, and its groups [groups, outputs] if it has any. An FP8 row's one scale stands for all its groups."""
    if isinstance(weight, Int4Weight):
        return weight.words, weight.packed_groups()
    if isinstance(weight, Fp8Weight):
        return weight.values, weight.scales.expand(-(-weight.shape[1] // FP8_GROUP), -1)
    return weight, None


def describe_weight(weight: Weight, rows: int, chunk: int) -> tuple[TensorDescriptor, TensorDescriptor | None]:
    """Descriptors of those parts, for `rows` outputs by `chunk` inputs."""
    matrix, groups = parts_of(weight)
    width, size = (chunk // 8, weight.group_size) if isinstance(weight, Int4Weight) else (chunk, FP8_GROUP)
    boxes = describe(matrix, [rows, width])
    return boxes, None if groups is None else describe(groups, [chunk // size, rows], swizzled=False)


class WeightRing(NamedTuple):
    matrix: gl.shared_memory_descriptor
    groups: gl.shared_memory_descriptor  # unused for 16-bit weights
    channel: Channel


@gluon.jit
def weight_ring(matrix: gl.tensor, groups: gl.tensor, STAGES: gl.constexpr, READERS: gl.constexpr) -> WeightRing:
    boxes = stages_for(matrix, STAGES)
    return WeightRing(boxes, boxes if groups is None else stages_for(groups, STAGES), open_channel(STAGES, READERS))


@gluon.jit
def send_weights(
    ring: WeightRing,
    turn: gl.tensor,
    matrix: gl.tensor,
    groups: gl.tensor,
    row: gl.tensor,
    chunk: gl.tensor,
    ONCE: gl.constexpr,
) -> None:
    # A ring first fills two stages at a time. A burst would only queue ahead of the running kernel's loads.
    if (turn >= 2) & (turn < ring.matrix.shape[0]):
        receive(ring.channel, turn - 2)
    stage = reserve(ring.channel, turn)
    landed = send(ring.channel, stage, matrix.block_type.nbytes + (0 if groups is None else groups.block_type.nbytes))
    load_box(matrix, [row, chunk * matrix.block_type.shape[1]], landed, ring.matrix.index(stage), ONCE)
    if groups is not None:
        load_box(groups, [chunk * groups.block_type.shape[0], row], landed, ring.groups.index(stage), ONCE)


@gluon.constexpr_function
def word_layout(rows: int, words: int, row_warps: int, word_warps: int, span: int) -> gl.DistributedLinearLayout:
    """Thread c of quad r holds word c of each four, for rows r and r + 8: its own fragments once dequantized.

    Warps take turns, by 16 rows and by `span` words.
    """

    def doubling(start: int, stop: int) -> list[int]:
        return [start << i for i in range((stop // start).bit_length() - 1)]

    own_words = doubling(4, span) + doubling(span * word_warps, words)
    return gl.DistributedLinearLayout(
        reg_bases=[[8 % rows, 0]] + [[0, w] for w in own_words] + [[r, 0] for r in doubling(16 * row_warps, rows)],
        lane_bases=[[0, 1], [0, 2], [1 % rows, 0], [2 % rows, 0], [4 % rows, 0]],
        warp_bases=[[r, 0] for r in doubling(16, 16 * row_warps)] + [[0, w] for w in doubling(span, span * word_warps)],
        block_bases=[],
        shape=[rows, words],
    )
