"""What a compiled kernel uses, read from its machine code."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton


class Resources(NamedTuple):
    registers: int  # a thread's; on AMD, the vector ones, which from gfx90a on include the accumulators
    spilled_bytes: int  # a thread's
    shared_bytes: int
    matrix_instructions: int
    matrix_kind: str  # "" if there are none
    serialized: bool = False  # ptxas gave up on overlapping wgmma instructions


_NVIDIA_KINDS = {"UTCHMMA": "tcgen05", "HGMMA": "wgmma", "QGMMA": "wgmma", "HMMA": "MMA"}  # by opcode, fastest first


def resources(compiled: Any) -> Resources:
    return _on_amd(compiled) if "amdgcn" in compiled.asm else _on_nvidia(compiled)


def disassemble(compiled: Any, *flags: str) -> str:
    """What cuobjdump says of a kernel for NVIDIA."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, cubin.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def _on_nvidia(compiled: Any) -> Resources:
    usage = dict(re.findall(r"(REG|STACK):(\d+)", disassemble(compiled, "-res-usage")))
    matrix = re.findall(rf"\b({'|'.join(_NVIDIA_KINDS)})\b(.*)", disassemble(compiled, "-sass"))
    kind = next((kind for opcode, kind in _NVIDIA_KINDS.items() if opcode in dict(matrix)), "")
    # A wgmma that ends a batch names a scoreboard. When serialized, every one does.
    wgmma = [operands for opcode, operands in matrix if _NVIDIA_KINDS[opcode] == "wgmma"]
    serialized = len(wgmma) > 1 and all("gsb0" in operands for operands in wgmma)
    return Resources(int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared, len(matrix), kind, serialized)


def _on_amd(compiled: Any) -> Resources:
    assembly = compiled.asm["amdgcn"]
    usage = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size): +(\d+)", assembly))
    matrix = re.findall(r"^\s+v_(mfma|wmma)_", assembly, re.MULTILINE)
    registers, spilled = int(usage["vgpr_count"]), int(usage["private_segment_fixed_size"])
    return Resources(registers, spilled, compiled.metadata.shared, len(matrix), matrix[0].upper() if matrix else "")
