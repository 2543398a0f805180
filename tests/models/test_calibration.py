import copy

import pytest
import torch
import transformers
from torch import nn

import warpsmith as ws
from model_support import VOCABULARY, build, distance, padded_left, tokens
from warpsmith.models import QuantizedLinear
from warpsmith.ops.quantized import Format
from warpsmith.quantization.calibration import Calibration
from warpsmith.quantization.gptq import quantize_with_hessian

pytestmark = pytest.mark.filterwarnings("ignore:.*of the model's bytes")


def correlated(rows, depth, device="cpu"):
    mixing = torch.randn(depth, depth) * torch.logspace(0, -2, depth)[:, None]
    return (torch.randn(rows, depth) @ mixing).to(device)


def codes_of(model):
    return {name: x for name, x in model.named_buffers() if name.endswith("codes")}


@pytest.mark.parametrize(
    "format",
    [(4, 128, "int"), (4, 24, "int"), (8, 128, "int"), (4, 128, "fp8"), (4, 128, "fp8_block")],
)
def test_it_lowers_the_outputs_error_on_unseen_inputs(format, any_device):
    seen, unseen = correlated(4000, 300, any_device).chunk(2)
    weight = torch.randn(130, 300, device=any_device)
    calibrated = quantize_with_hessian(weight, seen.T @ seen, Format(*format))
    rounded = ws.quantize(weight, *format[:2], scheme=format[2])
    ours, plain = (
        distance(unseen @ x.dequantize().T, unseen @ weight.T) for x in (calibrated, rounded)
    )
    assert ours < 0.6 * plain and calibrated.nbytes == rounded.nbytes


def test_it_is_the_textbook_recurrence():
    """One column at a time, in float64, with the inverse Hessian of the columns that are left."""
    inputs, weight = correlated(900, 200), torch.randn(6, 200)
    hessian = inputs.T @ inputs
    found = quantize_with_hessian(weight, hessian.clone(), Format(4, 200, "int"))
    scale = (found.groups[:, 0] << 16).view(torch.float32)
    zero = (found.groups[:, 0] & -65536).view(torch.float32)
    order, expected = hessian.diagonal().argsort(descending=True), weight.double()
    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(200)
    for i, column in enumerate(order):
        inverse = damped[order[i:]][:, order[i:]].inverse()[0]
        rounded = (expected[:, column] / scale).round().clamp(-zero, 15 - zero) * scale
        expected[:, order[i:]] -= (expected[:, column] - rounded).outer(inverse / inverse[0])
    torch.testing.assert_close(found.dequantize(), expected.float())


@pytest.mark.parametrize(
    "inputs", [torch.zeros(5, 64), torch.ones(1, 64), torch.eye(64)[:9] * 1e15]
)
def test_few_or_dead_inputs_do_no_harm(inputs):
    weight = torch.randn(8, 64)
    found = quantize_with_hessian(weight, inputs.T @ inputs, Format(4, 32, "int"))
    assert distance(found.dequantize(), weight) < 0.2


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 3, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=VOCABULARY, **sizes)
    )


class Dense(nn.Module):
    """Each block reads the outputs of all before it."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        outputs = [x]
        for block in self.blocks:
            outputs.append(block(sum(outputs)).tanh_())
        return outputs[-1]


class Repeating(Dense):
    def forward(self, x):
        for block in (*self.blocks, *self.blocks):
            x = block(x).tanh()
        return x


MODELS = {
    "qwen2": (lambda: build("qwen2", num_hidden_layers=4), lambda: [tokens(4, 30), tokens(2, 9)]),
    "gpt2": (lambda: ws.optimize(build("gpt2")), lambda: [padded_left(tokens(2, 30), 0, 9)]),
    "t5": (t5, lambda: [{"input_ids": tokens(4, 30), "labels": tokens(4, 20)}]),
    "vit": (lambda: build("vit"), lambda: [torch.randn(4, 3, 32, 32)]),
    "plain": (lambda: build("plain"), lambda: [torch.randn(9, 3, 32, 32)]),
    "dense": (Dense, lambda: [torch.randn(40, 16)] * 2),
    "repeating": (Repeating, lambda: [torch.randn(40, 16)]),
}


@pytest.mark.parametrize("name", MODELS)
def test_skipping_finished_blocks_changes_nothing(name, monkeypatch):
    model, batches = (make() for make in MODELS[name])
    modes = [module.training for module in model.train().modules()]
    found = ws.quantize_model(copy.deepcopy(model), calibration=iter(batches))
    assert [module.training for module in found.modules()] == modes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in found.modules())
    monkeypatch.setattr(Calibration, "finish", lambda *_: None)
    expected = ws.quantize_model(copy.deepcopy(model), calibration=batches)
    torch.testing.assert_close(codes_of(found), codes_of(expected), rtol=0, atol=0)
    rounded = codes_of(ws.quantize_model(model))
    assert not any(torch.equal(rounded[key], x) for key, x in codes_of(found).items())


def test_each_batch_passes_through_each_block_twice():
    def calls_with(batches):
        model, calls = build("llama", num_hidden_layers=6), []
        model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        ws.quantize_model(model, calibration=[tokens()] * batches)
        return len(calls)

    assert calls_with(5) - calls_with(4) == 2


def test_padding_does_not_count():
    batch = padded_left(tokens(2, 30), 0, 20)
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 7)}
    found, expected = (ws.quantize_model(build("llama"), calibration=[x]) for x in (batch, other))
    torch.testing.assert_close(codes_of(found), codes_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_come_as_users_have_them(dtype, any_device):
    ids = tokens(3, 40)
    as_dicts = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]
    with torch.inference_mode():
        first, *others = (
            ws.quantize_model(build("llama", any_device, dtype), calibration=given)
            for given in (ids.split(1), ids, list(ids), map(transformers.BatchEncoding, as_dicts))
        )
    for other in others:
        torch.testing.assert_close(codes_of(other), codes_of(first), rtol=0, atol=0)
    assert not any(x.is_inference() for x in codes_of(first).values())


def test_a_layer_that_no_batch_reaches_is_rounded_with_a_warning():
    model = Dense()
    model.spare = nn.Linear(16, 4)
    expected = ws.quantize(model.spare.weight)
    with pytest.warns(UserWarning, match="1 layers such as `spare` got no input"):
        ws.quantize_model(model, calibration=[torch.randn(40, 16)])
    assert torch.equal(model.spare.codes, expected.codes)


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ([], ValueError),
        ("text", TypeError),
        (["text"], TypeError),
        (3, TypeError),
        ([tokens(), tokens() + VOCABULARY], IndexError),
    ],
)
def test_bad_batches_leave_the_model_as_it_was(given, kind):
    model = build("llama").train()
    with pytest.raises(kind, match=r"`calibration`|index out of range"):
        ws.quantize_model(model, calibration=given)
    assert model.training and not any(isinstance(x, QuantizedLinear) for x in model.modules())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
