"""What a kernel compiled for NVIDIA uses, read from its binary."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    matrix_instructions: int
    serialized: bool  # ptxas gave up on overlapping wgmma instructions


def disassemble(compiled: Any, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *flags, cubin.name], text=True)


def resources(compiled: Any) -> Resources:
    usage = dict(re.findall(r"(REG|STACK):(\d+)", disassemble(compiled, "-res-usage")))
    matrix = re.findall(r"\bH(?:G)?MMA\b.*", disassemble(compiled, "-sass"))
    # A wgmma that ends a batch names a scoreboard. When serialized, every one does.
    wgmma = [line for line in matrix if line.startswith("HGMMA")]
    serialized = len(wgmma) > 1 and all("gsb0" in line for line in wgmma)
    return Resources(int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared, len(matrix), serialized)
