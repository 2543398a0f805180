"""Users' source text on its way to a compiler, and the compiler's complaints on their way back."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._native.errors import BuildError

PathLike = str | os.PathLike[str]

# GCC and Clang write `file:7:3: error: …`; nvcc, NVRTC and MSVC write `file(7): error: …`.
_DIAGNOSTIC = re.compile(
    r"(?P<file>[^\s].*?)(?::(?P<line>\d+)(?::\d+)?|\((?P<other_line>\d+)(?:,\d+)?\)) ?: "
    r"(?:fatal |catastrophic )?error(?: [#\w-]+)?: (?P<message>.*)"
)
_TOOL_ERROR = re.compile(r"\b(error|fatal)\b|undefined reference|cannot find|multiple definition")
_MOST_ERRORS = 5


class CompileError(BuildError):
    """The source does not compile. `log` has all that the compiler printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def tidied(text: str) -> str:
    """Without what editors add and compilers trip over. Lines keep their numbers."""
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).replace("\0", " ")


def absolute_paths(given: PathLike | Sequence[PathLike] | None) -> tuple[Path, ...]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or []
    return tuple(Path(path).absolute() for path in listed)


def read_source(file: Path) -> str:
    """Bytes that are not UTF-8 survive, to reach the compiler as they were saved."""
    text = file.read_text("utf-8", errors="surrogateescape")
    if "\0" in text:
        raise CompileError(f"{file} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    return tidied(text)


def line_directive(file: Path | str) -> str:
    """What follows is line 1 of `file`, for messages, debuggers and profilers."""
    return '#line 1 "{}"'.format(str(file).replace("\\", "\\\\").replace('"', '\\"'))


def _quoted(text: str, line: int) -> str:
    lines = text.split("\n")
    if not 0 < line <= len(lines):
        return ""
    return f"\n{line:>6} | {lines[line - 1].strip().encode(errors='replace').decode()}"


def _own_line_in(context: str, own: Mapping[str, tuple[str, str]]) -> str:
    """The user's line that led into a header, as the notes around an error name it."""
    for file, (label, text) in own.items():
        name = re.escape(file)
        if found := re.findall(rf'{name}[:(](\d+)|line (\d+) of "?{name}', context):
            line = int("".join(found[-1]))
            return f"\n  reached from {label}, line {line}:{_quoted(text, line)}"
    return ""


def compile_error(what: str, log: str, own: Mapping[str, tuple[str, str]]) -> CompileError:
    """`own` has the label and text of each of the user's sources, by the name in the log."""
    lines = log.splitlines()
    located = [(i, found) for i, line in enumerate(lines) if (found := _DIAGNOSTIC.match(line))]
    edges = [-1, *(index for index, _ in located), len(lines)]
    errors = []
    for place, (index, found) in enumerate(located):
        file, line = found["file"], int(found["line"] or found["other_line"])
        label, text = own.get(file) or (
            file,
            read_source(Path(file)) if Path(file).is_file() else "",
        )
        error = f"{label}, line {line}: {found['message']}{_quoted(text, line)}"
        if file not in own:
            # GCC puts those notes before the error, and nvcc after it.
            notes = (
                lines[edges[place] + 1 : index]
                if found["line"]
                else lines[index : edges[place + 2]]
            )
            error += _own_line_in("\n".join(notes), own)
        errors.append(error)
    errors = errors or [line.strip() for line in lines if _TOOL_ERROR.search(line)] or lines[-10:]
    errors = list(dict.fromkeys(errors))
    more = [f"and {len(errors) - _MOST_ERRORS} more"] if len(errors) > _MOST_ERRORS else []
    return CompileError(
        "\n".join([f"{what} does not compile:", *errors[:_MOST_ERRORS], *more]), log
    )
