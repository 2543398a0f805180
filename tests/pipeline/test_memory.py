import pytest
import torch

import warpsmith as ws


@pytest.mark.parametrize("shape", [7, (), (0, 3), (3, 5)])
def test_both_kinds(shape, any_device, monkeypatch):
    on_gpu = any_device == "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: on_gpu)
    pinned = ws.host_empty(shape, torch.bfloat16)
    assert pinned.is_cpu and pinned.shape == torch.empty(shape).shape
    assert pinned.numel() == 0 or not on_gpu or pinned.is_pinned()

    managed = ws.host_empty(shape, torch.bfloat16, "managed")
    assert (managed.cpu.device.type, managed.gpu.device.type) == ("cpu", any_device)
    managed.cpu.fill_(2)
    managed.prefetch()
    managed.gpu.mul_(3)
    managed.prefetch("cpu")
    if on_gpu:
        torch.cuda.synchronize()
    assert torch.equal(managed.cpu, pinned.fill_(6))


@pytest.mark.gpu
def test_managed_memory_lasts_as_long_as_either_view(monkeypatch):
    freed, free = [], ws.memory._free
    monkeypatch.setattr(ws.memory, "_free", lambda *given: freed.append(free(*given)))
    for kept in range(2):
        view = ws.host_empty(1000, torch.int32, "managed")[kept][5:]
        assert len(freed) == kept and view.fill_(1).sum() == 995
        del view
        assert len(freed) == kept + 1


@pytest.mark.gpu
def test_no_more_managed_memory_than_the_gpu_has_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 2000))
    with pytest.raises(torch.OutOfMemoryError, match="1,001 managed bytes"):
        ws.host_empty(1001, torch.uint8, "managed")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3, torch.uint8, "mapped"), ValueError, "`kind` is 'mapped'"),
        ((3, "uint8"), TypeError, "`dtype` is 'uint8'"),
        (((2, -1), torch.uint8), RuntimeError, r"`shape` is \(2, -1\)"),
        ((2.5, torch.uint8), TypeError, "`shape` is 2.5"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ws.host_empty(*arguments)
