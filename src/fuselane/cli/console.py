"""Results go to standard output and all else to standard error, both as plain text."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from io import TextIOWrapper

from fuselane import torchrun

_GRACE = 5.0  # seconds


@contextmanager
def results() -> Iterator[None]:
    """Standard output escapes what its encoding lacks, and fails while the command runs rather than at exit."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with _silence() if torchrun.rank() else nullcontext():
            yield
    except OSError:
        try:
            print(end="", flush=True)
        except OSError:
            with suppress(OSError):
                sys.stdout.close()  # or Python would try the same bytes again at exit
        raise


@contextmanager
def _silence() -> Iterator[None]:
    """Under torchrun, rank 0 speaks for all.

    Most failures strike every rank, and torchrun ends them all once one exits. So the others hold theirs back for a
    moment, and live to report only one that rank 0 does not share.
    """
    with open(os.devnull, "w", encoding="utf-8") as void, redirect_stdout(void), redirect_stderr(void):
        try:
            yield
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                time.sleep(_GRACE)
            raise


def report(kind: str, message: object) -> None:
    origin = f" on rank {torchrun.rank()}" if torchrun.rank() else ""
    print(f"{kind}{origin}:", *str(message).splitlines(), file=sys.stderr)


def print_stream(pieces: Iterable[str]) -> str:
    """Print text as it comes, end the line whatever happens, and return the text."""
    printed = []
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
            printed.append(piece)
    finally:
        print(flush=True)
    return "".join(printed)
