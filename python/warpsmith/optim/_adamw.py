import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.adamw import ADAMW, GRADIENT_NORM
from ._state import MOMENTS, State, exported, imported, initial, local

Group = dict[str, Any]


def _check(group: Mapping[str, Any]) -> None:
    def require(name: str, holds: Callable[[Any], bool], wanted: str) -> None:
        try:
            is_valid = holds(group.get(name))
        except (TypeError, RuntimeError):
            is_valid = False
        if not is_valid:
            came = f"`{name}` is {group.get(name)!r}"
            raise ValueError(f"warpsmith.optim.AdamW: {came}; wanted {wanted}")

    for name in ("lr", "eps", "weight_decay"):
        require(name, lambda x: bool(0 <= x < math.inf), "a finite number, 0 or more")
    require("betas", lambda x: len(x) == 2 and all(0 <= b < 1 for b in x), "two, from 0 to below 1")
    require("max_grad_norm", lambda x: x is None or x > 0, "None or a positive number")
    require("state_bits", lambda x: x in (None, 8, 32), "None, 8 or 32")
    # These come with PyTorch's state dicts.
    for name in ("amsgrad", "maximize"):
        require(name, lambda x: not x, "False")
    if group["weight_decay"]:
        require("decoupled_weight_decay", lambda x: x is not False, "True, as in AdamW")


@dataclass
class _Batch:
    """Parameters of one group that are alike in device, dtypes and sharding: one call of the op."""

    group: Group
    is_sharded: bool
    parameters: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    places: list[int] = field(default_factory=list)

    def norm(self) -> Tensor:
        if not self.is_sharded:
            return GRADIENT_NORM.call(self.gradients, None)
        return GRADIENT_NORM.reference(self.gradients).full_tensor()  # type: ignore[no-any-return]


def _total_norm(norms: Sequence[Tensor]) -> Tensor | None:
    if len(norms) < 2:
        return next(iter(norms), None)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm()  # type: ignore[no-any-return]


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with gradient clipping in its step. Each loads the other's state dict.

    With `max_grad_norm`, the step is that which would follow `clip_grad_norm_`, but the gradients
    are not changed. `grad_norm` then holds their norm before clipping, on their device.

    `state_bits` is None to keep the moments in the weight's dtype, 32 for float32, or 8 for a
    quarter of float32's memory. With `stochastic_rounding`, bfloat16 weights and moments keep, on
    average, changes that are smaller than their last place. Each option may differ between groups.
    """

    grad_norm: Tensor | None = None
    # GradScaler then leaves the unscaling and the skipping to the step, and does not wait for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        state_bits: int | None = None,
        stochastic_rounding: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "state_bits": state_bits,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        _check(self.defaults | param_group)
        super().add_param_group(param_group)

    def _parameters(self) -> list[tuple[Group, Tensor]]:
        return [(group, x) for group in self.param_groups for x in group["params"]]

    def _gradient_factor(self, group: Group, unscaling: Tensor | None) -> Tensor | None:
        if group["max_grad_norm"] is None or self.grad_norm is None:
            return unscaling
        clipping = (group["max_grad_norm"] / (self.grad_norm + 1e-6)).clamp(max=1)
        return clipping if unscaling is None else clipping * unscaling.to(clipping.device)

    def _update(self, batch: _Batch, factor: Tensor | None) -> None:
        group, states = batch.group, batch.states
        steps, lr = [state["step"] for state in states], group["lr"]
        is_on_gpu = isinstance(lr, Tensor) and lr.is_cuda
        given = lr if is_on_gpu else None, factor, getattr(self, "found_inf", None)
        numbers = tuple(x if x is None else x.to(steps[0]).reshape(()) for x in given)
        if numbers[2] is None:
            torch._foreach_add_(steps, 1)
        else:
            torch._foreach_add_(steps, (numbers[2] == 0).float(), alpha=1)
        arrays = [batch.parameters, batch.gradients, *([x[n] for x in states] for n in MOMENTS)]
        ADAMW.call(
            *([list(map(local, x)) for x in arrays] if batch.is_sharded else arrays),
            [state["scales"] for state in states if "scales" in state],
            steps,
            batch.places,
            *numbers,
            *map(
                float,
                (1 if is_on_gpu else lr, *group["betas"], group["eps"], group["weight_decay"]),
            ),
            bool(group["stochastic_rounding"]),
            None,
        )
        if batch.is_sharded:
            torch.autograd.graph.increment_version(batch.parameters)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def _batches(self) -> list[_Batch]:
        """This loop is most of a step's time on the host."""
        batches: dict[Any, _Batch] = {}
        x: Any
        for place, (group, x) in enumerate(self._parameters()):
            if (gradient := x.grad) is None:
                continue
            dtype, sharding = x.dtype, None
            if gradient.layout is not torch.strided or dtype.is_complex:
                raise RuntimeError("warpsmith.optim.AdamW: it takes no sparse or complex gradients")
            if type(x) is not nn.Parameter and local(x) is not x:
                sharding = x.device_mesh, x.placements
                if gradient.placements != x.placements:
                    gradient = gradient.redistribute(placements=x.placements)
            if not (state := self.state[x]):
                state.update(initial(x, group["state_bits"]))
            key = id(group), x.device, dtype, gradient.dtype, state["exp_avg"].dtype, sharding
            if (batch := batches.get(key)) is None:
                batch = batches[key] = _Batch(group, sharding is not None)
            batch.parameters.append(x)
            batch.gradients.append(gradient)
            batch.states.append(state)
            batch.places.append(place)
        return list(batches.values())

    def _step(self) -> None:
        batches, scale = self._batches(), getattr(self, "grad_scale", None)
        unscaling = None if scale is None else scale.reciprocal()
        clipped = (x for x in batches if x.group["max_grad_norm"] is not None)
        self.grad_norm = _total_norm([batch.norm() for batch in clipped])
        if self.grad_norm is not None and unscaling is not None:
            self.grad_norm = self.grad_norm * unscaling.to(self.grad_norm).reshape(())
        for batch in batches:
            self._update(batch, self._gradient_factor(batch.group, unscaling))

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's. Moments in 8 bits come as float32, from which they load back exactly."""
        own = self.state
        self.state = defaultdict(dict, {x: exported(x, state) for x, state in own.items()})
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Options that the saved groups lack, as PyTorch's lack ours, stay as they are."""
        saved_groups = state_dict["param_groups"]
        if [len(x["params"]) for x in saved_groups] != [
            len(x["params"]) for x in self.param_groups
        ]:
            raise ValueError("warpsmith.optim.AdamW: the saved groups have other sizes than these")
        groups = [own | saved for own, saved in zip(self.param_groups, saved_groups, strict=True)]
        for group in groups:
            _check(group)
        keys = [(key, group["state_bits"]) for group in groups for key in group["params"]]
        # PyTorch would cast the moments to the weights' dtype.
        states = {
            x: imported(x, state_dict["state"][key], bits)
            for (key, bits), (_, x) in zip(keys, self._parameters(), strict=True)
            if state_dict["state"].get(key)
        }
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(states)
