"""What a function does that no stand-in can see, read from its bytecode before it runs."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

_REFUSED = {
    "keeps or reaches state outside the module's attributes": (
        *("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_"),
    ),
    "has a `try`, `with` or `match` statement": ("PUSH_EXC_INFO", "SETUP_", "MATCH_"),
}


class Scan(NamedTuple):
    refusal: str | None
    # `is` cannot be overridden, so a value that may turn out to be None must stay away from it.
    tests_arguments: bool
    tests_results: bool
    unpacks: dict[int, int]  # by an instruction's offset, the length that it wants


def _last_name(instruction: dis.Instruction) -> str:
    """From Python 3.13 on, one instruction may name two variables."""
    names = instruction.argval
    return names[-1] if isinstance(names, tuple) else names


def _is_fixed(code: CodeType, stored: set[str], before: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions end in reading an argument, or an attribute of `self`."""
    reading = list(before)
    while reading[-1].opname == "LOAD_ATTR" and not reading[-1].is_jump_target:
        reading.pop()
    if "LOAD_FAST" not in reading[-1].opname or (name := _last_name(reading[-1])) in stored:
        return False
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return name == "self" or (name in arguments and len(reading) == len(before))


@functools.lru_cache(1024)
def scan(code: CodeType) -> Scan:
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    inner = [scan(x) for x in code.co_consts if isinstance(x, CodeType)]
    refusals = [x.refusal for x in inner]
    stored = {
        name
        for x in steps
        if "STORE_FAST" in x.opname
        for name in (x.argval if isinstance(x.argval, tuple) else [x.argval])
    }
    fixed = [False for x in inner if x.tests_arguments]
    for i, step in enumerate(steps):
        refusals += [why for why, names in _REFUSED.items() if step.opname.startswith(names)]
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            refusals.append(next(iter(_REFUSED)))
        if step.opname == "IS_OP" and steps[i - 1].opname != "LOAD_CONST":
            refusals.append("compares two objects with `is`")
        if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            operand = steps[: i - (step.opname == "IS_OP")]
            fixed.append(not step.is_jump_target and _is_fixed(code, stored, operand))
    unpacks = {x.offset: x.argval for x in steps if x.opname == "UNPACK_SEQUENCE"}
    return Scan(next(filter(None, refusals), None), bool(fixed), not all(fixed), unpacks)


def unpacked_length(frame: FrameType) -> int | None:
    """If the frame is in the middle of a statement such as `a, b = …`."""
    return scan(frame.f_code).unpacks.get(frame.f_lasti)
