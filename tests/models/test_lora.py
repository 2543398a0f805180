"""LoRA layers are fused, and give what PEFT's own `forward` gives."""

import copy
import dataclasses

import peft
import pytest
import torch
from peft.tuners.lora import Linear as LoraLinear

import warpsmith as ws
from every_family import assert_near, every_pair
from model_support import assert_same, build, distance, results, run
from support import on_hopper
from warpsmith.models.patterns import lora
from warpsmith.ops._lora import Adapter, Layer, Recipe, lora_gated_mlp, lora_linears

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out|embedding)")

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def config(targets="all-linear", **options):
    return peft.LoraConfig(
        target_modules=targets, **{"r": 4, "init_lora_weights": False, **options}
    )


def adapted(model, *targets, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(*targets, **options)).train()


def pair(model, *targets, **options):
    plain = adapted(model, *targets, **options)
    return plain, ws.optimize(copy.deepcopy(plain))


def seeded(model):
    torch.manual_seed(2)
    return results(model)


@pytest.fixture
def fused(monkeypatch):
    """For each fused call: how many layers it has, and whether it remakes its input."""
    calls = []

    def counted(input, layers, residual, recipe):
        calls.append((len(layers), recipe is not None))
        return lora_linears(input, layers, residual, recipe)

    def counted_mlp(*arguments):
        calls.extend([(2, arguments[-1] is not None), (1, "in the same op")])
        return lora_gated_mlp(*arguments)

    monkeypatch.setattr(lora, "lora_linears", counted)
    monkeypatch.setattr(lora, "lora_gated_mlp", counted_mlp)
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_dropout": 0.3},
        {"use_rslora": True, "lora_alpha": 3},
        {"rank_pattern": {"k_proj": 3, "up_proj": 8}, "alpha_pattern": {"v_proj": 1}},
        {"bias": "all"},
    ],
    ids=str,
)
def test_layers_of_one_input_share_a_call(options, device, fused):
    plain, ours = pair(build("qwen2", device), **options)
    assert_same(seeded(ours), seeded(plain))
    assert fused[4:] == [(3, True), (1, False), (2, True), (1, "in the same op")]


@pytest.mark.parametrize("family", ["gpt2", "bert", "qwen3", "mistral"])
def test_other_families(family, device, fused):
    plain, ours = pair(build(family, device))
    assert_same(results(ours), results(plain))
    assert len(fused) >= 8


@pytest.mark.filterwarnings("ignore")
def test_every_family(fused):
    def gradients(model):
        torch.manual_seed(0)
        ids = torch.arange(2, 20).view(2, 9)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        return {"loss": loss.detach(), **found}

    served = 0
    for model_type, ours, expected in every_pair(gradients, adapted):
        fused.clear()
        assert_near(gradients(ours), expected, model_type)
        served += bool(fused)
    print(served)
    assert served >= 100


@pytest.mark.parametrize("trains_base", [False, True])
def test_a_plain_layer_joins_its_adapted_neighbours(trains_base, device, fused):
    models = pair(build("qwen2", device), ["q_proj", "v_proj", "up_proj"])
    plain, ours = (x.requires_grad_() if trains_base else x for x in models)
    assert_same(results(ours), results(plain))
    assert [count for count, _ in fused] == [3, 2] * 2


def test_several_adapters_and_switching_between_them(device, fused):
    plain, ours = pair(build("llama", device))
    for model in (plain, ours):
        torch.manual_seed(3)
        model.add_adapter("other", config(["q_proj", "down_proj"], r=6, lora_dropout=0.2))
        model.train()
    for names in (["other"], ["default", "other"], ["default"]):
        for model in (plain, ours):
            model.base_model.set_adapter(names)
        fused.clear()
        assert_same(seeded(ours), seeded(plain))
        assert len(fused) == (4 if names == ["other"] else 8)


def test_without_its_adapters_a_model_is_fused_as_a_plain_one(device, fused):
    base = build("llama", device)
    expected, ours = run(base)[0], ws.optimize(adapted(base))
    with_adapters = run(ours)[0]
    fused.clear()
    with ours.disable_adapter(), ws.record() as calls:
        assert_same(run(ours)[0], expected)
    ours.merge_adapter()
    assert_same(run(ours)[0], with_adapters)
    assert not fused and "gated_linear" in {call.op for call in calls}
    with ours.disable_adapter():  # which PEFT takes as a request to unmerge
        assert_same(run(ours)[0], expected)
    assert_same(run(ours)[0], with_adapters)


def _layers(model):
    return [x for x in model.modules() if isinstance(x, LoraLinear)]


def _doubling(part):
    return lambda layer: part(layer).register_forward_hook(lambda _, __, output: 2 * output)


@pytest.mark.parametrize(
    "change",
    [
        _doubling(lambda x: x),
        _doubling(lambda x: x.base_layer),
        _doubling(lambda x: x.lora_A.default),
        _doubling(lambda x: x.lora_B.default),
        _doubling(lambda x: x.lora_dropout.default),
        lambda x: x.scale_layer(0.5),
        lambda x: x.lora_dropout.update({"default": torch.nn.Tanh()}),
        lambda x: setattr(x, "forward", lambda input: 2 * LoraLinear.forward(x, input)),
    ],
)
def test_a_later_change_is_obeyed(change, device):
    plain, ours = pair(build("llama", device))
    before = run(ours)[0]
    for layer in (*_layers(plain), *_layers(ours)):
        change(layer)
    found = results(ours)
    assert_same(found, results(plain))
    assert distance(found["logits"], before) > 0.01


def test_a_patch_of_pefts_class_is_obeyed(monkeypatch):
    plain, ours = pair(build("llama"))
    run(ours)
    original = LoraLinear.forward
    monkeypatch.setattr(LoraLinear, "forward", lambda self, x: original(self, x).tanh())
    assert_same(results(ours), results(plain))


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_other_kinds_stay_right_and_are_named(option, device, fused):
    plain, ours = pair(build("qwen2", device), ["q_proj", "v_proj"], **{option: True})
    assert_same(results(ours), results(plain))
    assert not fused and "q_proj` and 3 more" in ws.explain(ours).costs[0]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(is_reentrant, device):
    plain, ours = pair(build("llama", device), lora_dropout=0.3)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ours.enable_input_require_grads()
    assert_same(seeded(ours), seeded(plain))


@pytest.mark.parametrize("mode", ["bfloat16", "float16", "autocast", "autocast on bfloat16"])
def test_float32_adapters_are_as_accurate_as_pefts(mode, any_device):
    dtype = torch.float32 if mode == "autocast" else getattr(torch, mode.split()[-1])
    plain, ours = pair(build("llama", any_device, dtype), lora_alpha=2)
    exact = results(copy.deepcopy(plain).double())

    def worst(model):
        with torch.autocast(any_device, torch.bfloat16, "autocast" in mode):
            found = results(model)
        assert all(x.dtype is torch.float32 for name, x in found.items() if "lora_" in name)
        return max(distance(found[name], exact[name]) for name in exact)

    assert worst(ours) < 1.5 * worst(plain)


def test_small_gradients_survive_a_float16_base(any_device):
    x, weight = (torch.randn(n, 32, device=any_device).half() for n in (64, 32))
    a = torch.randn(4, 32, device=any_device, requires_grad=True)
    b = 1e-6 * torch.randn(32, 4, device=any_device)
    (found,) = lora_linears(x, [Layer(weight, None, [Adapter(a, b, 1.0, 0.0)])])
    grad = (1e-4 * torch.randn(64, 32, device=any_device)).half()
    expected = (grad.double() @ b.double()).T @ x.double()
    assert distance(torch.autograd.grad(found, a, grad)[0], expected) < 2e-3


@pytest.mark.parametrize("format", [{"bits": 4}, {"bits": 8}])
def test_a_quantised_base_with_an_adapted_head(format, device, fused):
    base = ws.quantize_model(build("qwen2", device), **format, include=["lm_head"])
    plain, ours = pair(base, [*LAYERS, "lm_head"])
    with ws.record() as calls:
        found = results(ours)
    assert_same(found, results(plain))
    assert len(fused) == 8 and "linear_cross_entropy" in {call.op for call in calls}


def test_columns_in_another_order(any_device):
    order = torch.randperm(64, device=any_device)
    weight = dataclasses.replace(ws.quantize(torch.randn(24, 64)).to(any_device), order=order)
    x, a, b = (torch.randn(s, device=any_device) for s in ((5, 64), (2, 64), (24, 2)))
    (found,) = lora_linears(x.requires_grad_(), [Layer(weight, None, [Adapter(a, b, 1.0, 0.0)])])
    expected = x @ (weight.dequantize() + b @ a).T
    assert_same(*([y, *torch.autograd.grad(y.sum(), x)] for y in (found, expected)))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_an_adapter_on_the_head_leaves_the_loss_fused(dropout, device):
    plain, ours = pair(build("llama", device), ["q_proj", "lm_head"], lora_dropout=dropout)
    with ws.record() as calls:
        found = seeded(ours)
    assert_same(found, seeded(plain))
    assert "linear_cross_entropy" in {call.op for call in calls}
    assert any("lm_head.lora_B" in name for name in found)


def test_only_the_thin_product_is_kept_of_an_input_that_has_a_recipe(any_device):
    source = torch.randn(50, 32, device=any_device, requires_grad=True)
    weight, a, b = (torch.randn(s, device=any_device) for s in ((24, 32), (2, 32), (24, 2)))
    layer = Layer(weight, None, [Adapter(a.requires_grad_(), b, 2.0, 0.0)])
    x, kept = source.sin(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        (found,) = lora_linears(x, [layer], None, Recipe(torch.sin, [source]))
    assert [t.data_ptr() for t in kept if t.shape == x.shape] == [source.data_ptr()]
    expected = source.sin() @ (weight + 2 * b @ a).T
    assert_same(*(torch.autograd.grad(y.sum(), (source, a)) for y in (found, expected)))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_first_and_second_derivatives(dropout):
    def outputs(source, first, second, bias, a, b, other_a, other_b):
        torch.manual_seed(0)
        adapters = [Adapter(a, b, 2.0, dropout), Adapter(other_a, other_b, 0.5, 0.0)]
        layers = [Layer(first, bias, adapters), Layer(second, None)]
        return tuple(lora_linears(source.sin(), layers, None, Recipe(torch.sin, [source])))

    shapes = (2, 3, 5), (4, 5), (3, 5), (4,), (2, 5), (4, 2), (1, 5), (4, 1)
    inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]
    assert torch.autograd.gradcheck(outputs, inputs)
    assert torch.autograd.gradgradcheck(outputs, inputs)


def test_the_gated_mlps_derivatives():
    def output(x, residual, *tensors):
        layers = [
            Layer(w, None, [Adapter(a, b, 2.0, 0.0)])
            for w, a, b in zip(*[iter(tensors)] * 3, strict=True)
        ]
        return lora_gated_mlp(x, layers, "silu", residual)

    shapes = (17, 2), (17, 2), *[(3, 2), (1, 2), (3, 1)] * 2, (2, 3), (1, 3), (2, 1)
    inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]
    assert torch.autograd.gradcheck(output, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(output, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("rows", "width", "inner", "ranks", "storage"),
    [
        (17, 64, 128, (8, 8, 8), "plain"),
        (300, 200, 328, (4, 0, 3), "plain"),
        (1000, 512, 1096, (0, 72, 130), "transposed"),
        (130, 4104, 256, (16, 64, 16), "plain"),
        (50, 37, 91, (16, 16, 16), "plain"),
        (2100, 256, 384, (16, 16, 16), "int4"),
        (100, 256, 384, (16, 16, 16), "int4"),
    ],
)
def test_low_rank_terms_inside_16_bit_products(rows, width, inner, ranks, storage, device):
    def drawn(*shape):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).bfloat16()

    layers, exact = [], []
    x, residual = ((drawn(rows, width) * width**0.5).requires_grad_() for _ in range(2))
    leaves = [x, residual]
    for rank, shape in zip(ranks, [(inner, width)] * 2 + [(width, inner)], strict=True):
        weight, thin = drawn(*shape), (drawn(rank, shape[1]), drawn(shape[0], rank or 1)[:, :rank])
        weight = weight.T.contiguous().T if storage == "transposed" else weight
        weight = ws.quantize(weight) if storage == "int4" else weight
        leaves += [y.requires_grad_() for y in thin] if rank else []
        layers.append(Layer(weight, None, [Adapter(*thin, 0.5, 0.0)] if rank else []))
        plain = weight.dequantize() if storage == "int4" else weight
        exact.append(plain.double() + 0.5 * thin[1].double() @ thin[0].double())
    gate, up = (x.double() @ w.T for w in exact[:2])
    expected = torch.nn.functional.silu(gate) * up @ exact[2].T + residual
    with ws.record() as calls:
        found = lora_gated_mlp(x, layers, "silu", residual)
    if device == "cuda" and on_hopper() and width % 8 == 0 and (storage, rows) != ("int4", 100):
        assert [call.op for call in calls if call.op != "_dequantize"] == ["gated_linear", "linear"]
    grad = drawn(rows, width)
    pairs = [[y, *torch.autograd.grad(y, leaves, grad.to(y))] for y in (found, expected)]
    pairs[0] += lora_linears(x, [layers[1]._replace(bias=exact[0][:, 0].bfloat16()), layers[0]])
    pairs[1] += [up + exact[0][:, 0], gate]
    assert all(distance(*pair) < 0.012 for pair in zip(*pairs, strict=True))
    with torch.no_grad():
        assert torch.equal(lora_gated_mlp(x, layers, "silu", residual), found)


def test_an_empty_batch_and_writing_to_a_result(any_device):
    weight, a, b = (torch.randn(s, device=any_device) for s in ((8, 8), (2, 8), (8, 2)))
    layers = [
        Layer(weight, None, [Adapter(a.requires_grad_(), b, 1.0, 0.0)]),
        Layer(weight, b[:, 0]),
    ]
    for rows in (0, 3):
        first, second = lora_linears(torch.randn(2, rows, 8, device=any_device), layers)
        (grad,) = torch.autograd.grad((first.relu_() + second.relu_()).sum(), a)
        assert first.shape == (2, rows, 8) and bool(grad.any()) == bool(rows)


def test_what_is_saved_is_an_ordinary_adapter(tmp_path):
    ours = ws.optimize(adapted(build("llama")))
    results(ours)
    torch.optim.SGD(ours.parameters(), 0.1).step()
    ours.save_pretrained(tmp_path)
    assert_same(run(peft.PeftModel.from_pretrained(build("llama"), tmp_path))[0], run(ours)[0])
