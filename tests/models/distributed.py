"""For torchrun: under DDP and FSDP2, optimised models train as a plain one does alone."""

import sys

import torch
import torch.distributed as dist
from process_group import finish
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import warpsmith as ws
from model_support import assert_same, build, tokens, with_lora


def sharded(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, ids, reads_logits):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        output = model(ids, labels=ids)
        (output.logits.square().mean() if reads_logits else output.loss).backward()
        optimizer.step()
    return [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]


def saves_when_sharded(device, folder):
    def quantised():
        return ws.quantize_model(build("llama", device), group_size=32)

    model, ids = sharded(quantised(), device), tokens(device=device)
    ws.save_quantized(model, folder)
    model.save_pretrained(folder)
    dist.barrier()
    pretrained = type(quantised()).from_pretrained(folder).to(device)
    for loaded in (pretrained, ws.load_quantized(build("llama", device), folder)):
        assert_same(loaded(ids).logits, quantised()(ids).logits)


def steps_when_sharded(device, ids, own):
    def run(model, optimizer, batch, steps=2):
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]

    def prepared(bits, prepare=sharded):
        model = prepare(build("llama", device), device)
        return model, ws.optim.AdamW(model.parameters(), eps=1e-4, max_grad_norm=1, state_bits=bits)

    whole, parts = prepared(None, lambda model, _: model), prepared(None)
    assert_same(run(*parts, own), run(*whole, ids))
    assert_same(parts[1].grad_norm, whole[1].grad_norm)
    for bits in (None, 8):
        first, second = prepared(bits), prepared(bits)
        run(*first, own)
        weights, state = get_state_dict(*first)
        set_state_dict(*second, model_state_dict=weights, optim_state_dict=state)
        assert all(map(torch.equal, run(*second, own, 1), run(*first, own, 1)))


def main(device, folder):
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ids = tokens(4, device=device)
    own = ids.chunk(dist.get_world_size())[dist.get_rank()]
    ways = {
        "DDP": lambda model: DistributedDataParallel(ws.optimize(model)),
        "DDP with a search": lambda model: DistributedDataParallel(
            ws.optimize(model), find_unused_parameters=True
        ),
        "optimised, then sharded": lambda model: sharded(ws.optimize(model), device),
        "sharded, then optimised": lambda model: ws.optimize(sharded(model, device)),
    }
    for family, mlp in (("llama", "gated_linear"), ("qwen3", "gated_linear"), ("qwen3_moe", "moe")):
        for reads_logits in (False, True):
            expected = train(build(family, device), ids, reads_logits)
            for name, prepare in ways.items():
                print(family, name, reads_logits, flush=True)
                with ws.record() as calls:
                    assert_same(train(prepare(build(family, device)), own, reads_logits), expected)
                ran = {call.op for call in calls if call.variant or device == "cpu"}
                assert ran >= {"linear_cross_entropy", mlp, "add_rms_norm"}, ran

    def adapted():
        return with_lora(build("llama", device), "q_proj", "v_proj", "down_proj", "lm_head")

    expected = train(adapted(), ids, False)
    for name, prepare in ways.items():
        print("LoRA", name, flush=True)
        with ws.record() as calls:
            assert_same(train(prepare(adapted()), own, False), expected)
        assert "linear_cross_entropy" in {call.op for call in calls}
    saves_when_sharded(device, folder)
    steps_when_sharded(device, ids, own)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
