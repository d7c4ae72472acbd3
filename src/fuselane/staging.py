"""Output that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fuselane.errors import ArgumentError, ArgumentTypeError, FuselaneError


@contextmanager
def staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield where to create a file or a folder, which becomes `path` if the block ends without an error.

    The place has the name of `path`, and files written beside it, such as a graph's external data, move with it.
    Nothing but an empty folder is ever replaced, so a job cannot destroy its source.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"the output must be a path, not {type(path).__name__}")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        _check_vacant(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        # A rename is atomic only within one file system, hence a sibling.
        with TemporaryDirectory(prefix=".fuselane-", dir=target.parent) as stage:
            yield Path(stage, target.name)
            companions = [name for name in os.listdir(stage) if name != target.name]
            for name in [*companions, target.name]:
                _check_vacant(target.with_name(name))
            for name in [*companions, target.name]:
                os.replace(Path(stage, name), target.with_name(name))
    except OSError as error:
        if isinstance(error, FuselaneError):
            raise
        raise ArgumentError(f"cannot write {os.fspath(path)!r}: {error}") from error


def _check_vacant(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise ArgumentError(f"the output {str(path)!r} already exists; remove it, or choose another name")
