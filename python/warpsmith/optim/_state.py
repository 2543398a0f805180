"""A parameter's state: as the optimizer keeps it, and as PyTorch's state dicts have it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ops._moment_codes import BLOCK_LENGTH, DTYPES, decoded, encoded
from ..ops.adamw import in_memory_order

MOMENTS = "exp_avg", "exp_avg_sq"
State = dict[str, Tensor]


def local(tensor: Any) -> Tensor:
    """This process's shard, if it is a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)  # type: ignore[no-any-return]


def initial(parameter: Tensor, bits: int | None) -> State:
    shard = local(parameter)
    step = torch.zeros((), dtype=torch.float32, device=shard.device)
    if bits != 8:
        dtype = parameter.dtype
        dtype = dtype if bits is None else torch.promote_types(dtype, torch.float32)
        return {"step": step} | {x: torch.zeros_like(parameter, dtype=dtype) for x in MOMENTS}
    blocks = -(-shard.numel() // BLOCK_LENGTH)
    codes = (step.new_zeros(blocks * BLOCK_LENGTH, dtype=dtype) for dtype in DTYPES)
    return {
        "step": step,
        **dict(zip(MOMENTS, codes, strict=True)),
        "scales": step.new_zeros(blocks, 2),
    }


def exported(parameter: Tensor, state: State) -> State:
    """Codes become float32 on the CPU, since all of those might not fit on the GPU. A DTensor's
    stay on its own device.
    """
    if not state:
        return state
    shard, result = local(parameter), {"step": state["step"].cpu()}
    if "scales" not in state:
        return state | result
    for i, name in enumerate(MOMENTS):
        moment = torch.empty_like(parameter, dtype=torch.float32)
        with in_memory_order(local(moment), shard) as flat:
            flat.copy_(decoded(i, state[name], state["scales"][:, i])[: len(flat)])
        result[name] = moment.cpu() if shard is parameter else moment
    return result


def imported(parameter: Tensor, saved: Mapping[str, Any], bits: int | None) -> State:
    shard, state = local(parameter), initial(parameter, bits)
    state["step"].fill_(float(saved["step"]))
    for i, name in enumerate(MOMENTS):
        moment = local(saved[name])
        if moment.shape != shard.shape:
            raise ValueError(
                f"warpsmith.optim.AdamW: a saved `{name}` has shape {tuple(moment.shape)};"
                f" wanted its parameter's, {tuple(shard.shape)}"
            )
        if bits == 8:
            with in_memory_order(moment.to(shard.device), shard, writes=False) as flat:
                state[name], state["scales"][:, i] = encoded(i, flat)
        else:
            local(state[name]).copy_(moment)
    return state
