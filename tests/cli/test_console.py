import io
import os
import sys

import pytest

from fuselane.cli import main
from fuselane.cli.console import print_stream, results


def test_characters_that_the_output_cannot_hold_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    with results():
        assert print_stream(["é", "中"]) == "é中"
    assert sys.stdout.buffer.getvalue() == b"\xe9\\u4e2d\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_an_error_with_no_traceback(capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="1"):
            main(["info"])
    assert capsys.readouterr().err == "error: [Errno 28] No space left on device\n"
