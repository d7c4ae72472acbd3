"""Reading NVIDIA's machine code, as cuobjdump prints it."""

import re


def loops(sass):
    """The code from each backward branch's target to the branch."""
    for branch in re.finditer(r"/\*(\w{4})\*/.* BRA 0x(\w+)", sass):
        if (target := int(branch[2], 16)) < int(branch[1], 16):
            yield sass[sass.index(f"/*{target:04x}*/") : branch.start()]


def _uniform_registers(instruction):
    """Those that it writes, and those that it reads for a wgmma's descriptors."""
    opcode, _, rest = re.sub(r"^@\S+ ", "", instruction).partition(" ")
    operands, written, read = rest.split(", "), set(), set()
    if opcode.startswith(("R2UR", "ULOP3", "ELECT")) and "P" in operands[0]:
        operands.pop(0)
    if operands and (first := re.fullmatch(r"UR(\d+)", operands[0])):
        written = {int(first[1]) + i for i in range(2 if ".64" in opcode or "WIDE" in opcode else 1)}
    for place, operand in enumerate(operands[1:] if opcode.startswith(("UIADD3", "HGMMA")) else []):
        if found := re.match(r"(gdesc\[|-)?UR(\d+)", operand):  # with A in registers, only B has a descriptor
            read |= {int(found[2]) + i for i in (range(2 * place, 4) if found[1] == "gdesc[" else [0])}
    return written, read


def unset_descriptors(sass):
    """Instructions that some path reaches before their descriptor is written. ptxas 12.8 can leave such paths."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?)\s*;", sass)}
    registers = {at: _uniform_registers(text) for at, text in code.items()}
    surely_set, pending = {0: set()}, [0]
    while pending:
        at = pending.pop()
        after, branch = surely_set[at] | registers[at][0], re.search(r"\bBRA\S* (.*)0x(\w+)", code[at])
        goes_on = code[at][0] == "@" or (branch[1] if branch else not code[at].startswith("EXIT"))
        for target in [at + 16] * bool(goes_on) + ([int(branch[2], 16)] if branch else []):
            if target in code and not (target in surely_set and surely_set[target] <= after):
                surely_set[target] = surely_set.get(target, after) & after
                pending.append(target)
    return [code[at] for at, known in surely_set.items() if not registers[at][1] <= known]
