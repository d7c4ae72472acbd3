"""Results go to standard output and all else to standard error, both as plain text."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper


@contextmanager
def results() -> Iterator[None]:
    """Standard output escapes what its encoding lacks, and fails while the command runs rather than at exit."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
    except OSError:
        try:
            print(end="", flush=True)
        except OSError:
            with suppress(OSError):
                sys.stdout.close()  # or Python would try the same bytes again at exit
        raise


def report(kind: str, message: object) -> None:
    print(f"{kind}:", *str(message).splitlines(), file=sys.stderr)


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
