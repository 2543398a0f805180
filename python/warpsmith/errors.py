"""What warpsmith raises and warns of, beyond PyTorch's own exception types."""


class UnsupportedError(RuntimeError):
    """A kernel was insisted on, by `backend("native")` or `variant=`, and cannot take the call."""


class FallbackWarning(RuntimeWarning):
    """A CUDA tensor went to PyTorch because the native build is missing or unusable."""
