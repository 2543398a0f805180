"""Norms and MLPs are recognised by what they compute, and only while they compute it."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import warpsmith as ws
from model_support import assert_same

WIDTH = 16
LOG = []
SHIFT = 1.0


def inverse_root(x):
    return torch.rsqrt(x)


def rms(self, x):
    return x * inverse_root(x.pow(2).mean(-1, keepdim=True) + self.settings.eps)


def module_with(forward):
    module = type("Mine", (nn.Module,), {"forward": forward, "rms": rms})()
    module.weight, module.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
    module.a, module.b, module.act = (
        nn.Linear(WIDTH, 24, False),
        nn.Linear(WIDTH, 24, False),
        nn.SiLU(),
    )
    module.settings = types.SimpleNamespace(eps=0.1)
    return module


def ops_if_same(plain, ours, x):
    with ws.record() as calls:
        found = ours(x)
    assert_same(found, plain(x))
    return {call.op for call in calls}


def optimised(module):
    return ws.optimize(copy.deepcopy(module))


@pytest.mark.parametrize(
    ("forward", "op"),
    [
        (lambda self, x: self.rms(x), "rms_norm"),
        (
            lambda self, x: (SHIFT + self.weight.float()) * self.rms(x.float()).type_as(x),
            "rms_norm",
        ),
        (lambda self, x: x / ((x * x).mean(dim=-1, keepdim=True) + 0.1).sqrt(), "rms_norm"),
        (
            lambda self, x: self.rms(x - x.mean(-1, keepdim=True)) * self.weight + self.bias,
            "layer_norm",
        ),
        (lambda self, x: F.layer_norm(x, self.weight.shape, self.weight + 1), "layer_norm"),
        (lambda self, x: self.b(x) * self.act(self.a(x)), "gated_linear"),
        (lambda self, x: F.gelu(self.a(x), approximate="tanh") * self.b(x), "gated_linear"),
        (lambda self, x: (lambda up, gate: F.silu(gate) * up)(*self.a(x).chunk(2, -1)), "silu_mul"),
    ],
)
def test_spellings(forward, op, any_device):
    plain = module_with(forward).to(any_device)
    for shape in ((WIDTH,), (3, WIDTH), (2, 3, 4, WIDTH)):
        assert op in ops_if_same(plain, optimised(plain), torch.randn(shape, device=any_device))


def logged(self, x):
    LOG.append(x)
    return self.rms(x)


def counted(self, x):
    self.calls = 1
    return self.rms(x)


def aliased(self, x):
    settings = self.settings
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + settings.eps)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.rms(x) if x.shape[0] < 3 else x,
        lambda self, x: self.rms(x) if x.is_meta else x,
        lambda self, x: self.rms(x) if x.sum() > 1e9 else x,
        lambda self, x: self.rms(x) if torch.is_grad_enabled() else x,
        lambda self, x: self.rms(x).mul_(2),
        lambda self, x: self.rms(x) + self.bias,
        lambda self, x: self.rms(x.double()),
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1),
        lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
        lambda self, x: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=9)),
        lambda self, x: self.act(self.a(x)) * self.b(x * 2),
        lambda self, x: (self.b(x), self.act(self.a(x)))[1],
        logged,
        counted,
        aliased,
    ],
)
def test_anything_else_is_left_with_a_reason(forward):
    plain = module_with(forward)
    LOG.clear()
    ours = optimised(plain)
    assert LOG == [] and ws.explain(ours).left[""].reason.startswith("its `forward` ")
    assert ops_if_same(plain, ours, torch.randn(5, WIDTH)) <= {"linear", "silu"}


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, m: patch.setattr(m.settings, "eps", 3.0),
        lambda patch, m: patch.setattr(m, "weight", nn.Parameter(torch.full((1,), 2.0))),
        lambda patch, m: m.double(),
        lambda patch, m: patch.setattr(m, "rms", torch.tanh),
        lambda patch, m: patch.setattr(type(m), "rms", lambda self, x: x.tanh()),
        lambda patch, m: patch.setattr(type(m), "forward", lambda self, x: x.tanh()),
        lambda patch, m: patch.setattr(sys.modules[__name__], "SHIFT", 5.0),
        lambda patch, m: patch.setattr(sys.modules[__name__], "inverse_root", torch.sqrt),
        lambda patch, m: patch.setattr(torch, "rsqrt", torch.sqrt),
        lambda patch, m: m.eval(),
    ],
)
def test_a_later_change_is_noticed(change, monkeypatch):
    plain = module_with(
        lambda self, x: self.rms(x) * (self.weight + (SHIFT if self.training else 0))
    )
    ours, x = optimised(plain), torch.randn(5, WIDTH)
    assert ops_if_same(plain, ours, x) == {"rms_norm"}
    before = plain(x)
    for module in (plain, ours):
        change(monkeypatch, module)
    assert plain(x).dtype != before.dtype or not torch.allclose(plain(x), before)
    ops_if_same(plain, ours, x)


def test_a_hook_on_a_layer_of_an_mlp_runs():
    plain = module_with(lambda self, x: self.act(self.a(x)) * self.b(x))
    ours = optimised(plain)
    for module in (plain, ours):
        module.b.register_forward_hook(lambda _, __, output: output + 1)
    assert ops_if_same(plain, ours, torch.randn(5, WIDTH)) == {"linear", "silu_mul"}
