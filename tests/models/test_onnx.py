"""Exports are standard ONNX, and onnxruntime gives the same results."""

import sys

import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from torch import nn

import warpsmith as ws
from model_support import build, tokens
from support import ROOT, TENSOR_SPECS, examples_in, run, typical_sample

pytestmark = pytest.mark.xdist_group("onnx")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(model, inputs, **options):
    """A function that runs the export in onnxruntime."""
    graph = torch.onnx.export(model.eval(), tuple(inputs), verbose=False, **options).model_proto
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} <= {""} and not graph.functions
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return lambda *tensors: [
        torch.from_numpy(result)
        for result in session.run(None, dict(zip(names, (x.numpy() for x in tensors), strict=True)))
    ]


BATCH = torch.export.Dim.DYNAMIC


@torch.no_grad()
def test_an_optimised_vit_at_another_batch_size():
    model = timm.create_model("vit_tiny_patch16_224", depth=2).eval()
    images = torch.randn(3, 3, 224, 224)
    expected = model(images)
    session = exported(ws.optimize(model), [images[:2]], dynamic_shapes=[{0: BATCH}])
    torch.testing.assert_close(session(images)[0], expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_an_optimised_mixture_of_experts():
    model, ids = build("qwen3_moe").eval(), tokens()
    expected = model(ids).logits
    wrapper = Calling(lambda ids: model(ids, use_cache=False).logits)
    wrapper.model = ws.optimize(model)
    torch.testing.assert_close(exported(wrapper, [ids])(ids)[0], expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_an_optimised_bert_with_padding_at_another_length():
    config = transformers.BertConfig(
        hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128
    )
    model = transformers.BertModel(config).eval()
    tokens, mask = torch.randint(1000, (3, 12)), torch.ones(3, 12, dtype=torch.int64)
    mask[1, 5:] = 0
    expected = model(tokens, mask).last_hidden_state
    sizes = [{0: BATCH, 1: BATCH}] * 2
    session = exported(
        ws.optimize(model), [x[:2, :9].clone() for x in (tokens, mask)], dynamic_shapes=sizes
    )
    torch.testing.assert_close(session(tokens, mask)[0], expected, rtol=1e-4, atol=1e-4)


CAMERA = ws.image.Camera([[90, 0, 64], [0, 90, 48], [0, 0, 1]], [-0.2, 0.05, 0.001, 0.002])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((96, 128, 3), {"size": 40, "crop": 32, "mean": 0.5, "std": 0.25}),
        ((96, 128, 3), {"size": 48, "letterbox": 114, "source": "bgr", "mode": "bicubic"}),
        ((96, 128, 3), {"size": (32, 40), "camera": CAMERA}),
        ((144, 128), {"size": (32, 40), "source": "nv12", "antialias": False}),
    ],
)
def test_preprocess(shape, options):
    frames = torch.randint(256, (2, *shape), dtype=torch.uint8)
    model = Calling(lambda x: ws.image.preprocess(x, **options))
    level = 1 / 255 / options.get("std", 1)
    torch.testing.assert_close(
        exported(model, [frames])(frames)[0], model(frames), rtol=0, atol=1.01 * level
    )


# An export has no way to write to the caches, and its packed sequences would need a whole mask.
CACHED_OR_PACKED = {"append_kv", "paged_attention", "varlen_attention"}
CACHED_OR_PACKED |= {"causal_conv1d_step", "gated_delta_rule", "gated_delta_step"}


@pytest.mark.parametrize("name", [name for name in TENSOR_SPECS if name not in CACHED_OR_PACKED])
@torch.no_grad()
def test_each_op(name):
    spec = TENSOR_SPECS[name]
    sample = typical_sample(spec)
    inputs = sample.suited(spec.suited([torch.randn(shape) for shape in sample.shapes]))
    model = Calling(spec.ours(sample))
    found, expected = exported(model, inputs)(*inputs), model(*inputs)
    expected = expected if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-4)


def test_the_example(tmp_path):
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as failure:
        pytest.skip(f"needs the model's weights: {failure}")
    path = tmp_path / "camera.onnx"
    printed = run(sys.executable, ROOT / "examples/export_onnx.py", path).stdout
    assert float(printed.split()[-1].rstrip(".")) < 1e-3
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


def test_the_example_that_opens_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in("docs/exporting.md")[0], {})
    assert {node.domain for node in onnx.load("vit.onnx").graph.node} == {""}


@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_a_quantised_model(bits):
    layers = torch.nn.Linear(256, 128), torch.nn.GELU(), torch.nn.Linear(128, 128)
    model = ws.quantize_model(torch.nn.Sequential(*layers).eval(), bits=bits)
    x = torch.randn(3, 256)
    assert model[0].quantized.bits == bits
    torch.testing.assert_close(exported(model, [x])(x)[0], model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_layer_with_act_order_and_float16_scales():
    model = ws.load_model(ROOT / "tests/models/checkpoints/gptq_act_order", device="cpu")
    mlp, x = model.model.layers[0].mlp.float(), torch.randn(3, 64)
    torch.testing.assert_close(exported(mlp, [x])(x)[0], mlp(x), rtol=1e-4, atol=1e-4)
