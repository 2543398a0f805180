"""Tells the user, once for each cause, that a model on a GPU has lost an optimisation."""

import warnings

from ..errors import FallbackWarning
from ..ops._op import constant_when_compiled

_told: set[str] = set()


@constant_when_compiled
def warn_slower(loss: str, cause: str, remedy: str) -> bool:
    if (message := f"warpsmith: {loss}, because {cause}. {remedy}") not in _told:
        _told.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return True
