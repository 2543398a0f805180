"""The modules stand in for PyTorch's."""

import pytest
import torch

import warpsmith as ws
from support import assert_close, gradients


@pytest.mark.parametrize(
    ("name", "op", "arguments", "options"),
    [
        ("RMSNorm", "rms_norm", [16], {}),
        ("RMSNorm", "rms_norm", [(5, 16)], {"eps": 0.5, "elementwise_affine": False}),
        ("LayerNorm", "layer_norm", [16], {"eps": 0.5}),
        ("LayerNorm", "layer_norm", [(5, 16)], {"bias": False}),
        ("Linear", "linear", [16, 24], {}),
        ("Linear", "linear", [16, 24], {"bias": False}),
        ("CrossEntropyLoss", "cross_entropy", [], {"reduction": "none"}),
        (
            "CrossEntropyLoss",
            "cross_entropy",
            [torch.ones(5)],
            {"ignore_index": 1, "label_smoothing": 0.1},
        ),
    ],
)
def test_a_module_takes_pytorchs_state_and_gives_its_results(device, name, op, arguments, options):
    ours, theirs = (getattr(nn, name)(*arguments, **options).to(device) for nn in (ws.nn, torch.nn))
    ours.load_state_dict({key: torch.rand_like(x) for key, x in theirs.state_dict().items()})
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 5, 16, device=device, requires_grad=True)
    inputs = [x, torch.randint(5, (3, 16), device=device)] if "Loss" in name else [x]

    with ws.record() as calls:
        found = ours(*inputs)
    expected = theirs(*inputs)
    assert [call.op for call in calls] == [op]
    assert isinstance(ours, type(theirs))
    assert_close(found, expected)
    assert_close(
        gradients(found, [x, *ours.parameters()]), gradients(expected, [x, *theirs.parameters()])
    )


@pytest.mark.parametrize("kind", [ws.nn.Linear, ws.nn.RMSNorm, ws.nn.LayerNorm])
def test_a_model_of_stand_ins_can_be_restored(kind):
    layer, x = kind(4, 4), torch.randn(2, 4)
    model = torch.nn.Sequential(layer)
    assert torch.equal(ws.restore(ws.optimize(model))(x), layer(x))
