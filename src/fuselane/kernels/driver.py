"""Launching a compiled kernel through the CUDA driver itself, from arguments that were packed once.

Triton's launcher parses every argument and encodes every descriptor anew, which takes about 40 us for Hopper's
attention. Here a launch only writes the new addresses. The names and constants are those of cuda.h.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fuselane.locks import Lock

_SCALARS = {"i32": "i", "i64": "q", "u64": "Q", "fp32": "f"}
_ELEMENTS = {torch.float8_e4m3fn: 0, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # CUtensorMapDataType
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_L2_PROMOTION_128B = 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_SLOT = 128  # bytes for each parameter: the size of a CUtensorMap, and a multiple of its alignment
_TRAILING = 2  # Triton appends pointers to scratch memory, which our kernels do not use


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        _cuda().cuGetErrorString(status, ctypes.byref(message := c_char_p()))
        raise RuntimeError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")


def can_launch(compiled: Any) -> bool:
    """Not for AMD, nor for a kernel that a profiler has instrumented."""
    built = compiled.metadata
    return built.target.backend == "cuda" and not (built.global_scratch_size or built.instrumentation_mode)


def _parameters(kinds: Iterable, arguments: Iterable) -> Iterator[tuple[str, Any]]:
    """Triton's calling convention: tuples are flat, constants absent, and a descriptor brings its shape and strides."""
    for kind, argument in zip(kinds, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _parameters(kind, argument)
        elif kind != "constexpr":
            yield kind, argument
            if kind.startswith("tensordesc"):
                yield from (("i32", size) for size in argument.shape)
                yield from (("i64", stride) for stride in argument.strides)


def _encode(descriptor: Any, tensor_map: c_void_p) -> None:
    x, rank = descriptor.base, len(descriptor.shape)
    shape = (c_uint64 * rank)(*descriptor.shape[::-1])  # the driver counts axes from the innermost
    strides = (c_uint64 * rank)(*(stride * x.itemsize for stride in descriptor.strides[-2::-1]))
    box, steps = (c_uint * rank)(*descriptor.block_shape[::-1]), (c_uint * rank)(*[1] * rank)
    modes = 0, _SWIZZLES[descriptor.layout.swizzle_byte_width], _L2_PROMOTION_128B, 0
    address = c_void_p(x.data_ptr())
    _check(
        _cuda().cuTensorMapEncodeTiled(
            tensor_map, _ELEMENTS[x.dtype], rank, address, shape, strides, box, steps, *modes
        )
    )


class PackedLaunch:
    """Built with the kernel's device current. `place` tells where a tensor will stand among those of a later call."""

    def __init__(self, compiled: Any, programs: int, arguments: tuple, place: Callable[[Tensor], int]):
        parameters = list(_parameters(compiled.src.signature.values(), arguments))
        count = len(parameters) + _TRAILING
        self._memory = ctypes.create_string_buffer((count + 1) * _SLOT)
        first = -(-ctypes.addressof(self._memory) // _SLOT) * _SLOT
        self._slots = (c_void_p * count)(*range(first, first + count * _SLOT, _SLOT))
        self._pointers, self._tensor_maps = [], []
        for slot, (kind, value) in zip(self._slots, parameters, strict=False):
            if kind.startswith("*"):
                self._pointers.append((c_uint64.from_address(slot), place(value)))
            elif kind.startswith("tensordesc"):
                _encode(value, c_void_p(slot))
                self._tensor_maps.append((c_void_p(slot), c_void_p(value.base.data_ptr()), place(value.base)))
            else:
                struct.pack_into(_SCALARS[kind], self._memory, slot - ctypes.addressof(self._memory), value)

        built = compiled.metadata
        self._attribute = (c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)  # its id, padding and value
        self._config = _LaunchConfig((programs, 1, 1), (32 * built.num_warps, 1, 1), built.shared)
        self._config.attributes, self._config.attribute_count = ctypes.addressof(self._attribute), built.launch_pdl
        self._compiled = compiled  # which keeps the function loaded
        self._arguments = ctypes.byref(self._config), c_void_p(compiled.function), self._slots, None
        self._context, self._current = c_void_p(), c_void_p()
        _check(_cuda().cuCtxGetCurrent(ctypes.byref(self._context)))
        self._to_current = ctypes.byref(self._current)
        self._lock = Lock()

    def __call__(self, tensors: list[Tensor], stream: int) -> None:
        _check(self._lock.run(self._launch, tensors, stream))

    def _launch(self, tensors: list[Tensor], stream: int) -> int:
        cuda = _cuda()
        # Another device may be current, or none at all on a thread of autograd's.
        cuda.cuCtxGetCurrent(self._to_current)
        if foreign := self._current.value != self._context.value:
            _check(cuda.cuCtxPushCurrent_v2(self._context))
        status = 0
        for pointer, place in self._pointers:
            pointer.value = tensors[place].data_ptr()
        for tensor_map, address, place in self._tensor_maps:
            if (new := tensors[place].data_ptr()) != address.value:
                address.value = new
                status = status or cuda.cuTensorMapReplaceAddress(tensor_map, address)
        self._config.stream = stream
        status = status or cuda.cuLaunchKernelEx(*self._arguments)
        if foreign:
            cuda.cuCtxPopCurrent_v2(self._to_current)
        return status
