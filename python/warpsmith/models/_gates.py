"""The gate of a module of experts, from what its `_apply_gate` computes."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._op import constant_when_compiled
from ..ops.moe import Gate
from .patterns import Rewriting, activation
from .patterns.experts import gate_in
from .recording import Guard, Recorder, Unrecognized, record

_MOST_GATES = 64  # for a function
_gates: defaultdict[Any, list[tuple[Guard, Gate | None]]] = defaultdict(list)


class _Attributes:
    """A module's, without its class: PEFT gives a module a new one for every call."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _recorded_gate(function: Any, attributes: Any, sums: Tensor) -> tuple[Guard, Gate | None]:
    recorder, gate = Recorder(is_lenient=False), None
    tape = recorder.tape
    try:
        record(recorder, attributes, function, (sums,), {})
        activation.fuse_formulas(Rewriting(tape, may_relayout=True))
        inputs = tape.graph.find_nodes(op="placeholder")
        if len(inputs) == 1 and tape.graph.output_node().meta["epoch"] == 0:
            gate = gate_in(tape.graph.output_node().args[0], inputs[0])
    except Unrecognized:
        pass
    finally:
        recorder.release()
    return tape.guards.compiled([]), gate


_SUMS = torch.empty(2, 2, dtype=torch.float32, device="meta")


def gate_of(module: Any) -> Gate | None:
    if "_apply_gate" in vars(module):
        return None
    function, attributes = type(module)._apply_gate, _Attributes(module)
    known = _gates[function]
    for guard, gate in known:  # noqa: B007
        if guard(attributes, (_SUMS,), {}) is not None:
            break
    else:
        guard, gate = _recorded_gate(function, attributes, _SUMS)
        known[:] = [(guard, gate), *known[: _MOST_GATES - 1]]
    return gate


@constant_when_compiled
def _place_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return repr(function) if code is None else f"{code.co_filename}:{code.co_firstlineno}"


def _facts_of(module: Any, numbers: tuple[str, ...]) -> list[Any]:
    facts = [_place_of(type(module)._apply_gate), "_apply_gate" in module.__dict__]
    if isinstance(act_fn := getattr(module, "act_fn", None), torch.nn.Module):
        facts += [
            _place_of(type(act_fn).forward),
            len(act_fn._forward_hooks),
            len(act_fn._forward_pre_hooks),
        ]
    return facts + [getattr(module, name) for name in numbers]


class NotedGate(NamedTuple):
    """`torch.compile` cannot follow a recording. It takes this while the module's facts hold."""

    gate: Gate | None
    numbers: tuple[str, ...]
    facts: list[Any]

    @staticmethod
    def of(module: Any) -> "NotedGate":
        numbers = tuple(name for name, value in vars(module).items() if type(value) is float)
        return NotedGate(gate_of(module), numbers, _facts_of(module, numbers))

    def for_compiler(self, module: Any) -> Gate | None:
        if _facts_of(module, self.numbers) == self.facts:
            return self.gate
        found: Gate | None = torch.compiler.disable(gate_of)(module)
        return found
