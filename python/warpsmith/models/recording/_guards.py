"""The conditions under which a recording holds, as a function that is checked at every call."""

from collections.abc import Callable, Sequence
from typing import Any

# From a module, and a call's arguments and keywords: the graph's inputs, or None if it is stale.
Guard = Callable[[Any, Sequence[Any], dict[str, Any]], tuple[Any, ...] | None]

_BY_VALUE = (int, float, str, tuple, list, dict)


class Unrecognized(Exception):  # noqa: N818 (it is no error: the module just stays as it is)
    """Its text completes the sentence "its `forward` …"."""


class Guards:
    """Collects Python expressions over `self`, `args` and `kwargs`.

    They reach each value by its path from the module, so one recording serves every layer of a
    model, and keeps none of them alive.
    """

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._constants: dict[str, Any] = {}

    def constant(self, value: object) -> str:
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def read(self, expression: str) -> str:
        """The variable that holds its value."""
        if expression not in self._variables:
            variable = self._variables[expression] = f"v{len(self._variables)}"
            self._lines[f"{variable} = {expression}"] = None
        return self._variables[expression]

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def expect(self, expression: str, value: object) -> None:
        relation = "==" if isinstance(value, _BY_VALUE) and type(value) is not bool else "is"
        self.require(f"{expression} {relation} {self.constant(value)}")

    def compiled(self, results: Sequence[str]) -> Guard:
        lines = [*self._lines, f"return ({''.join(f'{result}, ' for result in results)})"]
        body = "".join(f"  {line}\n" for line in lines)
        # A path that no longer leads anywhere is one more kind of change.
        source = f"def guard(self, args, kwargs):\n try:\n{body} except Exception:\n  return None"
        scope = dict(self._constants)
        exec(source, scope)
        return scope.pop("guard")
