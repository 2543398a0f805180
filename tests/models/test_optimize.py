"""optimize, restore and explain, on every family."""

import copy
import gc
import inspect
import pickle
import sys
import types
import weakref

import pytest
import torch
import transformers
from accelerate import dispatch_model, hooks
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import warpsmith as ws
from model_support import (
    CAUSAL,
    assert_same,
    build,
    distance,
    each_family,
    padded_left,
    pair,
    results,
    run,
    tokens,
    with_lora,
)
from support import run_python
from warpsmith.models.patterns import residuals

FUSED_OPS = {
    "llama": {"gated_linear", "add_rms_norm", "rope", "linear_cross_entropy"},
    "gpt2": {"add_layer_norm", "scaled_dot_product_attention", "linear_cross_entropy"},
    "bert": {"linear", "add_layer_norm", "scaled_dot_product_attention"},
    "vit": {"linear", "layer_norm", "scaled_dot_product_attention"},
    "convnext": {"linear", "layer_norm", "conv2d"},
    "plain": {"conv2d", "linear", "layer_norm", "rms_norm", "silu", "softmax", "log_softmax"},
}


def ops_of(model):
    with ws.record() as calls:
        run(model)
    return {call.op for call in calls}


@each_family
def test_results_and_gradients_stay(family, device):
    plain, ours = pair(family, device)
    assert_same(results(ours), results(plain))
    assert ops_of(ours) >= FUSED_OPS.get(family, FUSED_OPS["llama"])
    assert ops_of(plain) == set()


@each_family
@pytest.mark.parametrize("way", ["bfloat16", "float16", "autocast"])
def test_16_bits_are_as_exact_as_in_the_plain_model(family, device, way):
    if device == "cpu" and way == "float16":
        pytest.skip("the fallback treats both dtypes alike")
    exact = results(build(family, device))
    models = pair(family, device, torch.float32 if way == "autocast" else getattr(torch, way))
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        plain, ours = map(results, models)
    assert {k: x.dtype for k, x in ours.items()} == {k: x.dtype for k, x in plain.items()}

    def whole(found):
        return torch.cat([found[name].flatten() for name in exact if name != "logits"])

    for part in (whole, lambda found: found["logits"]):
        assert distance(part(ours), part(exact)) < 2 * distance(part(plain), part(exact))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mistral", "gpt2", "bert"])
def test_attention_that_the_binding_would_decline_goes_straight_to_pytorch(family):
    (plain, ours), ids = pair(family, "cuda"), tokens(3, 200, "cuda")
    with ws.record() as calls:
        assert_same(ours(ids).logits, plain(ids).logits)
    assert "scaled_dot_product_attention" not in {call.op for call in calls}


@each_family
def test_it_changes_no_parameter_and_restore_undoes_it(family):
    model = build(family)
    state, attributes = model.state_dict(keep_vars=True), [set(vars(m)) for m in model.modules()]
    assert ws.optimize(ws.optimize(model)) is model and ws.explain(model).replaced
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)
    assert ws.restore(model) is model
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert ops_of(model) == set() and not ws.explain(model).replaced


@each_family
def test_copies_use_their_own_weights(family):
    plain, ours = pair(family)
    copied, pickled = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    assert ops_of(pickled) == ops_of(copied) != set() and ws.explain(pickled) == ws.explain(copied)
    for model in (copied, pickled):
        assert_same(run(model.double())[0], run(plain.double())[0])


@each_family
def test_a_deleted_model_is_freed_at_once(family):
    model = ws.optimize(ws.quantize_model(build(family), skip="0"))
    results(model)
    parts = [weakref.ref(x) for x in (*model.modules(), *model.parameters(), *model.buffers())]
    gc.disable()
    try:
        del model
        assert [part() for part in parts] == [None] * len(parts)
    finally:
        gc.enable()


def test_a_forward_outlives_its_model():
    plain, ours = pair("llama")
    forward = ours.forward
    del ours
    assert_same(forward(tokens(), labels=tokens()).loss, run(plain)[1])


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_loaded_model_stays_optimised_when_its_mode_changes(family, tmp_path):
    build(family).save_pretrained(tmp_path)
    model = ws.optimize(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    replaced = ws.explain(model).replaced
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        for training in (True, False, True):
            assert ws.explain(each.train(training)).replaced == replaced
        assert {"rms_norm", "add_rms_norm"} < ops_of(each)
    assert ops_of(ws.restore(model).eval().train()) == set()


@pytest.mark.parametrize("is_from_hub", [True, False])
def test_a_hub_kernel_gives_way_and_a_patch_over_one_does_not(is_from_hub, monkeypatch):
    """`kernels` leaves a module so, when transformers has fetched a layer for a GPU."""
    model = build("llama")
    norm = model.model.norm
    monkeypatch.setitem(sys.modules, "hub_norm", types.SimpleNamespace(layers=None))
    scope = {"__name__": "hub_norm.layers" if is_from_hub else "a_patch", "plain": type(norm)}
    exec("def forward(self, hidden_states): return plain.forward(self, hidden_states)", scope)
    norm.forward, norm._kernel_repo = types.MethodType(scope["forward"], norm), object()
    assert ("model.norm" in ws.explain(ws.optimize(model)).replaced) == is_from_hub
    assert (ws.restore(model).model.norm.forward.__func__ is scope["forward"]) != is_from_hub


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("target", "patch"),
    [
        ("LlamaMLP.forward", lambda self, x: self.down_proj(self.up_proj(x).relu())),
        ("LlamaRMSNorm.forward", lambda self, x: x.tanh()),
        ("apply_rotary_pos_emb", lambda q, k, *_: (q, -k)),
        ("rotate_half", lambda x: x),
        ("nn.Linear.forward", lambda self, x: x @ self.weight.T / 2),
    ],
)
def test_another_librarys_patch_is_obeyed(target, patch, order, monkeypatch):
    plain, ours = pair("llama") if order == "after" else (build("llama"), build("llama"))
    unpatched = run(plain)[0]
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{target}", patch)
    if order == "before":
        ws.optimize(ours)
    assert not torch.allclose(run(plain)[0], unpatched)
    assert_same(results(ours), results(plain))
    with ws.backend("reference"):
        found = ws.generate(ours, tokens(), max_new_tokens=4)
    assert torch.equal(found, plain.generate(tokens(), max_new_tokens=4))


@pytest.mark.parametrize("family", ["vit", "convnext", "plain"])
def test_torch_fx_traces_it(family):
    (plain, ours), x = pair(family), torch.randn(2, 3, 32, 32)
    assert_same(torch.fx.symbolic_trace(ours.eval())(x), plain.eval()(x))
    if family == "vit":
        nodes = ["blocks.0.attn.qkv", "blocks.1.add"]
        assert_same(*(create_feature_extractor(model, nodes)(x) for model in (ours, plain)))


def test_explain_leads_with_what_costs_time():
    model = ws.optimize(build("llama", num_hidden_layers=9))
    model = with_lora(model, "q_proj", "lm_head", use_dora=True)
    report = ws.explain(model)
    first, adapters, loss, *rest = str(report).splitlines()
    assert first == "What costs time:" and "q_proj` and 9 more" in adapters and len(rest) < 16
    assert "whole logits: the output head" in loss
    assert not any("lora_" in name for name in (*report.left, *report.replaced))
    del model.base_model.model.model.norm.forward
    assert "taken our `forward` out" in ws.explain(model).left["base_model.model.model.norm"].reason


def test_replicas_for_data_parallel_use_their_own_weights():
    layer = ws.optimize(nn.Linear(3, 2, bias=False))
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(2, 3), None
    assert not replica(torch.ones(3)).any() and layer(torch.ones(3)).all()


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "vit", "convnext", "plain"])
def test_it_compiles_whole(family, any_device):
    torch.compiler.reset()
    plain, ours = pair(family, any_device)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same(results(ours), results(plain))


@pytest.mark.parametrize("family", ["llama", "vit"])
@pytest.mark.parametrize("quantised", [False, True])
def test_it_exports(family, quantised):
    model = ws.optimize(build(family).eval())
    if quantised:
        ws.quantize_model(model)
    given = (tokens(),) if family == "llama" else (torch.randn(2, 3, 32, 32),)
    options = {"use_cache": False} if family == "llama" else {}
    exported = torch.export.export(model, given, options)
    assert "warpsmith" in str(exported.graph)
    assert_same(exported.module()(*given, **options)[0], model(*given, **options)[0])


def test_inductor_compiles_it(any_device):
    torch.compiler.reset()
    plain, ours = pair("llama", any_device, num_hidden_layers=1)
    ours.compile(fullgraph=True)
    assert_same(results(ours), results(plain))


@each_family
def test_hooks_on_any_module_see_what_they_saw(family):
    plain, ours = pair(family)
    for name, _ in plain.named_modules():
        seen = [], []
        for model, outputs in zip((plain, ours), seen, strict=True):

            def note(module, arguments, output, outputs=outputs):
                first = output[0] if isinstance(output, tuple) else output
                outputs.append(first.clone() if isinstance(first, torch.Tensor) else None)

            with model.get_submodule(name).register_forward_hook(note), torch.no_grad():
                run(model)
        assert_same(seen[1], seen[0])


@pytest.mark.parametrize("family", [*CAUSAL, "bert"])
def test_padding_and_hidden_states(family, device):
    batch = padded_left(tokens(device=device), 0, 4, 9)
    shown = batch["attention_mask"].bool()
    plain, ours = (m.eval()(**batch, output_hidden_states=True) for m in pair(family, device))
    assert_same([x[shown] for x in ours.hidden_states], [x[shown] for x in plain.hidden_states])


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_the_models_own_generate(family, device, options):
    batch = padded_left(tokens(device=device), 0, 4, 9)
    options = {**options, "max_new_tokens": 6, "disable_compile": True}
    plain, ours = (model.eval().generate(**batch, **options) for model in pair(family, device))
    assert torch.equal(ours, plain)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"hidden_act": "mish", "attention_dropout": 0.3}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "resid_pdrop": 0.2}),
        ("gpt2", {"add_cross_attention": True, "activation_function": "relu"}),
        ("bert", {"chunk_size_feed_forward": 1}),
        ("bert", {"is_decoder": False, "hidden_dropout_prob": 0.2}),
        ("vit", {"init_values": 0.1, "qk_norm": True, "drop_path_rate": 0.5}),
        ("vit", {"dynamic_img_size": True, "scale_mlp_norm": True, "proj_drop_rate": 0.2}),
        ("convnext", {"use_grn": True, "ls_init_value": None}),
        ("convnext", {"conv_mlp": True}),
        ("convnext", {"drop_path_rate": 0.5, "output_stride": 8}),
    ],
)
def test_a_familys_options(family, options):
    found = []
    for model in pair(family, **options):
        torch.manual_seed(5)
        found.append(results(model))
    assert_same(*found)


def test_convnexts_scale_is_folded_into_the_weight_for_large_batches(device, monkeypatch):
    monkeypatch.setattr(residuals, "_LEAST_ELEMENTS_TO_FOLD", 0)
    plain, ours = pair("convnext", device)
    assert_same(results(ours), results(plain))


def test_eager_attention_is_fused_unless_its_weights_are_asked_for():
    plain = build("llama").eval()
    plain.set_attn_implementation("eager")
    ours = ws.optimize(copy.deepcopy(plain))
    assert "scaled_dot_product_attention" in ops_of(ours)
    assert_same(*(m(tokens(), output_attentions=True).attentions for m in (ours, plain)))


def test_only_known_meanings_are_replaced():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(2, 2), nn.Linear(2, 2), nn.Conv2d(8, 8, 3))
    model[1].forward = own = torch.neg
    with pytest.warns(UserWarning, match="replaced nothing in this Sequential"):
        ws.optimize(model)
    text = str(ws.explain(model))
    assert "Doubled (0): its `forward` " in text and "something else has replaced" in text
    assert "cuDNN is faster" in text and ws.restore(model)[1].forward is own


def test_an_unknown_release_of_a_library_is_left(monkeypatch):
    plain, model = build("llama"), build("llama")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    report = ws.explain(ws.optimize(model))
    assert {entry.type for entry in report.replaced.values()} == {"Linear"}
    assert "transformers is at version 4.57.1" in report.left["model.norm"].reason
    assert_same(results(model), results(plain))
    with ws.backend("native"), pytest.raises(ws.UnsupportedError, match=r"only 5\.x is known"):
        ws.generate(model, tokens())


def test_what_is_no_model_is_refused():
    for function in (ws.optimize, ws.restore, ws.quantize_model, ws.generate):
        with pytest.raises(TypeError, match="`model` is of type str"):
            function("gpt2")


def test_saving_and_signatures_stay(tmp_path):
    plain, ours = pair("llama")
    assert inspect.signature(ours.forward) == inspect.signature(plain.forward)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(run(loaded)[0], run(plain)[0])


@pytest.mark.parametrize("order", ["before", "after"])
def test_layers_split_across_devices(any_device, order, tmp_path):
    """One layer waits on the CPU or on disk, behind accelerate's hooks."""
    plain = build("qwen2", any_device).eval()
    model = copy.deepcopy(plain)
    main, spare = (0, "cpu") if any_device == "cuda" else ("cpu", "disk")
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    if order == "before":
        ws.optimize(model)
    dispatch_model(
        model, dict.fromkeys(parts, main) | {"model.layers.1": spare}, offload_dir=tmp_path
    )
    ws.optimize(model)
    ids = tokens(device=any_device)
    with ws.record() as calls, torch.no_grad():
        assert_same(model(ids).logits, plain(ids).logits)
    assert [call.op for call in calls].count("rope") == 2
    assert torch.equal(
        ws.generate(model, ids, max_new_tokens=3), plain.generate(ids, max_new_tokens=3)
    )
    hooks.remove_hook_from_submodules(ws.restore(model))
    assert not ws.explain(model).replaced


def test_plain_models_import_no_other_library():
    run_python("""
        import sys, torch, warpsmith as ws
        ws.quantize_model(ws.optimize(torch.nn.Sequential(torch.nn.Linear(8, 8))))(torch.ones(8))
        assert not {"transformers", "timm", "safetensors"} & set(sys.modules)
    """)
