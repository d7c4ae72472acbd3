"""Launching kernels: what a GPU offers, what differs between Triton versions, and compiling with no GPU."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import DependenciesFinder

TRITON = tuple(int(part) for part in triton.__version__.split(".")[:2])
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Gluon is experimental, and a barrier misplaced by a new compiler gives wrong numbers rather than an error.
PROVEN_ON_HOPPER = {(3, 6), (3, 7), (3, 8), (3, 9)}
_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell
_AMD_WITH_MATRIX_CORES = re.compile(r"gfx(908|90a|942|950|1[1-9]\w\w)")  # CDNA, and RDNA 3 or later


def _steady_cache_keys() -> None:
    """Before 3.8 a kernel's key depends on which helpers were hashed already, so a new order of calls compiles anew."""
    update = DependenciesFinder._update_hash

    def helper_first(finder: Any, helper: Any) -> None:
        if finder.name.startswith("fuselane."):
            hash(helper)
        update(finder, helper)

    DependenciesFinder._update_hash = helper_first


if TRITON < (3, 8):
    _steady_cache_keys()


@dataclass(frozen=True, slots=True)
class Gpu:
    target: GPUTarget
    processors: int
    shared_bytes: int  # the most that one program may use

    @property
    def overlaps_launches(self) -> bool:
        return self.target.backend == "cuda" and self.target.arch >= 90 and not INTERPRETED

    @property
    def fp8(self) -> torch.dtype | None:
        """The encoding that it converts and multiplies. The interpreter's conversions round wrongly."""
        arch = self.target.arch
        if self.target.backend == "cuda":
            return torch.float8_e4m3fn if arch >= 89 and not INTERPRETED else None
        if arch == "gfx942":
            return torch.float8_e4m3fnuz
        return torch.float8_e4m3fn if arch.startswith(("gfx95", "gfx12")) else None


H100 = Gpu(GPUTarget("cuda", 90, 32), processors=132, shared_bytes=227 * 1024)


class _AbsentDriver:
    """All that compiling asks of a driver, and a list of what was compiled."""

    def __init__(self, gpu: Gpu):
        self.gpu = gpu
        self.compiled: list[Any] = []

    def get_current_target(self) -> GPUTarget:
        return self.gpu.target

    def get_current_device(self) -> GPUTarget:
        return self.gpu.target  # keys Triton's in-memory caches

    def get_current_stream(self, device: object = None) -> int:
        return 0


_absent: _AbsentDriver | None = None
_noted: ContextVar[list | None] = ContextVar("launches", default=None)
rehearsing = ContextVar("rehearsing", default=False)  # see rehearsal.py


@contextmanager
def compiling_for(gpu: Gpu) -> Iterator[list[Any]]:
    """Within this block, launches on CPU tensors only compile, for `gpu`, and the kernels gather in the list."""
    global _absent
    _absent = _AbsentDriver(gpu)
    triton.runtime.driver.set_active(_absent)
    try:
        yield _absent.compiled
    finally:
        _absent = None
        triton.runtime.driver.set_active(None)  # the next use picks the default again


def gpu_of(device: torch.device) -> Gpu:
    return _absent.gpu if _absent else _query(device)


@cache
def _query(device: torch.device) -> Gpu:
    if INTERPRETED:
        return H100
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        limits = driver.utils.get_device_properties(driver.get_current_device())
        return Gpu(driver.get_current_target(), limits["multiprocessor_count"], limits["max_shared_mem"])


def refusals(backend: str, device: torch.device) -> list[str]:
    """Why `backend` cannot run on `device` at all."""
    if INTERPRETED:
        return [] if backend == "portable" else ["Triton's interpreter does not run Gluon"]
    if device.type != "cuda":
        return [f"it needs a CUDA or ROCm device, not {device.type}"]
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return ["Triton's launcher needs a C compiler: install gcc, or set CC"]
    try:
        _query(device)  # builds Triton's C helpers
    except Exception as error:
        return [f"Triton cannot build its launcher, which needs Python's headers and the GPU's driver: {error}"]
    major, minor = torch.cuda.get_device_capability(device)
    if backend == "portable" and torch.version.hip:
        arch = torch.cuda.get_device_properties(device).gcnArchName.split(":")[0]
        return [] if _AMD_WITH_MATRIX_CORES.match(arch) else [f"it needs CDNA, or RDNA 3 or later, not {arch}"]
    if backend == "portable":
        return [] if major >= 8 else [f"it needs sm80 or later, not sm{major}{minor}"]
    if torch.version.hip or major != 9:
        return [f"it needs a Hopper GPU, not {torch.cuda.get_device_name(device)}"]
    if TRITON not in PROVEN_ON_HOPPER:
        return [f"its tests have not been run on a GPU with Triton {triton.__version__}"]
    return []


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` on `device`'s current stream. It may start early, so it must call `await_inputs`.

    Grids have one axis because the other two stop at 65,535.
    """
    options["enable_fp_fusion"] = True  # Triton 3.9 announces that the default will change
    if gpu_of(device).overlaps_launches:
        options["launch_pdl"] = True
    if rehearsing.get():
        with on_device(device):
            kernel.warmup(*args, grid=(programs,), **options)
        return
    if _absent:
        compiled = kernel.warmup(*args, grid=(programs,), **options)
        if compiled.metadata.shared > _absent.gpu.shared_bytes:  # as a launch would find
            raise OutOfResources(compiled.metadata.shared, _absent.gpu.shared_bytes, "shared memory")
        if (columns := getattr(compiled.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
            raise OutOfResources(columns, _TENSOR_MEMORY_COLUMNS, "tensor memory")
        _absent.compiled.append(compiled)
        return
    with on_device(device):
        compiled = kernel[programs,](*args, **options)
    if (launches := _noted.get()) is not None:
        launches.append((compiled, programs, args))


def on_device(device: torch.device) -> AbstractContextManager:
    return (
        nullcontext()
        if device.type != "cuda" or device.index == torch.cuda.current_device()
        else torch.cuda.device(device)
    )


def current_stream(device: torch.device) -> int:
    """As Triton reads it: `torch.cuda.current_stream` takes as long as a launch."""
    return 0 if (index := device.index) is None else torch._C._cuda_getCurrentRawStream(index)


@contextmanager
def noting_launches() -> Iterator[list[tuple[Any, int, tuple]]]:
    """Gather this thread's launches: the compiled kernel, the programs and the arguments of each."""
    launches: list[tuple[Any, int, tuple]] = []
    token = _noted.set(launches)
    try:
        yield launches
    finally:
        _noted.reset(token)


@triton.constexpr_function
def on_nvidia() -> bool:
    """Whether the kernel being compiled may use PTX."""
    return not INTERPRETED and tl.target_info.is_cuda()


@triton.constexpr_function
def on_nvidia_sm90() -> bool:
    """Whether the kernel being compiled may use the PTX of sm90 and later."""
    return not INTERPRETED and tl.target_info.cuda_capability_geq(9, 0)


@triton.constexpr_function
def _on_hopper() -> bool:
    return on_nvidia_sm90() and not tl.target_info.cuda_capability_geq(10, 0)


@triton.constexpr_function
def _on_cdna() -> bool:
    return not INTERPRETED and tl.target_info.is_hip() and tl.target_info.current_target().warp_size == 64


@triton.jit
def await_stores() -> None:
    """Wait for all of this program's threads, so that one of them can release what the others stored."""
    if _on_cdna():  # where a barrier leaves stores in flight, and a release waits only for its own wave's
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v,~{memory}", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def admit_next_kernel() -> None:
    """Let the stream's next kernel start as soon as it fits, so that its launch and weights overlap this one."""
    if on_nvidia_sm90():
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs() -> None:
    """Wait for the kernel before this one. Until then a kernel may read only what no recent kernel writes."""
    if on_nvidia_sm90():
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers: tl.tensor, NEAR: tl.constexpr = False) -> None:
    """Bring what they point to into L2, which is harmless even before `await_inputs`. NEAR is into L1."""
    if on_nvidia():
        PTX: tl.constexpr = "prefetch.global.L1 [$1]; // $0" if NEAR else "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(PTX, "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """An fp32 product with no TF32 rounding."""
    if INTERPRETED:  # which would multiply bf16's raw bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def settle(total: tl.tensor) -> tl.tensor:
    """Finish a loop's `dot` within its turn. Left in flight, wgmma can see the next turn's left operand."""
    if _on_hopper():
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1)
    return total
