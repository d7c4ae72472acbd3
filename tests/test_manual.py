"""The manual's examples work. The README's run in test_install.py, as a user would run them."""

import re

import pytest
import typer

from fuselane.cli import app
from tests.manual import DOCS, README, ROOT, blocks, commands
from tests.tiny import save_tiny

PAGES = [README, *sorted(DOCS.glob("*.md"))]
# How many of a page's first Python examples are whole programs. None is all.
RUNNABLE = {"getting-started": None, "attention": None, "engine": None, "flash-attn": 1, "fp8": 1, "transformers": 1}


@pytest.mark.parametrize(("page", "count"), RUNNABLE.items())
def test_python_examples_run(tmp_path, monkeypatch, page, count):
    monkeypatch.chdir(tmp_path)
    save_tiny("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder wins over the hub
    names = {}
    for example in blocks(DOCS / f"{page}.md", "python")[:count]:
        exec(example, names)
    assert names.keys() & {"out", "llm", "model"}


def test_every_command_parses():
    examples = [arguments for page in PAGES for arguments in commands(page)]
    assert len(examples) > 20
    for arguments in examples:
        command, name = typer.main.get_command(app), "fuselane"
        while hasattr(command, "commands"):
            name, *arguments = arguments
            command = command.commands[name]
        command.make_context(name, arguments)


def test_nothing_installs_fuselane_by_its_bare_name():
    """It is on no index, so that name could fetch a stranger's package."""
    by_name = re.compile(r"""pip install ['"]?fuselane\b(?!(\[[\w,]+\])? @)""")
    files = [*PAGES, *(ROOT / "src").rglob("*.py")]
    assert [file for file in files if by_name.search(file.read_text(encoding="utf-8"))] == []


def test_every_page_is_in_the_readmes_table():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", README.read_text(encoding="utf-8"))) == {x.name for x in PAGES[1:]}
