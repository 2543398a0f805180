"""`tune`: which launch configuration of a kernel is fastest, of those that give the same result."""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..bench.timer import measure
from ._gpu import Resources
from ._signature import tensor_in
from ._source import CompileError
from .kernels import Constants, Dims, Kernel

# A value, or a function of `block` and of any constants by their names.
PerTrial = Any

_BLOCKS = (64, 128, 256, 512, 1024)


@dataclass(repr=False)
class Trial:
    """One configuration. Calling it with the kernel's arguments launches it so."""

    block: Dims
    constants: Constants
    max_registers: int | None
    grid: Dims = 0
    shared_memory: int = 0
    kernel: Kernel | None = None
    resources: Resources | None = None
    microseconds: float | None = None
    dropped: str | None = None  # why

    def __call__(self, *arguments: Any, grid: Dims | None = None) -> None:
        """`grid` is needed for other sizes than those tuned on."""
        if self.kernel is None or self.dropped:
            raise RuntimeError(f"{self!r} was dropped: {self.dropped}")
        grid = self.grid if grid is None else grid
        self.kernel(*arguments, grid=grid, block=self.block, shared_memory=self.shared_memory)

    def __repr__(self) -> str:
        cap = {"max_registers": self.max_registers} if self.max_registers else {}
        settings = {"block": self.block, **self.constants, **cap}
        return ", ".join(f"{name}={value}" for name, value in settings.items())


@dataclass(repr=False)
class Tuning:
    """The trials, fastest first and then those that were dropped. It prints as a table."""

    trials: list[Trial] = field(default_factory=list)

    @property
    def best(self) -> Trial:
        return self.trials[0]

    def __repr__(self) -> str:
        width = max(len(repr(trial)) for trial in self.trials)
        lines = [f"{'':{width}}  {'µs':>9}  registers  spilled B  occupancy  limited by"]
        for trial in self.trials:
            outcome = f"dropped: {trial.dropped}"
            if trial.dropped is None and (used := trial.resources):
                outcome = (
                    f"{trial.microseconds:9.2f}  {used.registers:9}  {used.local_memory:9}"
                    f"  {used.occupancy:9.0%}  {used.limited_by}"
                )
            lines.append(f"{trial!r:{width}}  {outcome}")
        return "\n".join(lines)


def _resolved(setting: PerTrial, values: Mapping[str, Any]) -> Any:
    if not callable(setting):
        return setting
    parameters = list(inspect.signature(setting).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return setting(**values)
    named = {p.name: values[p.name] for p in parameters if p.name in values}
    # The block may go by any name if it comes first.
    is_block_first = parameters and parameters[0].name not in values and "block" in values
    return setting(values["block"], **named) if is_block_first else setting(**named)


class _Arguments:
    """The caller's arguments, and the first values of those that the kernel can write to."""

    def __init__(self, kernel: Kernel, values: Sequence[Any]) -> None:
        self.values = values
        pairs = zip(kernel.parameters, map(tensor_in, values), strict=False)
        self.writable = [t.detach() for p, t in pairs if t is not None and not p.is_const]
        self._first = [tensor.clone() for tensor in self.writable]

    def restore(self) -> None:
        for tensor, first in zip(self.writable, self._first, strict=True):
            tensor.copy_(first)

    def after(self, trial: Trial, runs: int = 1, poisoned: Tensor | None = None) -> list[Tensor]:
        self.restore()
        if poisoned is not None:
            poisoned.fill_(torch.nan)
        for _ in range(runs):
            trial(*self.values)
        return [tensor.clone() for tensor in self.writable]

    def outcome(self, trial: Trial) -> list[Tensor]:
        """The results, and which elements get written: they may have been right already."""
        floats = [(i, t) for i, t in enumerate(self.writable) if t.is_floating_point()]
        return [*self.after(trial), *(self.after(trial, poisoned=t)[i].isnan() for i, t in floats)]


def _agree(firsts: Sequence[Tensor], seconds: Sequence[Tensor], rtol: float | None) -> bool:
    for first, second in zip(firsts, seconds, strict=True):
        if not first.is_floating_point():
            if not torch.equal(first, second):
                return False
            continue
        # Another block size adds in another order, which shows most where a sum cancels.
        share = max(2 * torch.finfo(first.dtype).eps, 1e-4) if rtol is None else rtol
        first, second = first.double(), second.double()
        typical = float(first.nan_to_num(0.0, 0.0, 0.0).abs().mean().nan_to_num())
        if not torch.allclose(first, second, share, share * typical, equal_nan=True):
            return False
    return True


def _time(trial: Trial, arguments: _Arguments, rtol: float | None) -> float:
    def launch() -> None:
        trial(*arguments.values)

    if _agree(arguments.after(trial), arguments.after(trial, runs=2), rtol):
        return measure({"launch": launch})["launch"].microseconds

    # It works in place, and a counter that was never reset might run off the end of its tensor.
    def restore_and_launch() -> None:
        arguments.restore()
        launch()

    timings = measure({"both": restore_and_launch, "restore": arguments.restore})
    return max(timings["both"].microseconds - timings["restore"].microseconds, 0.0)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | range) else [values]


def tune(
    kernel: Kernel,
    args: Sequence[Any],
    *,
    grid: PerTrial,
    block: Sequence[Dims] | PerTrial = _BLOCKS,
    constants: Mapping[str, Any] | None = None,
    max_registers: Sequence[int | None] | int | None = None,
    shared_memory: PerTrial = 0,
    rtol: float | None = None,
) -> Tuning:
    """Times `kernel(*args)` for each combination of `block`, `constants` and `max_registers`.

    A block of several dimensions is a tuple within the list. `grid` and `shared_memory` may be
    functions of `block` and of constants, by name; a constant may be a function of `block`.

    A configuration is dropped if it does not compile or launch, or if its output is not the one
    that most give, within `rtol`. The arguments end as they began.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"warpsmith.jit.tune: `kernel` is {kernel!r}; wanted one from jit.kernel")
    swept = {name: _listed(values) for name, values in (constants or {}).items()}
    combinations = itertools.product(_listed(block), _listed(max_registers), *swept.values())
    trials = [
        Trial(
            size,
            {name: _resolved(v, {"block": size}) for name, v in zip(swept, values, strict=True)},
            cap,
        )
        for size, cap, *values in combinations
    ]
    if not trials:
        raise ValueError("warpsmith.jit.tune: a list of values to try is empty")

    arguments = _Arguments(kernel, args)
    gpu = max((t.get_device() for t in map(tensor_in, args) if t is not None), default=-1)
    groups: list[tuple[list[Tensor], list[Trial]]] = []
    with torch.cuda.device(gpu), contextlib.ExitStack() as cleanup:
        cleanup.callback(arguments.restore)
        for trial in trials:
            values = {**kernel.constants, **trial.constants, "block": trial.block}
            trial.grid, trial.shared_memory = (
                _resolved(grid, values),
                _resolved(shared_memory, values),
            )
            try:
                trial.kernel = kernel.with_options(trial.constants, trial.max_registers)
                outcome = arguments.outcome(trial)
            except (CompileError, ValueError) as error:
                trial.dropped = " ".join(str(error).split("\n")[:2])
                continue
            group = next(
                (members for known, members in groups if _agree(known, outcome, rtol)), None
            )
            if group is None:
                groups.append((outcome, [trial]))
            else:
                group.append(trial)
        if not groups:
            raise ValueError(f"warpsmith.jit.tune: no configuration runs.\n{Tuning(trials)!r}")

        kept = max((members for _, members in groups), key=len)
        if len(groups) > 1:
            warnings.warn(
                f"warpsmith.jit.tune: {kernel.name} gives {len(groups)} different outputs, and the "
                "commonest was taken to be right. Make sure with testing.check.",
                RuntimeWarning,
                stacklevel=2,
            )
        for trial in trials:
            if any(trial is member for member in kept):
                assert trial.kernel is not None
                trial.microseconds = _time(trial, arguments, rtol)
                trial.resources = trial.kernel.resources(trial.block, trial.shared_memory)
            elif trial.dropped is None:
                trial.dropped = f"its output differs from that of {kept[0]!r}"
    return Tuning(sorted(trials, key=lambda trial: (bool(trial.dropped), trial.microseconds or 0)))
