"""The ops, a module for each family. Listing a family here brings it to every tool and test."""

from collections.abc import Callable
from typing import Any

from . import (
    attention_specs,
    convolution_specs,
    cross_entropy_specs,
    decoding,  # noqa: F401 (its ops have no specs, but the binding needs their schemas)
    elementwise,
    matmul_specs,
    norm_specs,
    quantized_specs,
    reduction,
    rope,
    softmax,
    transpose,
)
from .image import specs as image
from .spec import Family, Spec

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (
        elementwise,
        reduction,
        softmax,
        transpose,
        matmul_specs,
        quantized_specs,
        norm_specs,
        rope,
        cross_entropy_specs,
        attention_specs,
        convolution_specs,
        image,
    )
}
SPECS: dict[str, Spec] = {spec.name: spec for family in FAMILIES.values() for spec in family.specs}


def find_spec(op: str | Callable[..., Any]) -> Spec:
    """From an op's name, its function, or its entry in `torch.ops.warpsmith`."""
    for spec in SPECS.values():
        if op in (spec.name, spec.function, spec.op.torch_op, spec.op.torch_op.overloadpacket):
            return spec
    raise ValueError(f"{op!r} is not a warpsmith op; wanted one of {', '.join(SPECS)}")
