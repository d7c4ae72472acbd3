"""Output that appears whole or not at all."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fuselane.errors import ArgumentError, ArgumentTypeError, FuselaneError

# From `kill`, a job scheduler or a closed terminal.
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def staged(path: str | os.PathLike[str], *, folder: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """Yield where to create a file, or a `folder`, which becomes `path` if the block ends without an error.

    The place has the name of `path`, and files written beside it, such as a graph's external data, move with it.
    A folder may take the place of an empty one. Nothing else is replaced, so a job cannot destroy its source, unless
    the caller asks to `overwrite` a file.
    """
    target = destination(path, folder=folder, overwrite=overwrite)
    with (
        _unwinding_when_ended(),
        _explained(path),
        TemporaryDirectory(prefix=".fuselane-", dir=target.parent) as stage,  # a rename stays within a file system
    ):
        yield (made := Path(stage, target.name))
        _flush(Path(stage))
        companions = [target.with_name(name) for name in os.listdir(stage) if name != target.name]
        for companion in companions:
            _check_vacant(companion)
        _check_vacant(target, folder, overwrite)
        try:
            for each in [*companions, target]:
                os.replace(Path(stage, each.name), each)
        finally:
            if made.exists():
                for companion in companions:
                    companion.unlink(missing_ok=True)


def destination(path: str | os.PathLike[str], *, folder: bool = False, overwrite: bool = False) -> Path:
    """Where `staged` would put its output. This refuses a bad place before any work is done."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"the output must be a path, not {type(path).__name__}")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    with _explained(path):
        _check_vacant(target, folder, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise ArgumentError(f"cannot write {os.fspath(path)!r}: its folder is read-only")
    return target


def _check_vacant(path: Path, folder: bool = False, overwrite: bool = False) -> None:
    if folder and path.is_dir() and not any(path.iterdir()):
        if os.path.ismount(path) or path.samefile(os.curdir):
            raise ArgumentError(f"the output {str(path)!r} is a mount point or the current folder; name one inside it")
    elif os.path.lexists(path) and not (overwrite and path.is_file()):
        raise ArgumentError(f"the output {str(path)!r} already exists; remove it, or choose another name")


def _flush(stage: Path) -> None:
    """A crash could otherwise keep the new name and lose the data. Some disks report only now that they are full."""
    for path in filter(Path.is_file, stage.rglob("*")):
        with path.open("ab") as file:
            os.fsync(file)


@contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FuselaneError):
            raise
        raise ArgumentError(f"cannot write {os.fspath(path)!r}: {error}") from error


@contextmanager
def _unwinding_when_ended() -> Iterator[None]:
    """A signal that would end the process on the spot does so once the block has cleaned up."""
    may_handle = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDINGS if may_handle and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
