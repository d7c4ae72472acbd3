"""The examples in the README and under docs/."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each `fuselane` command."""
    text = "".join(blocks(page, "sh|console")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:\$ |\w+=\S+ )?fuselane (.*)", text, re.M)]
