"""No ending, and no full disk, leaves half a result or harms an old one."""

import itertools
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import fuselane
from fuselane.cli import main
from fuselane.errors import ArgumentError
from fuselane.staging import staged
from tests.engine.toy import interrupt_at
from tests.tiny import save_tiny

BENCH = "bench attention --lengths 2x8 --heads 2 --kv-heads 2 --dim 8 --peer none --device cpu"
COMMANDS = {
    "quantize": "quantize {model} new --device cpu",
    "calibrate": "calibrate {model} --text {model}/text --tokens 32 --output new --device cpu",
    "export": "onnx export {model} new",
    "bench": f"{BENCH} --json old --csv new",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=32)
    (folder / "text").write_text("".join(map(str, range(100))))
    return folder


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=COMMANDS)
def command(request, model):
    """Runs one beside an old result, and returns its exit status."""
    if request.param == "export":
        pytest.importorskip("onnxruntime")
    Path("old").write_text("kept")

    def run():
        with pytest.raises(SystemExit) as stop:
            main([word.format(model=model) for word in COMMANDS[request.param].split()])
        return stop.value.code

    return run


def files():
    return {path.name: path.read_text() for path in Path().iterdir()}


@contextmanager
def files_of_at_most(size):
    """Writing fails part of the way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_changes_nothing(command, capsys):
    with files_of_at_most(200):
        assert command() == 1
    assert "error: cannot write" in capsys.readouterr().err
    assert files() == {"old": "kept"}


def test_an_interrupt_with_everything_written_changes_nothing(command, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(signal.SIGINT))
    assert command() == 130
    assert files() == {"old": "kept"}


def test_a_file_and_its_companion_survive_an_interrupt_together_or_not_at_all():
    outcomes = set()
    for point in itertools.count():
        with suppress(KeyboardInterrupt), interrupt_at(point):
            with staged(f"{point}/graph") as file:
                file.touch()
                file.with_name("data").touch()
            break
        outcomes.add(tuple(sorted(path.name for path in Path().glob(f"{point}/[!.]*"))))
    assert outcomes == {(), ("data", "graph")}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_still_ends_the_process_and_leaves_no_stage(name):
    code = f"""
import signal
from fuselane.staging import staged
signal.signal(signal.{name}, signal.SIG_DFL)
with staged("outer") as outer, staged("inner") as inner:
    outer.touch()
    signal.raise_signal(signal.{name})
"""
    process = subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": f"{fuselane.__path__[0]}/.."})
    assert (process.returncode, files()) == (-getattr(signal, name), {})


def test_other_threads_and_the_callers_own_handlers_are_left_alone():
    def write(name):
        with staged(name) as file:
            file.write_text(str(signal.getsignal(signal.SIGTERM) == signal.SIG_IGN))

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(write, "thread").result()
        write("default")
        assert signal.signal(signal.SIGTERM, signal.SIG_IGN) == signal.SIG_DFL
        write("ignored")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert files() == {"thread": "False", "default": "False", "ignored": "True"}


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("empty", {}, "already exists"),
        ("pipe", {"overwrite": True}, "already exists"),
        ("mount", {"folder": True}, "is a mount point"),
        ("here", {"folder": True}, "or the current folder"),
    ],
)
def test_a_place_that_a_rename_would_fail_on_or_spoil_is_refused_before_the_work(
    tmp_path, monkeypatch, path, options, message
):
    for folder in "empty", "mount", "here":
        os.mkdir(folder)
    os.mkfifo("pipe")
    monkeypatch.chdir("here")
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "mount")
    with pytest.raises(ArgumentError, match=message), staged(tmp_path / path, **options):
        pytest.fail("the work began")
