"""Errors meant for users. Each names the argument, what came and what would work."""


class FuselaneError(Exception):
    """Base of every error that fuselane raises on purpose."""


class ArgumentError(FuselaneError, ValueError):
    """An argument has a value that cannot be used."""


class ArgumentTypeError(FuselaneError, TypeError):
    """An argument has the wrong type or dtype."""


class UnsupportedError(FuselaneError, NotImplementedError):
    """A valid request that fuselane, or the chosen backend, does not implement."""


class CheckpointError(FuselaneError, ValueError):
    """A checkpoint is damaged or contradicts itself."""


class NotFoundError(FuselaneError, FileNotFoundError):
    """A model or a file is not there."""


class OutOfMemoryError(FuselaneError, MemoryError):
    """The job does not fit the device's memory."""


class RankError(FuselaneError, RuntimeError):
    """The processes that share a model disagree, or one of them is gone."""
