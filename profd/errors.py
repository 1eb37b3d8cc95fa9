"""Expected failures. Each message names the cause and the fix, and is shown without a traceback."""


class Error(Exception):
    """A request to profd failed."""

    __module__ = "profd"
    exit_code = 1


class UsageError(Error):
    """The caller asked for something that makes no sense."""

    exit_code = 2


class NoDaemonError(Error):
    """Nothing is listening on any of the sockets."""
