import subprocess
import sys

import pytest

from fuselane import threads


def test_an_error_reaches_whoever_waits():
    with pytest.raises(ZeroDivisionError):
        threads.start(lambda: 1 / 0).result()


def test_work_starts_after_the_main_thread_has_ended():
    code = (
        "import threading; from fuselane import threads\n"
        "threading.Thread(target=lambda: threading.main_thread().join() or print(threads.start(int).result())).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"
