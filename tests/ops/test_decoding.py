"""The private ops of generate's step."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import generation

import warpsmith as ws
from warpsmith.ops import decoding
from warpsmith.ops.decoding import HeadNorms, Norm, Rule, Weights

each_format = pytest.mark.parametrize("bits", [16, 8, 4])
each_size = pytest.mark.parametrize(("rows", "depth"), [(1, 2048), (2, 8200), (3, 72), (11, 4104)])


class Layer:
    """An input, a norm and some weights, and their products in float64."""

    def __init__(self, device, rows, depth, columns, bits, dtype=torch.float16):
        def random(*shape, scale=1.0):
            return (scale * torch.randn(shape, device=device)).to(dtype)

        self.input, self.norm = random(rows, depth, scale=30), Norm(random(depth), 1e-5)
        whole = [random(count, depth, scale=depth**-0.5) for count in columns]
        biases = [random(count) for count in columns]
        self.weights = Weights(whole, (), biases)
        if bits < 16:
            parts = [ws.quantize(weight, bits, 64) for weight in whole]
            whole = [part.dequantize(torch.float32) for part in parts]
            self.weights = Weights(
                [p.codes for p in parts], [p.groups for p in parts], biases, bits, 64
            )
        normed = F.rms_norm(self.input.double(), (depth,), self.norm.weight.double(), 1e-5)
        self.products = [normed @ w.double().T + b for w, b in zip(whole, biases, strict=True)]
        if device == "cuda":  # the ops read their weights early
            torch.cuda.synchronize()


def assert_near(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=4e-3, atol=8e-3)


@each_format
@each_size
def test_projections_side_by_side(device, bits, rows, depth):
    layer = Layer(device, rows, depth, (301, 16, 1100), bits)
    residual = torch.randn(rows, 1417, device=device).half()
    found = decoding.project(layer.input, layer.weights, layer.norm, residual=residual)
    assert_near(found, torch.cat(layer.products, 1) + residual)


@each_format
@each_size
def test_gated_projections(device, bits, rows, depth):
    layer = Layer(device, rows, depth, (1203, 1203), bits)
    found = decoding.project(layer.input, layer.weights, layer.norm, gated=True)
    assert_near(found, F.silu(layer.products[0]) * layer.products[1])


class Step:
    """The newest heads, and caches of shuffled pages in which all that is unused is NaN."""

    def __init__(self, device, lengths, heads, key_heads, size, dtype=torch.float16):
        count, entries = len(lengths), max(lengths) // 16 + 1
        products = torch.randn(count, heads + 2 * key_heads, size, device=device).to(dtype)
        self.heads = products.split([heads, key_heads, key_heads], 1)
        self.turns = torch.rand(count, 1, size // 2, device=device) * 7
        self.pages = torch.randperm(count * entries, device=device).view(count, -1).int()
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.caches = products.new_full((2, count * entries, 16, key_heads, size), math.nan)
        for row, length in enumerate(lengths):
            older = torch.randn(2, length - 1, key_heads, size, device=device).to(dtype)
            self.caches.flatten(1, 2)[:, self.slots(row)[: length - 1]] = older
        self.arrivals = torch.zeros(count, key_heads, dtype=torch.int32, device=device)

    def slots(self, row):
        return (16 * self.pages[row, :, None] + torch.arange(16).to(self.pages)).flatten()

    def attend(self, norms=(), window=None):
        angles = torch.cat([self.turns.cos(), self.turns.sin()], 2)[:, 0]
        paged = decoding.Paged(*self.caches, self.pages, self.lengths, self.arrivals)
        if angles.is_cuda:  # the op reads all but the heads early
            torch.cuda.synchronize()
        return decoding.attend(self.heads, HeadNorms(norms, 1e-5), angles, paged, 0.2, window)

    def expected(self, norms, window):
        """The result and the caches, in float64."""
        q, k, v = (heads.double() for heads in self.heads)
        if norms:
            q, k = (
                F.rms_norm(x, w.shape, w.double(), 1e-5) for x, w in zip((q, k), norms, strict=True)
            )
        q, k = (torch.complex(*x.chunk(2, 2)) * torch.exp(1j * self.turns.double()) for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], 2) for x in (q, k))
        caches, outputs = self.caches.double(), []
        for row, length in enumerate(self.lengths.tolist()):
            seen = self.slots(row)[:length][-(window or length) :]
            caches.flatten(1, 2)[:, seen[-1]] = torch.stack([k[row], v[row]])
            keys, values = caches.flatten(1, 2)[:, seen].transpose(1, 2)
            scores = 0.2 * q[row].unflatten(0, (len(keys), -1)) @ keys.mT
            outputs.append((scores.softmax(2) @ values).flatten(0, 1))
        return torch.stack(outputs), caches


@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(
    ("lengths", "heads", "key_heads", "size", "window"),
    [
        ([1, 2, 48, 49, 384, 385], 32, 8, 64, None),
        ([7000], 32, 8, 64, None),
        ([3, 9000, 193, 1200], 16, 8, 128, None),
        ([700, 5, 451], 14, 2, 80, 450),
        ([30, 900], 16, 1, 16, 1),
        ([1 + 61 * i for i in range(32)], 3, 3, 48, None),
    ],
)
def test_a_step_of_attention(device, lengths, heads, key_heads, size, window, has_norms):
    step = Step(device, lengths, heads, key_heads, size)
    norms = list(torch.randn(2, size, device=device).half()) if has_norms else []
    output, caches = step.expected(norms, window)
    found = step.attend(norms, window)
    assert_near(found, output)
    torch.testing.assert_close(step.caches.double(), caches, rtol=1e-3, atol=1e-4, equal_nan=True)
    assert not step.arrivals.any() and torch.equal(step.attend(norms, window), found)


def test_a_bad_length_or_page_spoils_its_own_sequence_alone(device):
    step = Step(device, [500] * 6, 4, 2, 64, torch.bfloat16)
    sound, caches = step.attend(), step.caches.clone()
    step.lengths[1:4] = torch.tensor([0, -7, 513])
    step.pages[4, 0], step.pages[5, 31] = -1, len(caches[0])
    found = step.attend()
    assert torch.equal(found[0], sound[0]) and found[1:].isnan().all()
    assert torch.equal(step.caches.nan_to_num(), caches.nan_to_num())


def sample(logits, rule, seen=None, seed=0, step=0):
    steps = torch.full((len(logits),), step, dtype=torch.int32, device=logits.device)
    return decoding.sample(logits, seen, torch.tensor(seed, device=logits.device), steps, rule)


RULES = [
    Rule(temperature=1.3),
    Rule(temperature=0.7, top_k=5),
    Rule(temperature=1.0, top_p=0.8),
    Rule(temperature=2.0, min_p=0.3),
    Rule(1.7, (), 0, 0.9, 9, 0.7, 0.05),
]


@pytest.mark.parametrize("rule", RULES)
def test_draws_follow_the_distribution_of_transformers(device, rule):
    logits, prompt, draws = 2 * torch.randn(1, 24), torch.arange(0, 24, 2)[None], 20_000
    scores = logits.clone()
    for processor in (
        generation.RepetitionPenaltyLogitsProcessor(rule.repetition_penalty),
        generation.TemperatureLogitsWarper(rule.temperature),
        generation.TopKLogitsWarper(rule.top_k or 24),
        generation.TopPLogitsWarper(rule.top_p),
        generation.MinPLogitsWarper(rule.min_p),
    ):
        scores = processor(prompt, scores)
    expected = scores.softmax(1)[0] * draws
    seen = (torch.arange(24, device=device) % 2 == 0).repeat(draws, 1)
    counts = sample(logits.to(device).repeat(draws, 1), rule, seen).bincount(minlength=24).cpu()
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocabulary", [1, 999, 50257, 128256])
def test_the_kernel_draws_what_the_reference_does(dtype, vocabulary):
    logits = (3 * torch.randn(64, vocabulary, device="cuda")).to(dtype)
    logits[0] = 0  # more ties than the list holds
    seen = torch.rand(logits.shape, device="cuda") < 0.3
    ends = (0, *logits[:7].argmax(1).tolist())
    for rule in [*RULES, Rule(), Rule(1.2, ends, 4), Rule(1, ends, 4, 1, 3000, 0.95)]:
        found = sample(logits, rule, seen, 2**62 + 1, 3)
        with ws.backend("reference"):
            expected = sample(logits, rule, seen, 2**62 + 1, 3)
        assert (found != expected).sum() <= 1, rule


def test_seeds_and_steps_each_give_other_draws(device):
    logits, rule = torch.zeros(20, 1000, device=device), Rule(temperature=1)
    draws = [sample(logits, rule, None, *at).tolist() for at in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert draws[0] == draws[1] != draws[2] != draws[3] != draws[0]


@pytest.mark.parametrize("rule", [Rule(), *RULES[:4]])
def test_logits_that_are_not_finite_still_give_a_token(device, rule):
    logits = torch.randn(4, 50, device=device)
    logits[0, 7], logits[1, 9], logits[2:], logits[3, 11] = math.nan, math.inf, -math.inf, 0
    assert sample(logits, rule).tolist() == [7, 9, 0, 11]


def test_end_tokens_wait_for_the_least_steps(device):
    logits, rule = torch.tensor([[0.0, 1, 3, 2]], device=device), Rule(1, (2, 3), 5)
    assert [sample(logits, rule, step=step).item() for step in (4, 5)] == [1, 2]


def test_advancing(device):
    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    progress = tensor([[1, 1, 1, 2], [5, 3, 0, 8], [0] * 4, [0, 0, 1, 0]])
    tokens, seen = tensor([[0] * 4] * 2, torch.int64), tensor([[0] * 5] * 4, torch.bool)
    embedding, all_angles = torch.randn(5, 6, device=device), torch.randn(8, 2, device=device)
    hidden, angles = torch.zeros(4, 6, device=device), torch.zeros(4, 2, device=device)
    chosen, pages = tensor([1, 4, 2, 5], torch.int64), tensor([[7, 9], [2, -1], [-1, -1], [0, 1]])
    tables = embedding, all_angles, hidden, angles
    decoding.ADVANCE.call(chosen, progress, tokens, seen, pages, *tables, 4, [4], -3, None)
    assert progress.tolist() == [[2, 2, 2, 3], [6, 4, 1, 9], [37, 11, -1, -1], [0, 1, 1, 0]]
    assert tokens.tolist() == [[0] * 4, [1, 4, -3, 0]]
    assert seen.nonzero().tolist() == [[0, 1], [1, 4], [2, 2]]
    assert torch.equal(hidden[:3], embedding[[1, 4, 2]]) and hidden[3].isnan().all()
    assert torch.equal(angles[:3], all_angles[[5, 3, 0]]) and angles[3].isnan().all()
