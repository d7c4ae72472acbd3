"""Packages that only some features need."""

from importlib.util import find_spec

from fuselane.errors import UnsupportedError


def require(extra: str, feature: str, *packages: str) -> None:
    """Each package is imported and installed under one name.

    The advice names the packages, as that works however fuselane was installed, and fuselane is on no index.
    """
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UnsupportedError(f"{feature} needs fuselane's {extra} extra; run: pip install {' '.join(missing)}")
