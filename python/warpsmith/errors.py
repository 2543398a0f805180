"""What warpsmith raises and warns of, beyond PyTorch's own exception types."""


class UnsupportedError(RuntimeError):
    """A kernel was insisted on, by `backend("native")` or `variant=`, and cannot take the call."""


class FallbackWarning(RuntimeWarning):
    """Work on a GPU runs more slowly than it could. The message has the cause and the remedy."""
