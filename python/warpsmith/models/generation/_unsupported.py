class Unsupported(Exception):  # noqa: N818 (a signal, not an error)
    """Why a call should go through the model's own `generate`. Nothing has been generated yet."""
