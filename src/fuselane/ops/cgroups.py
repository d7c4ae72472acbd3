"""The memory limits of Linux's control groups. A container that passes one is killed, whatever its host has free."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")
# By the controllers that name a hierarchy, for versions 2 and 1: its limit, its use, and the file cache in that use.
_NAMES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def headrooms() -> list[int]:
    """Bytes left under each limit on this process. Cached files count as free, as the kernel drops them first."""
    found = []
    for folder, controllers in _groups():
        limit, used, cached = _NAMES[controllers]
        with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
            left = int((folder / limit).read_text()) - int((folder / used).read_text())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            found.append(max(left + sum(int(stats.get(name, 0)) for name in cached), 0))
    return found


def _groups() -> Iterator[tuple[Path, str]]:
    """This process's and those above it. A container may be told the host's path, and have its own group at the top."""
    with suppress(OSError):  # not Linux
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _NAMES:
                own = Path(path.lstrip("/"))
                for group in own, *own.parents:
                    yield _ROOT / "sys/fs/cgroup" / controllers / group, controllers
