from ..errors import UnsupportedError


class Unsupported(Exception):  # noqa: N818 (a signal, not an error)
    """Why our loop cannot stand in for the model's own, and what the user can do about it."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy

    def for_engine(self) -> UnsupportedError:
        reason = f"{self}. {self.remedy}".strip()
        return UnsupportedError(f"warpsmith.Engine cannot serve this model: {reason}")
