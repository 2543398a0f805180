"""The internal ops' references, which serve second derivatives and compiled fallbacks."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_close

ops = torch.ops.warpsmith
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("batch", [(), (5, 2)])
def test_norm(centred, batch):
    shape = (3, 4)
    x, residual, weight, bias = leaves((*batch, *shape), (*batch, *shape), shape, shape)
    given = (weight, bias if centred else None)
    output, total, statistics = ops._norm_keeping(x, residual, shape, *given, 0.1, centred)
    assert_close(statistics[..., 0], total.mean((-2, -1)) * centred)

    grads = torch.randn(2, *x.shape).unbind()
    dtypes = torch.float32, torch.float32 if centred else None
    found = ops._norm_backward(*grads, total, statistics, weight, 0.1, centred, *dtypes)
    expected = torch.autograd.grad((output, total), (x, *given[: 1 + centred]), grads)
    assert_close(found[: len(expected)], expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(interleaved):
    heads, tables = leaves((2, 3, 5, 8), (2, 1, 5, 8)), torch.randn(2, 5, 6)
    grads = [torch.randn_like(x) for x in heads]
    expected = torch.autograd.grad(ops.rope(*heads, *tables, interleaved=interleaved), heads, grads)
    assert_close(ops._rope_backward(*grads, *tables, interleaved=interleaved), expected)


@each_reduction
@pytest.mark.parametrize("shape", [(6,), (9, 6), (3, 6, 4)])
def test_cross_entropy(reduction, shape):
    (logits,), weight = leaves(shape), torch.rand(6)
    target = torch.randint(1 if len(shape) == 1 else 0, 6, shape[:-1][:1] + shape[2:])
    options = {"ignore_index": 0, "reduction": reduction, "label_smoothing": 0.2}
    loss, log_sums, totals = ops._cross_entropy_keeping(logits, target, weight, **options)
    terms = log_sums.unsqueeze(-1).view(torch.float32)
    assert_close(terms.sum(-1), logits.logsumexp(min(len(shape) - 1, 1)))

    grad = torch.randn_like(loss)
    found = ops._cross_entropy_backward(
        grad, logits, target, weight, log_sums, totals, *options.values()
    )
    expected = F.cross_entropy(logits, target, weight, **options)
    assert_close((loss, found), (expected, *torch.autograd.grad(expected, logits, grad)))


@each_reduction
def test_linear_cross_entropy(reduction):
    input, weight, bias = tensors = leaves((2, 5, 4), (7, 4), (7,))
    target = torch.randint(7, (2, 5))
    arguments = input, weight, target, bias, None, reduction, 3, 0.0, None, 0.5, 2.0
    loss = F.cross_entropy(
        2 * (F.linear(*tensors).mT / 4).tanh(), target, ignore_index=3, reduction=reduction
    )
    grad = torch.randn_like(loss)
    expected = torch.autograd.grad(loss, tensors, grad)
    assert_close(ops._linear_cross_entropy_backward(*arguments, grad, [True] * 3), expected)
    if reduction != "none":
        _, *formed = ops._linear_cross_entropy_keeping(*arguments, [True] * 3)
        assert_close([ops._formed_backward(x, grad, torch.float32) for x in formed], expected)


@pytest.mark.parametrize("packed", [False, True])
def test_attention(packed):
    shapes = [(9, 4, 8), (7, 2, 8), (7, 2, 5)] if packed else [(3, 4, 9, 8), *[(1, 2, 7, 8)] * 2]
    tensors = leaves(*shapes)
    starts = [torch.tensor([0, 4, 9]), torch.tensor([0, 2, 7])] if packed else [None, None]
    arguments = (
        *tensors,
        None if packed else torch.randn(9, 7),
        *starts,
        5,
        True,
        0.3,
        3,
        None,
        None,
        0.0,
        None,
    )
    output, statistics = ops._attention_keeping(*arguments)
    # The first query to see any key sees key 0 alone.
    first = (
        (tensors[0][2, 0] @ tensors[1][0, 0])
        if packed
        else (tensors[0][0, 0, 0] @ tensors[1][0, 0, 0])
    )
    kept = statistics[0, 2] if packed else statistics[0, 0, 0]
    assert_close(kept.sum(), 0.3 * first + (0 if packed else arguments[3][0, 0]))

    grad = torch.randn_like(output)
    expected = torch.autograd.grad(output, tensors, grad)
    assert_close(ops._attention_backward(grad, output, statistics, False, *arguments)[:3], expected)


@pytest.mark.parametrize("softcap", [None, 0.7])
def test_attention_with_sinks_and_a_learned_mask(softcap):
    q, k, v, mask, sinks = tensors = leaves((3, 4, 9, 8), *[(3, 2, 7, 8)] * 2, (4, 1, 7), (4,))
    arguments = (q, k, v, mask, None, None, 0, True, 0.3, None, softcap, sinks, 0.0, None)
    output, statistics = ops._attention_keeping(*arguments)
    grad = torch.randn_like(output)
    expected = torch.autograd.grad(output, tensors, grad)
    assert_close(ops._attention_backward(grad, output, statistics, True, *arguments), expected)
