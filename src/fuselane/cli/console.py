"""Results go to standard output and all else to standard error, both as plain text."""

import sys
from collections.abc import Iterable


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
