"""What tests, `verify`, `bench` and the docs know about each op. `import warpsmith` does not load
this package. Listing a family here brings it to every tool and test.
"""

from collections.abc import Callable
from typing import Any

from . import (
    attention,
    convolution,
    cross_entropy,
    elementwise,
    experts,
    image,
    linear_attention,
    matmul,
    norm,
    quantized,
    reduction,
    rope,
    softmax,
    transpose,
)
from .spec import Family, Spec

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (
        elementwise,
        reduction,
        softmax,
        transpose,
        matmul,
        quantized,
        experts,
        norm,
        rope,
        cross_entropy,
        attention,
        linear_attention,
        convolution,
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
