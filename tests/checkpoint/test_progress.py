import io
import sys

import pytest

from fuselane import progress as module


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "seconds", "shown"), [(Terminal, 2, True), (Terminal, 0.5, False), (io.StringIO, 2, False)]
)
def test_the_bar_needs_a_terminal_and_long_work(monkeypatch, stream, seconds, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(module, "monotonic", iter([0, 0.1, seconds]).__next__)
    stdout = sys.stdout
    with module.progress("[/bold] work", 10) as advance:
        advance(3)
        advance(4)
        assert sys.stdout is stdout
    text = sys.stderr.getvalue()
    assert ("[/bold] work" in text and "7/10" in text) if shown else text == ""
