"""Parts are recognised by what they compute, and only while they compute it."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import warpsmith as ws
from model_support import assert_same, build, tokens
from warpsmith.models import _programs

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


def halved(self, x):
    up, gate = self.a(x).chunk(2, -1)
    return F.silu(gate) * up


def aliased(self, x):
    settings = self.settings
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + settings.eps)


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
        (halved, "gated_linear"),
        (lambda self, x: F.silu(self.a(x)) * self.b(x * 2), "silu_mul"),
        (lambda self, x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), "gelu"),
        (lambda self, x: x.sigmoid() * x, "silu"),
        (lambda self, x: self.rms(x).mul_(2), "rms_norm"),
        (lambda self, x: self.rms(x + x.flip(-1)) * self.weight, "add_rms_norm"),
        (aliased, "rms_norm"),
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


def caught(self, x):
    try:
        return self.rms(x)
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.rms(x) if x.sum() > 1e9 else x,
        lambda self, x: self.rms(x) if self.a(x).shape[-1] > 30 else x,
        lambda self, x: self.rms(x) if x is self.weight else x,
        lambda self, x: x * torch.sigmoid(1.702 * x),
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1),
        lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
        lambda self, x: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.1, alpha=9)),
        logged,
        counted,
        caught,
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


@pytest.mark.parametrize(
    "is_normed",
    [
        lambda x: x.shape[0] < 3,
        lambda x: len(x) % 2 == 0,
        lambda x: x.dim() == 2,
        lambda x: x.dtype == torch.float32,
        lambda x: x.requires_grad,
        lambda _: torch.is_grad_enabled(),
    ],
)
def test_a_branch_is_a_condition(is_normed):
    plain = module_with(lambda self, x: self.rms(x) if is_normed(x) else self.rms(x) * 2)
    ours = optimised(plain)
    inputs = [torch.randn(*shape, WIDTH) for shape in ((2,), (5,), (2, 1), (4,))]
    inputs += [inputs[0].double(), inputs[0].clone().requires_grad_()]
    for x in inputs * 2:
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                assert ops_if_same(plain, ours, x) == {"rms_norm"}


class Scribbler(nn.Module):
    def forward(self, x):
        self.calls = 1
        return x.mul_(2), None


def written_between(self, x):
    x = x + 0
    update = self.square(x)
    self.scribble(x)
    return update + self.rms(x)


def checked_for_none(self, x):
    _, extra = self.scribble(x + 0)
    return self.rms(x) if extra is None else self.rms(x) * 3


def shared_before_in_place(self, x):
    product = self.square(x)
    view = product.view(-1)
    return F.relu(product, inplace=True) + view.view(product.shape) + self.rms(x)


def viewed_by_its_layout(self, x):
    tokens = x.transpose(0, 1).contiguous().transpose(0, 1)
    return (tokens + self.square(self.rms(tokens))).transpose(0, 1)


@pytest.mark.parametrize(
    "forward",
    [
        written_between,
        checked_for_none,
        shared_before_in_place,
        viewed_by_its_layout,
        lambda self, x: x[:1] + self.square(x[:, None]) + self.rms(x),
        lambda self, x: self.square(x[:1]) + x,
        lambda self, x: F.silu(x) * x.sum(0),
    ],
)
def test_a_fusion_keeps_writes_broadcasts_and_layouts(forward, any_device):
    plain = module_with(forward)
    plain.square, plain.scribble = nn.Linear(WIDTH, WIDTH), Scribbler()
    ours, x = optimised(plain.to(any_device)), torch.randn(5, WIDTH, device=any_device)
    ops_if_same(plain, ours, x)
    assert ours(x).is_contiguous() == plain(x).is_contiguous()


def turned(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], dim=-1)


@pytest.mark.parametrize(
    ("table", "is_fused"),
    [((2, 1, 5, 8), True), ((1, 1, 5, 8), True), ((2, 3, 1, 8), False), ((5, 1), False)],
)
def test_a_rotation_takes_any_tables(table, is_fused, any_device):
    def forward(self, q, k, cos, sin):
        return q * cos + turned(q) * sin, sin * turned(k) + cos * k

    plain = module_with(forward)
    given = [torch.randn(x, device=any_device) for x in ((2, 3, 5, 8),) * 2 + (table,) * 2]
    with ws.record() as calls:
        assert_same(optimised(plain)(*given), plain(*given))
    assert [call.op for call in calls] == ["rope"] * is_fused


def test_all_layers_and_sizes_share_one_recording(monkeypatch):
    model, made, record = build("qwen3", num_hidden_layers=5, head_dim=48), [], _programs.record
    monkeypatch.setattr(_programs, "record", lambda *x: made.append(type(x[1])) or record(*x))
    ws.optimize(model)
    made.clear()
    for length in (3, 7, 9):
        model(tokens(length, length + 1))
    assert made.count(type(model.model.layers[0])) == 1


def test_an_attribute_that_keeps_changing_ends_the_recording():
    plain = module_with(lambda self, x: self.rms(x))
    ours, x = optimised(plain), torch.randn(5, WIDTH)
    for step in range(60):
        plain.settings.eps = ours.settings.eps = 0.1 + step
        ops = ops_if_same(plain, ours, x)
    assert ops == set()
