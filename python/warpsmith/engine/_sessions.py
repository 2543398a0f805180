"""Each model's session, kept beside it so that copying or saving the model meets none."""

import threading
import weakref
from typing import Any, TypeVar

from torch import nn

Kept = TypeVar("Kept")

_sessions: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
_sessions_lock = threading.Lock()


def session_of(model: nn.Module, kind: type[Kept]) -> Kept:
    with _sessions_lock:
        return _sessions.get(model) or _sessions.setdefault(model, kind())


def forget_session(model: nn.Module) -> None:
    with _sessions_lock:
        session = _sessions.get(model)
    if session is not None:
        session.clear()
