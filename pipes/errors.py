"""The errors that shardpipes raises.

Each takes one message: a DataLoader rebuilds a worker's error from its type and text.
"""


class PipeError(Exception):
    """The base of all errors."""


class DataError(PipeError):
    """Bad data. The message names the file, the sample or offset, and the cause."""


class UsageError(PipeError, ValueError):
    """A wrong argument or an impossible order of stages. The message names the fix."""


class DecodeError(DataError):
    """A value that its decoder cannot read, which `decode(on_error=)` could skip."""
