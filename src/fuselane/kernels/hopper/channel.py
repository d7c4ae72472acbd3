"""A producer warp hands stages of shared memory to consumer warps, round and round.

Both sides count their turns from zero. Turn t uses stage t % stages, and its lap gives the barriers' phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier


class Channel(NamedTuple):
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Stream(NamedTuple):
    """A channel and the stages that it guards."""

    tiles: gl.shared_memory_descriptor
    channel: Channel


@gluon.jit
def stages_for(source: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_type.shape, source.layout)


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """These must be used. Triton gives the memory of an unused barrier to a tile, which the barrier then corrupts."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def open_channel(STAGES: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Channel:
    channel = Channel(_barriers(STAGES, WRITERS), _barriers(STAGES, READERS))
    fence_async_shared()
    return channel


@gluon.jit
def open_one_way(STAGES: gl.constexpr, WRITERS: gl.constexpr) -> Channel:
    """A channel whose stages are never reserved or released."""
    full = _barriers(STAGES, WRITERS)
    fence_async_shared()
    return Channel(full, full)


@gluon.jit
def _place(channel: Channel, turn: gl.tensor) -> tuple:
    turn = gl.to_tensor(turn).to(gl.uint32)  # signed division costs several more instructions
    return (turn % channel.full.shape[0]).to(gl.int32), (turn // channel.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def reserve(channel: Channel, turn: gl.tensor) -> gl.tensor:
    """Wait until the turn's stage is free, and return it."""
    stage, phase = _place(channel, turn)
    mbarrier.wait(channel.empty.index(stage), phase ^ 1)
    return stage


@gluon.jit
def send(channel: Channel, stage: gl.tensor, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """The stage is full once BYTES have been copied under the barrier that this returns."""
    mbarrier.expect(channel.full.index(stage), BYTES)
    return channel.full.index(stage)


@gluon.jit
def send_nothing(channel: Channel, stage: gl.tensor, when: gl.tensor) -> None:
    """Stand in for a writer that the stage does not need this time."""
    mbarrier.arrive(channel.full.index(stage), pred=when)


@gluon.jit
def meet(channel: Channel, turn: gl.tensor) -> None:
    """Count a writer in, whose plain stores to the turn's stage wgmma may then read."""
    fence_async_shared()
    mbarrier.arrive(channel.full.index(_place(channel, turn)[0]))


@gluon.jit
def receive(channel: Channel, turn: gl.tensor) -> gl.tensor:
    """Wait until the turn's stage is full, and return it."""
    stage, phase = _place(channel, turn)
    mbarrier.wait(channel.full.index(stage), phase)
    return stage


@gluon.jit
def release(channel: Channel, turn: gl.tensor, when: gl.tensor = True) -> None:
    """For a stage that wgmma or the copy engine has finished reading."""
    mbarrier.arrive(channel.empty.index(_place(channel, turn)[0]), pred=when)


@gluon.jit
def release_after_loads(channel: Channel, turn: gl.tensor) -> None:
    """For a stage that was loaded into registers. With no fence, the next copy can overtake a slow load."""
    fence_async_shared()
    release(channel, turn)
