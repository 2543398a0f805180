import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

import warpsmith as ws
from support import assert_close, each_float
from warpsmith.ops import _moment_codes, adamw

each_state = pytest.mark.parametrize("bits", [None, 32, 8])
OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def parameters(device, dtype=torch.float32, more=0):
    """Of odd sizes, layouts and alignments."""
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    found = [random(), random(0, 3), random(7), random(131), random(300, 67), random(9001)[1:]]
    found += [random(4, 3, 5, 6).contiguous(memory_format=torch.channels_last), random(20, 13).T]
    return [nn.Parameter(x) for x in (*found, *(random(5 + 300 * i) for i in range(more)))]


def give_gradients(tensors, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for x in tensors:
        x.grad = (scale * torch.randn(x.shape, generator=generator)).to(x)


def train(optimizer, seeds):
    tensors = [x for group in optimizer.param_groups for x in group["params"]]
    for seed in seeds:
        give_gradients(tensors, seed)
        optimizer.step()
    return tensors


def stored(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0)])
def test_it_is_pytorchs_adamw(betas, device):
    found = []
    for kind in (ws.optim.AdamW, torch.optim.AdamW):
        tensors = parameters(device, more=120)
        groups = [{"params": tensors[:3], "weight_decay": 0, "lr": 0.1}, {"params": tensors[3:]}]
        optimizer = kind(groups, **OPTIONS | {"betas": betas})
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for seed in range(5):
            give_gradients(tensors, seed)
            tensors[seed].grad = None
            assert optimizer.step(lambda: torch.is_grad_enabled()) is True
            schedule.step()
        found.append([tensors, optimizer.state_dict()["state"]])
    assert_close(*found)


def test_parameters_with_gaps_and_other_dtypes(any_device):
    found = []
    for kind in (ws.optim.AdamW, torch.optim.AdamW):
        whole = torch.linspace(-1, 1, 60, device=any_device).view(6, 10)
        tensors = [nn.Parameter(whole[:, 2:7]), nn.Parameter(whole.double())]
        found.append([whole, *train(kind(tensors, **OPTIONS), range(3))])
    assert_close(*found)


@pytest.mark.parametrize("most", [1.0, 1e6])
def test_clipping_is_part_of_the_step(most, device):
    ours, theirs = parameters(device), parameters(device)
    optimizer = ws.optim.AdamW([{"params": ours[:5]}, {"params": ours[5:]}], max_grad_norm=most)
    plain = torch.optim.AdamW(theirs)
    for seed in range(1, 4):
        give_gradients(ours, seed, seed**2)
        give_gradients(theirs, seed, seed**2)
        optimizer.step()
        assert all(torch.equal(a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))
        assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(theirs, most))
        plain.step()
    assert_close([ours, optimizer.state_dict()["state"]], [theirs, plain.state_dict()["state"]])


@pytest.mark.gpu
@each_float
@each_state
@pytest.mark.parametrize("is_stochastic", [False, True])
def test_the_kernel_rounds_as_the_reference_does(dtype, bits, is_stochastic, native):
    options = OPTIONS | {"state_bits": bits, "stochastic_rounding": is_stochastic}
    start = ws.optim.AdamW(parameters("cuda", dtype, more=60), max_grad_norm=900, **options)
    train(start, range(2))
    found = []
    for backend in ("native", "reference"):
        with ws.backend(backend):
            tensors = train(optimizer := copy.deepcopy(start), [2])
        states = [optimizer.state[x] for x in tensors]
        lists = [tensors, *([state[name] for state in states] for name in states[0])]
        found.append([torch.cat([x.flatten() for x in each]) for each in lists])
    for ours, expected in zip(*found, strict=True):
        if ours.dtype == torch.float32:
            torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-6)
        else:  # a last bit in float32 may tip a rounding
            step = expected.abs() * torch.finfo(dtype).eps + 1e-6 if ours.is_floating_point() else 1
            assert ((ours.float() - expected.float()).abs() <= step).all()
            assert (ours != expected).float().mean() < 0.01


@each_state
def test_small_changes_of_bfloat16_are_kept(bits, device):
    for is_stochastic, expected in ((True, 1 - 50e-4), (False, 1)):
        weight = nn.Parameter(torch.ones(4000, dtype=torch.bfloat16, device=device))
        weight.grad = torch.ones_like(weight)
        options = {"state_bits": bits, "stochastic_rounding": is_stochastic}
        optimizer = ws.optim.AdamW([weight], 1e-4, weight_decay=0, **options)
        for _ in range(50):
            optimizer.step()
        assert weight.float().mean().item() == pytest.approx(expected, abs=3e-4)


@each_state
def test_the_second_moment_decays_by_a_thousandth(bits, device):
    """Rounding to the nearest bfloat16 or code would never move it, except with its block."""
    weight = nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16, device=device))
    optimizer = ws.optim.AdamW([weight], state_bits=bits)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    weight.grad[1::2] = 0
    weight.grad[::2] = 2**-5  # about the root of their second moment, which then stays
    for _ in range(200):
        optimizer.step()
    moment = optimizer.state_dict()["state"][0]["exp_avg_sq"][1::2]
    assert moment.float().mean().item() == pytest.approx(1e-3 * 0.999**200, rel=0.01)


def test_8_bits_take_a_quarter_and_follow_float32(device):
    sizes, changes = [], []
    spread = torch.logspace(-3, 0, 256, device=device)
    for bits in (32, 8):
        weight = nn.Parameter(torch.zeros(40, 256, device=device))
        optimizer = ws.optim.AdamW([weight], state_bits=bits)
        for seed in range(60):
            give_gradients([weight], seed)
            weight.grad.add_(0.5).mul_(spread)
            optimizer.step()
        sizes.append(sum(x.nbytes for x in optimizer.state[weight].values()))
        changes.append(weight.detach())
    assert sizes[1] < 0.26 * sizes[0]
    errors = (changes[1] - changes[0]).norm(dim=0) / changes[0].norm(dim=0)
    assert errors[128:].max() < 0.08 and errors.max() < 0.5


def test_8_bits_survive_zeros_and_an_outlier(device):
    weight = nn.Parameter(torch.zeros(3, 256, device=device))
    optimizer = ws.optim.AdamW([weight], 1.0, (0.1, 0.999), 1e-20, 0, state_bits=8)
    weight.grad = torch.full_like(weight, 1e-6)
    weight.grad[0], weight.grad[1, 0] = 0, 1e6
    for _ in range(50):
        optimizer.step()
        weight.grad.zero_()
    assert (weight[0] == 0).all() and weight.abs().max() < 3


@each_float
def test_a_nan_gradient_shows_in_its_weight(dtype, device):
    weight = nn.Parameter(torch.ones(300, dtype=dtype, device=device))
    weight.grad = torch.ones_like(weight)
    weight.grad[7] = math.nan
    ws.optim.AdamW([weight]).step()
    assert weight.isnan().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("moment", [0, 1])
def test_every_code_is_found_again(moment):
    codes = torch.arange(256).sub(0 if moment else 128).clamp(min=-127).repeat(3)
    codes, scales = codes.to(_moment_codes.DTYPES[moment]), torch.tensor([1e-20, 0.37, 3e20])
    again = _moment_codes.encoded(moment, _moment_codes.decoded(moment, codes, scales))
    assert torch.equal(again[0], codes) and torch.equal(again[1], scales)


@each_state
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_has_the_same_bits(dtype, bits, device):
    first = ws.optim.AdamW(parameters(device, dtype), state_bits=bits, **OPTIONS)
    tensors = copy.deepcopy(train(first, range(3)))
    second, third = ws.optim.AdamW(tensors), pickle.loads(pickle.dumps(first))
    second.load_state_dict(stored(first.state_dict()))
    expected = train(first, range(3, 6))
    torch.manual_seed(5)
    for other in (second, third):
        assert all(map(torch.equal, train(other, range(3, 6)), expected))


def test_the_fallback_works_in_pieces(monkeypatch):
    found = []
    for length in (1 << 20, 512):
        monkeypatch.setattr(adamw, "_ELEMENTS_AT_ONCE", length)
        found.append(train(ws.optim.AdamW(parameters("cpu", torch.bfloat16), state_bits=8), [0, 1]))
    assert all(map(torch.equal, *found))


@each_state
@pytest.mark.parametrize("is_ours_first", [False, True])
def test_pytorch_and_we_load_each_others_state(is_ours_first, bits, device):
    kinds = [torch.optim.AdamW, lambda *a, **k: ws.optim.AdamW(*a, **k, state_bits=bits)]
    first = kinds[is_ours_first](parameters(device), **OPTIONS)
    second = kinds[not is_ours_first](copy.deepcopy(train(first, range(3))))
    second.load_state_dict(stored(first.state_dict()))
    found = train(second, [3]), train(first, [3])
    torch.testing.assert_close(*found, rtol=0, atol=1e-3 if bits == 8 else 1e-6)


def test_a_state_that_does_not_fit_changes_nothing():
    optimizer = ws.optim.AdamW(parameters("cpu"))
    train(optimizer, [0])
    before = stored(optimizer.state_dict())
    for other, words in (
        (torch.optim.AdamW(parameters("cpu"), amsgrad=True), "`amsgrad` is True"),
        (torch.optim.Adam(parameters("cpu"), weight_decay=0.1), "`decoupled_weight_decay`"),
        (torch.optim.AdamW(parameters("cpu")[::-1]), "a saved `exp_avg` has shape"),
        (torch.optim.AdamW(parameters("cpu")[1:]), "other sizes"),
    ):
        train(other, [1, 2])
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(other.state_dict())
    assert_close(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": "1e-3"},
        {"betas": (0.9, 1)},
        {"betas": 0.9},
        {"eps": math.nan},
        {"max_grad_norm": 0},
        {"state_bits": 16},
    ],
    ids=str,
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"warpsmith.optim.AdamW: `{next(iter(option))}` is"):
        ws.optim.AdamW([{"params": parameters("cpu"), **option}])


def test_sparse_gradients_are_refused():
    table = nn.Embedding(5, 3, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="no sparse"):
        ws.optim.AdamW(table.parameters()).step()


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_with_a_grad_scaler(unscales_first, bits, device):
    def run(scaler, factors):
        tensors = parameters(device)
        optimizer = ws.optim.AdamW(tensors, max_grad_norm=50, state_bits=bits, **OPTIONS)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(sum(x.square().sum() for x in tensors) * factor).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return [tensors, optimizer.grad_norm]

    found = run(torch.amp.GradScaler(device), [math.inf, 1, math.nan, 0.1])
    assert_close(found, run(torch.amp.GradScaler(device, enabled=False), [1, 0.1]))


def test_autograd_notices_the_step(device):
    weight = nn.Parameter(torch.ones(3, device=device))
    loss = weight.square().sum()
    train(ws.optim.AdamW([weight]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_torch_compile(any_device):
    found = []
    for wrap in (lambda x: x, torch.compile(backend="aot_eager")):
        optimizer = ws.optim.AdamW(tensors := parameters(any_device)[2:5], max_grad_norm=1)
        for seed in range(3):
            give_gradients(tensors, seed)
            wrap(optimizer.step)()
        found.append(tensors)
    assert_close(*found)


@pytest.mark.gpu
@each_state
def test_a_cuda_graph_follows_the_steps_and_the_learning_rate(bits, native):
    found = []
    for is_graphed in (False, True):
        tensors, lr = parameters("cuda", torch.bfloat16), torch.tensor(0.01, device="cuda")
        optimizer = ws.optim.AdamW(tensors, lr, max_grad_norm=1, state_bits=bits)
        train(optimizer, [0])
        if is_graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(3):
            lr.mul_(2)
            tensors[4].grad.add_(1)
            graph.replay() if is_graphed else optimizer.step()
        found.append(tensors)
    assert all(map(torch.equal, *found))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.xdist_group("large")
def test_past_two_to_the_31_elements(native):
    weight = nn.Parameter(torch.zeros(2**31 + 300, dtype=torch.float16, device="cuda"))
    weight.grad = torch.zeros_like(weight)
    weight.grad[-5:] = 1
    ws.optim.AdamW([weight], 0.5, state_bits=8).step()
    assert weight[-6:].tolist() == [0, *[-0.5] * 5] and not weight[:1000].any()
