"""The private ops of generate's step."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import generation

import warpsmith as ws
from support import assert_close, gpu_facts, on_hopper
from warpsmith.ops import decoding, sampling
from warpsmith.ops.checksum import CHECKSUM
from warpsmith.ops.decoding import (
    Epilogue,
    HeadNorms,
    Norm,
    Prologue,
    Rotation,
    Scoring,
    Weights,
)
from warpsmith.ops.elementwise import ACTIVATIONS
from warpsmith.ops.sampling import Rule, stream_of
from warpsmith.specs.decoding import SPECS
from warpsmith.testing import check_sample

each_format = pytest.mark.parametrize("bits", [16, 8, 4])
each_size = pytest.mark.parametrize(("rows", "depth"), [(1, 2048), (2, 8200), (3, 72), (11, 4104)])


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_the_samples_of_the_specs(spec, device):
    for sample, dtype in itertools.product(spec.samples, spec.dtypes):
        check_sample(spec, sample, dtype, device)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_a_spec_catches_a_wrong_result(spec, monkeypatch):
    def faulty(*arguments):
        return right(arguments[0].roll(1), *arguments[1:])

    right = spec.op.call
    monkeypatch.setattr(spec.op, "call", faulty)
    with pytest.raises(AssertionError, match="is wrong"):
        check_sample(spec, spec.samples[-1], torch.bfloat16, "cpu")


class Layer:
    """An input, a norm and some weights, and their products in float64."""

    def __init__(self, device, rows, depth, columns, bits, dtype=torch.float16, *, skips=False):
        def random(*shape, scale=1.0):
            return (scale * torch.randn(shape, device=device)).to(dtype)

        self.input, self.norm = random(rows, depth, scale=30), Norm(random(depth), 0.5, 1e-5)
        self.prologue, self.sum = Prologue(self.norm), self.input.double()
        if skips:
            post_norm, skip = Norm(random(depth), 1.0, 1e-3), random(rows, depth)
            self.prologue = Prologue(self.norm, post_norm, skip)
            self.sum = F.rms_norm(self.sum, (depth,), post_norm.weight.double() + 1, 1e-3) + skip
        whole = [random(count, depth, scale=depth**-0.5) for count in columns]
        biases = [random(count) for count in columns]
        self.weights = Weights(whole, (), biases)
        if bits < 16:
            parts = [ws.quantize(weight, bits, 64) for weight in whole]
            whole = [part.dequantize(torch.float32) for part in parts]
            self.weights = Weights(
                [p.codes for p in parts], [p.groups for p in parts], biases, bits, 64
            )
        normed = F.rms_norm(self.sum, (depth,), self.norm.weight.double() + 0.5, 1e-5)
        self.products = [normed @ w.double().T + b for w, b in zip(whole, biases, strict=True)]
        if device == "cuda":  # the ops read their weights early
            torch.cuda.synchronize()

    def project(self, **epilogue):
        """For any number of rows, even where matmul would be faster."""
        norm, post_norm, skip = self.prologue
        arguments = *self.weights, *norm, *post_norm, skip, *Epilogue(**epilogue)
        return decoding.PROJECT.call(self.input, *arguments, "streaming")


def assert_near(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=4e-3, atol=8e-3)


@each_format
@each_size
def test_projections_side_by_side(device, bits, rows, depth):
    layer = Layer(device, rows, depth, (301, 16, 1100), bits)
    residual = torch.randn(rows, 1417, device=device).half()
    found = layer.project(residual=residual)[0]
    assert_near(found, torch.cat(layer.products, 1) + residual)


@each_format
@pytest.mark.parametrize("gated", [False, True])
def test_blocks_with_many_tiles_of_several_weights(device, bits, gated):
    layer = Layer(device, 3, 520, (9001, 9001) if gated else (9001, 33, 12000), bits)
    first, second, *_ = layer.products
    expected = F.relu(first) * second / 4 if gated else torch.cat(layer.products, 1)
    found = layer.project(activation="relu" if gated else None, gated=gated)[0]
    assert_near(found / 4 if gated else found, expected)


@each_format
@each_size
def test_gated_projections_after_a_skip(device, bits, rows, depth):
    if device == "cuda" and gpu_facts()["shared_memory_per_block"] < 128 << 10:
        depth = min(depth, 5376)  # Gemma 3 27B's, the widest with post norms
    layer = Layer(device, rows, depth, (1203, 1203), bits, skips=True)
    found, total = layer.project(activation="silu", gated=True)
    assert_near(total, layer.sum)
    assert_near(found / 2, F.silu(layer.products[0]) * layer.products[1] / 2)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name, gated):
    layer = Layer(device, 2, 256, (75, 75), 16)
    first, second = layer.products
    activate = ACTIVATIONS[name]
    expected = activate(first) * second if gated else activate(torch.cat(layer.products, 1))
    assert_near(layer.project(activation=name, gated=gated)[0], expected)


@pytest.mark.gpu
def test_the_binding_says_which_projections_it_takes():
    def is_taken(rows, bits, dtype=torch.float16, *, with_norm=True):
        layer = Layer("cuda", rows, 256, (64,), bits, dtype)
        prologue = layer.prologue if with_norm else Prologue()
        with ws.backend("native"):
            return decoding.project(layer.input, layer.weights, prologue, Epilogue()) is not None

    assert is_taken(8, 16) and is_taken(8, 4) and is_taken(100, 4, with_norm=False)
    assert is_taken(9, 16, with_norm=False) == on_hopper()
    assert not (is_taken(9, 4) or is_taken(1, 16, torch.float32))
    assert not is_taken(9, 16, torch.float32, with_norm=False)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("rows", [9, 32, 100, 256, 1000])
@pytest.mark.parametrize(
    "columns", [(4096, 1024, 1024), (576, 192, 192), (64, 72), (2048, 512, 8), (1001,)]
)
def test_many_rows_of_16_bit_projections_are_one_kernel(native, rows, columns):
    layer = Layer("cuda", rows, 520, columns, 16)
    normed = layer.norm.of(layer.input).half()
    found = decoding.project(normed, layer.weights, Prologue(), Epilogue())
    assert_near(found[0], torch.cat(layer.products, 1))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("rows", [1, 5, 9, 32, 128])
def test_a_chain_of_projections_that_start_early_waits_for_its_inputs(native, rows):
    gate, up, down = torch.randn(3, 4096, 4096, device="cuda").half() / 64
    gain = torch.ones(4096, device="cuda").half()

    def chain(x, pause):
        for _ in range(6):
            normed = ws.rms_norm(x, (4096,), gain)
            pause()
            inner = decoding.project(
                normed, Weights([gate, up]), Prologue(), Epilogue("silu", True)
            )
            pause()
            x = decoding.project(inner[0], Weights([down]), Prologue(), Epilogue(residual=x))[0]
            pause()
        return x

    input, graph = torch.randn(rows, 4096, device="cuda").half(), torch.cuda.CUDAGraph()
    chain(input, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        found = chain(input, lambda: None)
    for _ in range(3):
        expected = chain(input.normal_(), torch.cuda.synchronize)
        graph.replay()
        assert torch.equal(found, expected) and found.isfinite().all()


@pytest.mark.parametrize("rows", [4, 5])
def test_several_wide_rows_after_a_norm(device, rows):
    """On Hopper, they take the shorter ring."""
    layer = Layer(device, rows, 4096, (700, 30), 16)
    assert_near(layer.project()[0], torch.cat(layer.products, 1))


@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [
        ((4, 2), 128, torch.bfloat16),
        ((32, 8), 64, torch.float16),
        ((7, 1), 256, torch.float16),
        ((3, 3), 24, torch.float32),
        ((8, 2), 128, torch.float8_e4m3fn),
    ],
)
@pytest.mark.parametrize("repeats", [1, 9])
def test_bundles_give_what_each_sequence_gives_alone(device, heads, size, dtype, repeats):
    most = min(16 // (heads[0] // heads[1]), 8)
    # The sequences of each bundle, and the pages of 16 that they share.
    kinds = [(most, 9), (1, 0), (2, 1), (1, 0), (max(most - 1, 2), 40), (2, 3)] * repeats
    entries, table = [], torch.randint(90, (sum(x for x, _ in kinds), 50), dtype=torch.int32)
    for count, pages in kinds:
        first = len(entries)
        table[first : first + count, :pages] = table[first, :pages]
        entries += [(16 * pages, first, count * (i == 0 < pages)) for i in range(count)]
    bundles = torch.tensor(entries, dtype=torch.int32)
    lengths = bundles[:, 0] + torch.randint(1, 160, (len(table),), dtype=torch.int32)
    is_fp8 = dtype.itemsize == 1
    q = torch.randn(len(table), heads[0], size, device=device).to(torch.half if is_fp8 else dtype)
    caches = [torch.randn(90, 16, heads[1], size, device=device).to(dtype) for _ in range(2)]
    k_scale, v_scale = torch.rand(2, heads[1], device=device) + 0.5 if is_fp8 else (None, None)
    places = table.to(device), lengths.to(device)
    found = decoding.attend_in_bundles(
        q,
        (*caches, k_scale, v_scale),
        *places,
        decoding.Bundles(bundles.to(device), most),
        Scoring(0.2, softcap=9.0),
    )
    options = {"scale": 0.2, "softcap": 9.0, "k_scale": k_scale, "v_scale": v_scale}
    with ws.backend("reference"):
        wide = caches if is_fp8 else [x.float() for x in caches]
        expected = ws.paged_attention(q.float(), *wide, *places, **options)
    error = 2 * max(torch.finfo(q.dtype).eps, 1e-5)
    torch.testing.assert_close(found.float(), expected, rtol=error, atol=error)


class Step:
    """The newest heads, and caches of shuffled pages in which all that is unused is NaN."""

    def __init__(self, device, lengths, heads, key_heads, size, dtype=torch.float16, rotated=None):
        count, entries = len(lengths), max(lengths) // 16 + 1
        products = torch.randn(count, heads + 2 * key_heads, size, device=device).to(dtype)
        self.heads = products.split([heads, key_heads, key_heads], 1)
        self.turns = (
            torch.rand(count, 1, (size if rotated is None else rotated) // 2, device=device) * 7
        )
        self.pages = torch.randperm(count * entries, device=device).view(count, -1).int()
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.caches = products.new_full((2, count * entries, 16, key_heads, size), math.nan)
        for row, length in enumerate(lengths):
            older = torch.randn(2, length - 1, key_heads, size, device=device).to(dtype)
            self.caches.flatten(1, 2)[:, self.slots(row)[: length - 1]] = older
        self.arrivals = torch.zeros(count, key_heads, dtype=torch.int32, device=device)

    def slots(self, row):
        return (16 * self.pages[row, :, None] + torch.arange(16).to(self.pages)).flatten()

    def attend(
        self,
        norms=(),
        window=None,
        interleaved=False,
        tables=torch.float32,
        gate=None,
        earlier=None,
        **scoring,
    ):
        turns = self.turns.repeat_interleave(2, 2) if interleaved else self.turns.repeat(1, 1, 2)
        rotation = Rotation(*(x[:, 0].to(tables) for x in (turns.cos(), turns.sin())), interleaved)
        paged = decoding.Paged(*self.caches, self.pages, self.lengths, self.arrivals)
        if turns.is_cuda:  # the op reads the caches and the norms early
            torch.cuda.synchronize()
        norms, rotation = HeadNorms(norms, 0.25, 1e-5), rotation if turns.numel() else Rotation()
        return decoding.attend(
            self.heads, norms, rotation, paged, Scoring(0.2, window, **scoring), gate, earlier
        )

    def _rotated(self, heads, interleaved):
        width = 2 * self.turns.shape[2]
        first, rest = heads[..., :width], heads[..., width:]
        pairs = (first[..., ::2], first[..., 1::2]) if interleaved else first.tensor_split(2, 2)
        turned = torch.complex(*pairs) * torch.exp(1j * self.turns.double())
        first = torch.stack([turned.real, turned.imag], 3 if interleaved else 2).flatten(2)
        return torch.cat([first, rest], 2)

    def expected(self, norms, window, interleaved=False, softcap=None, sinks=None):
        """The result and the caches, in float64."""
        q, k, v = (heads.double() for heads in self.heads)
        if norms:
            pairs = zip((q, k), norms, strict=True)
            q, k = (F.rms_norm(x, w.shape, w.double() + 0.25, 1e-5) for x, w in pairs)
        q, k = (self._rotated(x, interleaved) for x in (q, k))
        caches, outputs = self.caches.double(), []
        for row, length in enumerate(self.lengths.tolist()):
            seen = self.slots(row)[:length][-(window or length) :]
            caches.flatten(1, 2)[:, seen[-1]] = torch.stack([k[row], v[row]])
            keys, values = caches.flatten(1, 2)[:, seen].transpose(1, 2)
            scores = 0.2 * q[row].unflatten(0, (len(keys), -1)) @ keys.mT
            weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
            more = 0 if sinks is None else sinks.double().exp().view(len(keys), -1, 1)
            outputs.append((weights / (weights.sum(2, True) + more) @ values).flatten(0, 1))
        return torch.stack(outputs), caches


@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(
    ("lengths", "heads", "key_heads", "size", "window"),
    [
        ([1, 2, 48, 49, 384, 385], 32, 8, 64, None),
        ([7000], 32, 8, 64, None),
        ([3, 9000, 193, 1200], 16, 8, 128, None),
        ([700, 5, 451], 14, 2, 80, 450),
        ([1, 96, 97, 1500], 4, 1, 256, 512),
        ([200, 7], 15, 1, 192, None),
        ([30, 900], 16, 1, 16, 1),
        ([1 + 61 * i for i in range(32)], 3, 3, 48, None),
        ([520 + i for i in range(32)], 16, 8, 128, None),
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


@pytest.mark.parametrize(
    ("count", "size", "window"), [(33, 64, None), (70, 128, 300), (45, 256, None)]
)
def test_more_sequences_than_a_warp_has_lanes(device, count, size, window):
    if device == "cuda" and not on_hopper():
        pytest.skip("other GPUs take them through `paged_attention`")
    step = Step(device, [1 + 97 * i % 900 for i in range(count)], 6, 2, size)
    output, caches = step.expected((), window)
    assert_near(step.attend((), window), output)
    torch.testing.assert_close(step.caches.double(), caches, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("heads", "size", "window"), [(16, 64, None), (4, 128, None), (2, 256, 3)])
@pytest.mark.parametrize("runs", [[(0, 8)], [(190, 5), (7, 1), (380, 8)], [(3069, 6), (62, 4)]])
def test_drafts_attend_to_those_before_them(device, runs, heads, size, window):
    """A run has its first position and its tokens, which cross pages, rounds and pieces."""
    if device == "cuda" and gpu_facts()["shared_memory_per_block"] < 100 << 10:
        pytest.skip("such GPUs take drafts through `paged_attention`")
    earlier = [i for _, count in runs for i in range(count)]
    lengths = [first + i + 1 for first, count in runs for i in range(count)]
    step = Step(device, [*lengths, 1], heads, 1, size)
    for row, back in enumerate(earlier):
        step.pages[row] = step.pages[row - back]
    norms = list(torch.randn(2, size, device=device).half())
    output, caches = step.expected(norms, window)
    # The last row is padding, which must leave its page alone.
    step.lengths[-1], output[-1], caches[:, step.pages[-1, 0]] = 0, 0, math.nan
    counts = torch.tensor([*earlier, 0], dtype=torch.int32, device=device)
    assert_near(step.attend(norms, window, earlier=counts), output)
    torch.testing.assert_close(step.caches.double(), caches, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "rotated"), [(64, 0), (80, 20), (128, 64), (256, 256)])
def test_partial_rotation_soft_caps_and_sinks(device, size, rotated, interleaved):
    step = Step(device, [3, 1300], 6, 2, size, rotated=rotated)
    options = {"interleaved": interleaved, "softcap": 3.0, "sinks": 4 + torch.randn(6).to(device)}
    output, caches = step.expected((), None, **options)
    assert_near(step.attend(tables=torch.float16, **options), output)
    torch.testing.assert_close(step.caches.double(), caches, rtol=2e-3, atol=3e-3, equal_nan=True)


@pytest.mark.parametrize(("lengths", "heads", "size"), [([3, 1300], 8, 256), ([70], 2, 80)])
def test_queries_that_alternate_with_their_gates(device, lengths, heads, size):
    step = Step(device, lengths, heads, 2, size)
    q, gate = torch.randn(len(lengths), heads, 2 * size, device=device).half().chunk(2, 2)
    gate[..., :3] = torch.tensor([-math.inf, math.inf, -200])
    step.heads = q, *step.heads[1:]
    output, _ = step.expected((), None)
    assert_near(step.attend(gate=gate), output * gate.double().sigmoid())
    nowhere = torch.full_like(step.lengths, -1)
    assert torch.equal(decoding.store(step.heads, HeadNorms(), Rotation(), step.caches, nowhere), q)


def test_a_bad_length_or_page_spoils_its_own_sequence_alone(device):
    step = Step(device, [500] * 6, 4, 2, 64, torch.bfloat16)
    sound, caches = step.attend(), step.caches.clone()
    step.lengths[1:4] = torch.tensor([0, -7, 513])
    step.pages[4, 0], step.pages[5, 31] = -1, len(caches[0])
    found = step.attend()
    assert torch.equal(found[0], sound[0]) and found[1:].isnan().all()
    assert torch.equal(step.caches.nan_to_num(), caches.nan_to_num())


def draws_for(rules, device, seed=0, step=0):
    rows = (x.packed(stream_of(seed, i), 5, log_probs=True) for i, x in enumerate(rules))
    draws = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.int32).view(len(rules), -1)
    draws[:, sampling.POSITION] += step
    draws[:, sampling.SLOT] = torch.arange(len(rules))
    return draws.to(device)


def sample(logits, rule, seen=None, seed=0, step=0):
    seen = torch.zeros_like(logits, dtype=torch.bool) if seen is None else seen
    draws = draws_for([rule] * len(logits), logits.device, seed, step)
    return sampling.SAMPLE.call(logits, draws, seen, None)[0]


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
@pytest.mark.parametrize("sequences", [9, 64])
def test_the_kernel_draws_what_the_reference_does(dtype, vocabulary, sequences):
    logits = (3 * torch.randn(sequences, vocabulary, device="cuda")).to(dtype)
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


def test_each_row_has_its_own_rule_and_draws_as_it_would_alone(device):
    rules = [Rule(), *RULES, Rule(temperature=1e-40), Rule(1, (3,), 2, 1e35)]
    logits = 3 * torch.randn(len(rules), 5000, device=device)
    logits[:, 9] = -math.inf
    seen, draws = torch.rand_like(logits) < 0.5, draws_for(rules, device)
    chosen, log_probs = sampling.SAMPLE.call(logits, draws, seen, None)
    assert_close(log_probs, logits.log_softmax(1).gather(1, chosen[:, None])[:, 0])
    assert chosen[-2] == logits[-2].argmax() and log_probs.isfinite().all()
    for i in range(len(rules)):
        assert sampling.SAMPLE.call(logits[i : i + 1], draws[i : i + 1], seen, None)[0] == chosen[i]


def test_advancing(device):
    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    draws, latest = draws_for([Rule()] * 3, device), tensor([9] * 3, torch.int64)
    draws[:, sampling.SLOT] = tensor([2, -1, 0])
    seen, turn = tensor([[0] * 5] * 3, torch.bool), tensor(1)
    mailbox = torch.zeros(2, 3, 2, dtype=torch.int32, pin_memory=device == "cuda")
    inputs, places = tensor([[0, 0, 0], [4, 0, 7]], torch.int64), tensor([[5, 1, 8], [20, 0, 39]])
    drawn = tensor([1, 4, 3], torch.int64), tensor([-1, -2, -3], torch.float32)
    sampling.ADVANCE.call(*drawn, draws, latest, seen, mailbox, turn, inputs, places, None)
    assert turn == 0 and mailbox[..., 0].tolist() == [[0, 0, 0], [1, 0, 3]]
    assert mailbox.view(torch.float32)[1, :, 1].tolist() == [-1, 0, -3]
    assert latest.tolist() == [3, 9, 1] and seen.nonzero().tolist() == [[0, 3], [2, 1]]
    assert inputs.tolist() == [[1, 0, 3], [5, 0, 8]] and places.tolist() == [[6, 1, 9], [21, 0, 40]]
    assert draws[:, sampling.POSITION].tolist() == [6, 5, 6]


def test_a_checksum_notices_any_change(device):
    tensors = [torch.randn(n, device=device).half() for n in (1, 70_001, 0, 300_000)]
    tensors += [torch.zeros(64, 64, device=device).T, torch.arange(99, device=device).byte()[1::2]]
    found = [int(CHECKSUM.call(tensors, None))]
    assert int(CHECKSUM.call([x.clone() for x in tensors], None)) == found[0]
    for i, place in [(0, 0), (1, 70_000), (3, 0), (3, 131_072), (4, (5, 9)), (5, 48)]:
        tensors[i][place] += 1
        found.append(int(CHECKSUM.call(tensors, None)))
    tensors[3] = tensors[3].roll(8)
    assert len({*found, int(CHECKSUM.call(tensors, None))}) == 8
