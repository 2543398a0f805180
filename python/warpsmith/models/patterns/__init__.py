"""What we fuse in a recorded graph. Each file finds one thing by what it computes, and has the
part that then runs.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ..recording.facts import name_of, rank_of
from . import (
    activation,
    attention,
    convolution,
    experts,
    linear_attention,
    lora,
    mlp,
    norm,
    residuals,
    rope,
)
from ._nodes import Part, Rewriting

__all__ = ["BEFORE_RESIDUALS", "EVERYTHING", "Part", "Passes", "Rewriting"]

Passes = tuple[Callable[[Rewriting], None], ...]


def _read_sizes_early(rewriting: Rewriting) -> None:
    """A norm or a product can be fused away only if nothing asks its result for a size."""
    for node in rewriting.nodes():
        if name_of(node) != "size" or type(dim := node.args[1]) is not int or dim >= -1:
            continue
        tensor: Any = node.args[0]
        while isinstance(tensor.target, norm.Norm | mlp.Linear) and rank_of(tensor.args[0]):
            if not isinstance(tensor.args[0], Node) or tensor.meta["epoch"] != node.meta["epoch"]:
                break
            tensor = tensor.args[0]
        node.update_arg(0, tensor)


BEFORE_RESIDUALS: Passes = (
    Rewriting.prune,
    mlp.find_products,
    activation.fuse_formulas,
    norm.fuse_norms,
    linear_attention.fuse_gated_norms,
    linear_attention.spare_copies,
    rope.fuse_rotations,
    attention.fuse_formulas,
    experts.fuse_routers,
    _read_sizes_early,
    norm.normalise_before_transposing,
    attention.use_kernels,
    convolution.use_kernels,
    mlp.fuse_gates,
    mlp.fuse_activations,
    activation.use_kernels,
    experts.fuse_residuals,
)
EVERYTHING: Passes = (
    *BEFORE_RESIDUALS,
    residuals.fuse_residuals,
    residuals.fuse_gated_mlps,
    mlp.share_fp8_inputs,
    lora.join_layers,
    mlp.share_input_gradients,
    lora.recompute_inputs,
    norm.fuse_sums,
    lora.fuse_residuals,
    lora.fuse_gated_mlps,
)
