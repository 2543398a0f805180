"""`check`: the checks that warpsmith's ops pass, on any function."""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._checks import FLOAT_DTYPES
from . import ways
from .cases import Case, empty_cases, other_sizes, with_layouts
from .expected import Expected, NoGradientError, results_of
from .layouts import random_tensor, seeded

# Each check, and the usual cause when it fails.
CHECKS = {
    "sizes": "a missing bounds check or barrier, a wrong index, or a 16-bit accumulator",
    "dtypes": "a pointer of another type, or a 16-bit accumulator",
    "strides": "the kernel takes its input to be contiguous",
    "alignment": "vector loads from a tensor that is not on a 16-byte boundary",
    "empty": "a launch with no blocks, or a division by the size",
    "repeatable": "a race; skip this check if the kernel adds with atomics",
    "gradients": "a wrong formula, or an incoming gradient that is not contiguous",
    "streams": "a launch on the default stream, in place of PyTorch's current one",
    "graph": "work on the host, or on another stream, that a replay does not repeat",
    "compile": "a fake kernel whose shape or strides are not the real ones",
}
_STRIDED = ("stepped", "reversed_dims", "sliced", "broadcast")


class Finding(NamedTuple):
    """The smallest case of a check that went wrong. `case.inputs()` makes it again."""

    case: Case
    problem: str


@dataclass(repr=False)
class Report:
    """For each check, it holds how many cases passed, what failed, or why the check did not run."""

    passed: dict[str, int] = field(default_factory=dict)
    failed: dict[str, Finding] = field(default_factory=dict)
    refused: dict[str, Finding] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def _line(self, name: str) -> str:
        if name in self.failed:
            case, problem = self.failed[name]
            return f"FAILED on ({case}): {problem}\n{'':12}Usual cause: {CHECKS[name]}."
        if name in self.refused:
            case, problem = self.refused[name]
            return f"refused ({case}): {problem}"
        if name in self.skipped:
            return f"not run: {self.skipped[name]}"
        return f"passed ({self.passed[name]})"

    def __repr__(self) -> str:
        return "\n".join(f"{name:<12}{self._line(name)}" for name in CHECKS)


class CheckError(AssertionError):
    """At least one of `check`'s checks has failed."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"\n{report!r}")
        self.report = report


class RefusalWarning(UserWarning):
    """The function raised an error on a call that its reference takes."""


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


class _Checker:
    def __init__(
        self,
        function: Callable[..., Any],
        reference: Callable[..., Any],
        skip: Collection[str],
        rtol: float,
        atol: float,
    ) -> None:
        self.function, self.reference, self.tolerances = function, reference, (rtol, atol)
        self.report = Report(skipped=dict.fromkeys(skip, "skipped"))

    def leave_out(self, names: Iterable[str], why: str) -> None:
        for name in names:
            if name not in self.report.passed:
                self.report.skipped.setdefault(name, why)

    def _gradients_for(self, inputs: Sequence[Any], layout: str) -> list[Tensor]:
        outputs = [t for t in results_of(self.reference, inputs) if t.is_floating_point()]
        if not outputs:
            raise NoGradientError
        return [
            random_tensor(
                t.shape,
                t.dtype,
                t.device,
                layout,
                generator=seeded(t.device),
            )
            for t in outputs
        ]

    def _gpu_fault(self) -> str | None:
        try:
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()
        except RuntimeError as error:
            self.leave_out(CHECKS, "the CUDA context is lost; restart Python")
            return _first_line(error)
        return None

    def _passes(self, name: str, case: Case, way: ways.Way, grad_layout: str | None) -> bool:
        inputs = case.inputs()
        try:
            grads = self._gradients_for(inputs, grad_layout) if grad_layout else []
            expected = Expected(self.reference, inputs, grads, *self.tolerances)
        except Exception:
            if case.is_example and name == "sizes":
                raise
            return False  # such a call means nothing
        try:
            expected.assert_matches(way(self.function, inputs, grads))
        except AssertionError as wrong:
            self.report.failed[name] = Finding(case, str(wrong))
        except Exception as error:
            fault = self._gpu_fault()
            is_required = case.is_example and name == "sizes"
            findings = self.report.failed if fault or is_required else self.report.refused
            findings.setdefault(name, Finding(case, fault or _first_line(error)))
        else:
            self.report.passed[name] += 1
            return True
        return False

    def run(
        self,
        name: str,
        cases: Iterable[Case],
        way: ways.Way = ways.guarded,
        grad_layouts: Sequence[str | None] = (None,),
    ) -> list[Case]:
        """Up to the first failure. Returns the cases that passed."""
        if name in self.report.skipped:
            return []
        self.report.passed[name], good = 0, []
        for case in cases:
            for layout in grad_layouts:
                good += [case] * self._passes(name, case, way, layout)
                if name in self.report.failed:
                    return good
        if not good and name not in self.report.refused:
            self.report.skipped[name] = "the reference takes no such call"
        return good


def _run_checks(
    checker: _Checker, example: Case, dtypes: Sequence[torch.dtype], on_gpu: bool
) -> None:
    report = checker.report
    resized = [] if report.skipped.pop("sizes", None) else other_sizes(example)
    good = checker.run("sizes", sorted([*resized, example], key=lambda case: case.elements))
    if "sizes" in report.failed:
        checker.leave_out(CHECKS, "they would fail for the same cause")
        return
    # The smallest in which every dimension counts, and then the user's own.
    whole = (c for c in good if all(math.prod(s) > 1 and 1 not in s for s in c.shapes.values()))
    typical = [next(whole, example), example]

    others = [dtype for dtype in dtypes if example.main_dtype not in (None, dtype)]
    checker.run("dtypes", (case.but(dtype=dtype) for case in good for dtype in others))
    checker.run("strides", with_layouts(typical, _STRIDED))
    checker.run("empty", empty_cases(example))
    checker.run("repeatable", [*typical, good[-1]], ways.repeatedly)
    checker.run(
        "gradients", [*good[:4], *typical, good[-1]], grad_layouts=("contiguous", "constant_rows")
    )
    if not on_gpu:
        checker.leave_out(["streams", "graph"], "the inputs are not on a GPU")
    checker.run("streams", [example], ways.on_a_busy_stream)
    if "streams" in report.failed:
        checker.leave_out(["graph"], "a capture needs the current stream")
    checker.run("graph", [example], ways.in_a_graph)
    has_gradients = report.passed.get("gradients") and "gradients" not in report.failed
    checker.run("compile", [example], ways.compiled, ["contiguous" if has_gradients else None])
    # Last, since a misaligned load ends the CUDA context.
    checker.run("alignment", with_layouts(typical, ["offset"]))


def check(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *example_inputs: Any,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
    skip: Collection[str] = (),
    strict: bool = False,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Report:
    """Raises CheckError, with the smallest case of each failing check, unless `fn` is right.

    Both functions take the inputs and return tensors; `reference` must work in float64. Where `fn`
    raises an error on something other than the example, that is a RefusalWarning, or with `strict`
    a failure. `skip` names CHECKS to leave out, and `rtol` and `atol` add to the tolerance.
    """
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - set(CHECKS):
        raise ValueError(
            f"warpsmith.testing.check: `skip` has {unknown}; wanted some of {', '.join(CHECKS)}"
        )
    example = Case.of(example_inputs)
    if not example.shapes:
        raise TypeError(
            "warpsmith.testing.check: no example input is a tensor; wanted at least one"
        )
    gpu = max(example_inputs[place].get_device() for place in example.shapes)
    checker = _Checker(fn, reference, skip, rtol, atol)
    with torch.cuda.device(gpu) if gpu >= 0 else contextlib.nullcontext():
        _run_checks(checker, example, dtypes, gpu >= 0)

    report = checker.report
    if report.failed or (strict and report.refused):
        raise CheckError(report)
    if report.refused:
        message = f"The function is right, but does not take every call:\n{report!r}"
        warnings.warn(message, RefusalWarning, stacklevel=2)
    return report
