"""The two ways in which native code can fail to exist."""


class UnavailableError(RuntimeError):
    """This machine lacks something. The message gives the cause and the remedy."""


class BuildError(RuntimeError):
    """A compiler that should work has failed. The message ends with its output."""
