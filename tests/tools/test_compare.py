"""The comparison and the harness must be able to fail."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from support import each_float, each_op, typical_sample
from warpsmith.specs import SPECS
from warpsmith.specs.spec import Sample
from warpsmith.testing import assert_right, check_sample
from warpsmith.testing.compare import ulp
from warpsmith.testing.harness import poisoned_allocations


@pytest.fixture(scope="module")
def oracle():
    return torch.linspace(-8, 8, 10**6, dtype=torch.float64).view(1000, 1000).softmax(1)


@each_float
def test_accepts_the_rounded_oracle(oracle, dtype):
    assert 0 < assert_right(oracle.to(dtype), oracle) <= 0.26


@each_float
@pytest.mark.parametrize("wrong", [math.nan, math.inf, 0.0, "4 ulps"])
def test_rejects_one_wrong_element_in_a_million(oracle, dtype, wrong):
    found = oracle.to(dtype)
    found[7, 9] = oracle[7, 9] + 4 * ulp(oracle[7, 9], dtype) if wrong == "4 ulps" else wrong
    with pytest.raises(AssertionError, match=r"wrong in 1 of 1000000 elements; at \(7, 9\)"):
        assert_right(found, oracle, peer=oracle.to(dtype))


def test_rejects_all_zeros_and_another_shape(oracle):
    with pytest.raises(AssertionError, match="wrong in 1000000 of"):
        assert_right(torch.zeros(oracle.shape), oracle)
    with pytest.raises(AssertionError, match="has shape"):
        assert_right(oracle[0].float(), oracle)


@pytest.mark.parametrize(
    ("found", "expected"),
    [(1, math.nan), (65504, 1e6), (-math.inf, math.inf), (math.nan, math.inf)],
)
def test_nan_and_infinity_stand_where_the_oracle_has_them(found, expected):
    oracle = torch.tensor([expected], dtype=torch.float64)
    assert assert_right(oracle.half(), oracle) == 0
    with pytest.raises(AssertionError):
        assert_right(torch.tensor([found]).half(), oracle)


def test_a_peers_error_counts_in_its_own_row_only():
    oracle = torch.ones(2, 2, dtype=torch.float64)
    peer = torch.tensor([[1.1, 1], [1, math.nan]])
    assert_right(torch.tensor([[1, 1.15], [1, 1]]), oracle, peer=peer)
    with pytest.raises(AssertionError):
        assert_right(torch.tensor([[1, 1], [1.15, 1]]), oracle, peer=peer)


def test_new_tensors_are_poisoned(any_device):
    with poisoned_allocations():
        assert torch.empty(9, device=any_device).isnan().all()


@each_op
def test_no_atol_lets_a_small_error_through(spec):
    def off_a_little(*args, **kwargs):
        result = spec.function(*args, **kwargs)
        if result is None:  # it works in place
            return kwargs["k_cache"].mul_(1.0002)
        if isinstance(result, tuple):
            return tuple(x * 1.0002 if x.is_floating_point() else x for x in result)
        return result * 1.0002 if result.is_floating_point() else result + 1

    with pytest.raises(AssertionError, match=r"(the output|output 0) is wrong"):
        check_sample(
            dataclasses.replace(spec, function=wraps(spec, off_a_little)),
            typical_sample(spec),
            torch.float32,
            "cpu",
        )


def wraps(spec, function):
    function.__wrapped__ = spec.function
    return function


def overwrites(input, variant):
    result = F.silu(input.clone())
    input.data[0, 0] = 1
    return result


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (overwrites, "an input was overwritten"),
        (
            lambda input, variant: F.silu(input) + 1e-7 * torch.rand_like(input),
            "a second run differs",
        ),
        (lambda input, variant: F.silu(input).T.contiguous().T, "not the fake kernel's"),
        (lambda input, variant: F.silu(input).double(), "has dtype torch.float64"),
        (
            lambda input, variant: F.silu(input) + 1e-3 * (input - input.detach()),
            "the gradient of input 0 is wrong",
        ),
    ],
)
def test_the_harness_finds_planted_faults(faulty, complaint):
    spec = dataclasses.replace(SPECS["silu"], function=wraps(SPECS["silu"], faulty))
    with pytest.raises(AssertionError, match=complaint):
        check_sample(spec, Sample((9, 33)), torch.float32, "cpu")
