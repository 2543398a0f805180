"""The losses' samples, error bounds and benchmark cases."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._checks import EPS32
from ..ops._criterion import DEFAULT_IGNORE_INDEX, Criterion
from ..ops.cross_entropy import CROSS_ENTROPY, class_dim, cross_entropy
from ..ops.linear_cross_entropy import LINEAR_CROSS_ENTROPY, Head, linear_cross_entropy
from ..ops.linear_log_probs import LINEAR_LOG_PROBS, Policy, linear_log_probs
from ._tolerances import change_in_place
from .spec import Case, Evidence, Family, Sample, Shape, SizeOption, Spec, any_shape, rows_of

_IGNORED_EVERY = 7
_TINY = torch.finfo(torch.float32).tiny


class Labelled(Sample):
    """Logits of this shape, their targets, and perhaps the classes' weights."""

    def __init__(self, shape: Shape, *, weighted: bool = False, **options: Any) -> None:
        dim = min(len(shape) - 1, 1)
        weights = [shape[dim : dim + 1]] * weighted
        super().__init__(shape, shape[:dim] + shape[dim + 1 :], *weights, **options)

    def shrunk(self, elements: int, *, is_product: bool) -> tuple[Shape, ...]:
        rows = self._rows_within(elements)
        return (*((rows, *shape[1:]) for shape in self.shapes[:2]), *self.shapes[2:])

    def _sizes(self) -> str:
        return "x".join(map(str, self.shapes[0])) + " weighted" * (len(self.shapes) > 2)


class Projected(Sample):
    """With one extra, there is a bias; with two, the classes have weights too."""

    def __init__(
        self, rows: Shape, hidden: int, classes: int, extras: int = 0, **options: Any
    ) -> None:
        super().__init__(
            (*rows, hidden), (classes, hidden), rows, *[(classes,)] * extras, **options
        )

    def _sizes(self) -> str:
        extras = ["", " with a bias", " with a bias, weighted"][len(self.shapes) - 3]
        return "x".join(map(str, self.shapes[0])) + f" to {self.shapes[1][0]}{extras}"


def _targets_like(tensor: Tensor, classes: int) -> Tensor:
    generator = torch.Generator(tensor.device).manual_seed(0)
    targets = torch.randint(classes, (tensor.numel(),), generator=generator, device=tensor.device)
    targets[1::_IGNORED_EVERY] = DEFAULT_IGNORE_INDEX
    return torch.empty_like(tensor, dtype=torch.int64).copy_(targets.view(tensor.shape))


def _make_positive(weights: Sequence[Tensor]) -> None:
    for tensor in weights:
        change_in_place(tensor, lambda x: x.abs_().add_(0.125))


class _LossSpec(Spec):
    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        logits, target, *weights = tensors
        _make_positive(weights)
        return [logits, _targets_like(target, logits.shape[class_dim(logits)]), *weights]


class _HeadSpec(Spec):
    def suited(self, tensors: list[Tensor]) -> list[Tensor]:
        """The logits come out about as large as the input."""
        input, weight, target, *extras = tensors
        change_in_place(weight, lambda x: x.div_(math.sqrt(max(weight.shape[1], 1))))
        _make_positive(extras[1:])
        return [input, weight, _targets_like(target, len(weight)), *extras]


class _PolicySpec(_HeadSpec):
    def arguments(self, *args: Any, **kwargs: Any) -> list[Any]:
        *arguments, _return_entropy, variant = super().arguments(*args, **kwargs)
        return [*arguments, variant]

    def ours(self, sample: Sample, variant: str | None = None) -> Callable[..., Any]:
        return lambda *tensors: self.function(
            **self.keywords(sample, tensors), return_entropy=True, variant=variant
        )


def _criterion(call: Evidence, target: Tensor, weights: Sequence[Tensor]) -> Criterion:
    option = call.options.get
    return Criterion(
        target,
        next(iter(weights), None),
        option("ignore_index", DEFAULT_IGNORE_INDEX),
        option("reduction", "mean"),
        option("label_smoothing", 0.0),
        None,
        option("logit_scale", 1.0),
        option("softcap"),
    )


def _mapped_error(logits: Tensor, criterion: Criterion, error: Tensor | float) -> Tensor | float:
    """Of the logits once they are scaled and capped, if they were off by `error`."""
    if (criterion.logit_scale, criterion.softcap) == (1, None):
        return error
    return abs(criterion.logit_scale) * error + 8 * EPS32 * criterion.mapped(logits).abs().max()


def _loss_atol(call: Evidence, criterion: Criterion, error: Tensor | float) -> Tensor:
    """Where each log-probability is off by `error`, as well as by its own roundings."""
    weight = 1.0 if criterion.weight is None else criterion.weight.max()
    if criterion.reduction == "mean" and criterion.weight is not None:
        weight = weight / criterion.weight.min()
    rows = criterion.target.numel() if criterion.reduction == "sum" else 1
    return 32 * EPS32 * call.output.abs() + (8 * EPS32 + error) * weight * rows


def _logits_atol(
    logits: Tensor, criterion: Criterion, grad: Tensor, error: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The error of the logits' gradient, and the size of its two terms."""
    of_softmax, rest = (term.abs_() for term in criterion.gradient_terms(logits, grad))
    exponent = criterion.mapped(logits).log_softmax(-1).clamp_(min=-200).neg_().add_(32).mul_(EPS32)
    error = _mapped_error(logits, criterion, error)
    atol = exponent.add_(error).mul_(of_softmax).add_(rest, alpha=32 * EPS32)
    sizes, scale = rest.add_(of_softmax), abs(criterion.logit_scale)
    if criterion.softcap is not None:  # the slope is 1 less a square
        atol.add_(sizes * (2 * error / criterion.softcap + 4 * EPS32))
    return atol.mul_(scale).add_(_TINY), sizes.mul_(scale)


def _atol(call: Evidence) -> Tensor:
    criterion = _criterion(call, call.inputs[1], call.inputs[2:])
    return _loss_atol(call, criterion, _mapped_error(call.inputs[0], criterion, 0))


def _grad_atols(call: Evidence) -> list[Tensor]:
    input, target, *weights = call.inputs
    logits = input.movedim(class_dim(input), -1)
    atol, _ = _logits_atol(logits, _criterion(call, target, weights), call.grad, 0.0)
    return [atol.movedim(-1, class_dim(input))]


def _head_parts(call: Evidence) -> tuple[Tensor, Tensor, Criterion, Tensor]:
    """In float32, as the logits are large: the rows, the logits, the criterion and their error."""
    input, weight, target, *extras = (
        x.float() if x.is_floating_point() else x for x in call.inputs
    )
    rows = input.reshape(target.numel(), input.shape[-1])
    logits = F.linear(rows, weight, *extras[:1])
    # Each logit is a float32 sum, and is rounded to the input's dtype.
    terms = rows.norm(dim=1) * weight.norm(dim=1).max()
    error = call.eps / 2 * logits.abs().amax(1) + 8 * EPS32 * terms
    return rows, logits, _criterion(call, target.flatten(), extras[1:]), error


def _head_atol(call: Evidence) -> Tensor:
    _, logits, criterion, error = _head_parts(call)
    error = error.view(call.output.shape) if criterion.reduction == "none" else error.mean()
    return _loss_atol(call, criterion, _mapped_error(logits, criterion, error))


def _head_grad_atols(call: Evidence) -> list[Tensor]:
    input, weight, _, *extras = call.inputs
    rows, logits, criterion, error = _head_parts(call)
    atol, sizes = _logits_atol(logits, criterion, call.grad.flatten().float(), error[:, None])
    # That gradient is rounded too, in float16 perhaps to a subnormal number.
    subnormal = 2**-25 if call.eps == torch.finfo(torch.float16).eps else 0
    atol.add_(sizes, alpha=call.eps / 2 + 8 * EPS32).add_(subnormal)
    # The input's gradient is a float32 sum over the classes, in few slices on a small GPU.
    of_input = atol.add(sizes, alpha=len(weight) ** 0.5 * EPS32) @ weight.float().abs()
    atols = [of_input.view(input.shape), atol.T @ rows.abs(), atol.sum(0)]
    return atols[: 2 + len(extras[:1])]


def _policy_parts(call: Evidence) -> tuple[Tensor, Tensor, Head, Tensor]:
    """The rows, the size of each class's log-probability, the head, and the error of those."""
    rows, logits, _, error = _head_parts(call)
    option, (input, weight, target) = call.options.get, call.inputs[:3]
    options = option("temperature", 1.0), option("logit_scale", 1.0), option("softcap")
    head = Policy(input, weight, target, None, *options, DEFAULT_IGNORE_INDEX).head()
    sizes = head.criterion().mapped(logits).log_softmax(-1).neg_()
    mapped_error = torch.as_tensor(_mapped_error(logits, head.criterion(), error))
    return rows, sizes, head, 2 * mapped_error + 16 * EPS32


def _policy_atols(call: Evidence) -> list[Tensor]:
    """The entropy moves by the logits' error times their mean deviation, at most twice itself."""
    _, sizes, _, error = _policy_parts(call)
    entropy = (sizes.neg().exp() * sizes).sum(1)
    return [(error * factor).view(call.output.shape) for factor in (1, 1 + entropy)]


def _policy_grad_atols(call: Evidence) -> list[Tensor]:
    input, weight, target, *bias = call.inputs
    rows, sizes, head, error = _policy_parts(call)
    of_log_probs, of_entropy = (x.abs().reshape(-1, 1).float() for x in call.grads)
    probabilities = sizes.neg().exp()
    entropy = (probabilities * sizes).sum(1, keepdim=True)
    terms = probabilities.mul_(sizes.add_(entropy + 2).mul_(of_entropy).add_(of_log_probs))
    terms.scatter_add_(1, target.reshape(-1, 1).clamp(min=0), of_log_probs)
    # Each term is rounded, perhaps to a subnormal number, and is then part of a float32 sum.
    share = (1 + 1 / (head.softcap or math.inf)) * error[:, None] + call.eps / 2
    subnormal = 2**-25 if call.eps == torch.finfo(torch.float16).eps else 0
    atol = terms.mul_(abs(head.logit_scale) * (share + len(weight) ** 0.5 * EPS32)).add_(subnormal)
    atols = [(atol @ weight.float().abs()).view(input.shape), atol.T @ rows.abs(), atol.sum(0)]
    return atols[: 2 + len(bias)]


def _head_as_pytorch(*arguments: Any) -> Tensor:
    head = Head(*arguments).flattened()
    return head.criterion().as_pytorch(head.logits())


_SAMPLES = [
    Labelled((7,)),
    Labelled((0, 3), reduction="sum"),
    Labelled((5, 1)),
    Labelled((700, 3), weighted=True),
    Labelled((70, 8), reduction="none"),
    Labelled((37, 197), weighted=True, label_smoothing=0.1),
    Labelled((40, 128), reduction="sum", label_smoothing=0.25, dtype=torch.float32),
    Labelled((9000, 10)),
    Labelled((5, 3001), weighted=True, reduction="none", label_smoothing=0.5),
    Labelled((4, 8192), dtype=torch.float32),
    Labelled((3, 50257), weighted=True, label_smoothing=0.1),
    Labelled((2, 21, 5, 33), weighted=True, reduction="none"),
    Labelled((2, 600, 40), label_smoothing=0.1),
    Labelled((70, 5), softcap=2.0),
    Labelled((37, 197), weighted=True, label_smoothing=0.1, logit_scale=-0.5),
    Labelled((3, 8200), reduction="none", dtype=torch.float32, logit_scale=3.0, softcap=5.0),
]
_HEAD_SAMPLES = [
    Projected((), 8, 5),
    Projected((0,), 8, 16, 1, reduction="sum"),
    Projected((5,), 0, 3, 1),
    Projected((37,), 64, 200),
    Projected((3, 50), 40, 131, 1, reduction="sum", dtype=torch.float32),
    Projected((2, 9), 33, 1000, 2, reduction="none"),
    Projected((130,), 128, 8, 2, label_smoothing=0.1),
    Projected((5,), 16, 9001, 2),
    Projected((3,), 8, 50257),
    Projected((37,), 64, 203, 1, softcap=2.0),
    Projected((9,), 16, 1000, reduction="none", logit_scale=0.25),
    Projected((3,), 8, 50257, dtype=torch.float32, logit_scale=2.0, softcap=30.0),
]
_POLICY_SAMPLES = [
    Projected((), 8, 5),
    Projected((0,), 8, 16, 1),
    Projected((5,), 0, 3, 1),
    Projected((37,), 64, 200),
    Projected((4,), 8, 1),
    Projected((3, 50), 40, 131, 1, temperature=0.7),
    Projected((2, 9), 33, 3000, 1, logit_scale=-0.5),
    Projected((3,), 8, 50257, temperature=2.0, logit_scale=3.0, softcap=5.0),
]
_VOCABULARY = Labelled((4096, 128256), dtype=torch.float32)


def _head(*sizes: Any, **options: Any) -> Case:
    return Case("linear_cross_entropy", Projected(*sizes), backward=True, backend="auto", **options)


FAMILY = Family(
    "cross_entropy",
    specs=[
        _LossSpec(
            CROSS_ENTROPY,
            cross_entropy,
            _SAMPLES,
            flops_per_element=4,
            atol=_atol,
            grad_atols=_grad_atols,
            row_dim=lambda _: None,
            constants=frozenset(["target", "weight"]),
            peer=lambda input, *criterion: Criterion(*criterion).as_pytorch(input),
        ),
        _HeadSpec(
            LINEAR_CROSS_ENTROPY,
            linear_cross_entropy,
            _HEAD_SAMPLES,
            flops_per_element=0,
            atol=_head_atol,
            grad_atols=_head_grad_atols,
            count_flops=lambda arguments, _: 2 * arguments[0].numel() * len(arguments[1]),
            input_scale=1.0,
            constants=frozenset(["target", "weight"]),
            peer=_head_as_pytorch,
        ),
        _PolicySpec(
            LINEAR_LOG_PROBS,
            linear_log_probs,
            _POLICY_SAMPLES,
            flops_per_element=0,
            atol=_policy_atols,
            grad_atols=_policy_grad_atols,
            count_flops=lambda arguments, _: 2 * arguments[0].numel() * len(arguments[1]),
            input_scale=1.0,
            constants=frozenset(["target"]),
        ),
    ],
    cases=[
        Case("cross_entropy", _VOCABULARY, bar=1.25, backward=True),
        _head((8192,), 2048, 128256, bar=0.95, memory_bar=1 / 3),
    ],
    sweep=[
        any_shape("cross_entropy", _VOCABULARY),
        *(
            any_shape("cross_entropy", Labelled(rows_of(classes, 2**26)), backward=True)
            for classes in (10, 100, 1000, 50257)
        ),
        any_shape("cross_entropy", Labelled((2048, 32000), label_smoothing=0.1), backward=True),
        any_shape("cross_entropy", Labelled((2048, 32000)), torch.float32, backward=True),
        any_shape("cross_entropy", Labelled((16, 21, 512, 512), weighted=True), backward=True),
        _head((16384,), 768, 50257),
    ],
    ladder=[Case("cross_entropy", Labelled(rows_of(8192)))],
    size_option=SizeOption(
        "--cross-entropy",
        ["ROWS", "CLASSES"],
        lambda *shape: [Case("cross_entropy", Labelled(shape), backward=True)],
    ),
)
