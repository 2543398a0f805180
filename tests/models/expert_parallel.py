"""For torchrun: with its experts shared out, an optimised model gives a whole one's results."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from process_group import finish
from transformers.distributed import DistributedConfig

import warpsmith as ws
from model_support import assert_same, build, results, tokens


def ways(processes):
    if not hasattr(DistributedConfig, "ep_size"):
        return [{"tp_size": processes, "enable_expert_parallel": True}]
    common = {"tp_size": processes, "ep_size": processes, "tp_plan": {}}
    return [common | {"ep_implementation": name} for name in ("all_reduce", "all_to_all")]


def whole(tensors):
    return {name: getattr(x, "full_tensor", x.detach)() for name, x in tensors.items()}


def main(device, top):
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    for family in ("qwen3_moe", "gpt_oss"):
        plain, folder = build(family).eval(), Path(top, family)
        plain.save_pretrained(folder)
        dist.barrier()
        for way in ways(dist.get_world_size()):
            print(family, way, flush=True)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, distributed_config=DistributedConfig(**way)
            )
            assert model.model.layers[0].mlp.experts.num_experts == 2
            with ws.record() as calls:
                found = whole(results(ws.optimize(model)))
            assert_same(found, results(plain.to(model.device)))
            assert [call.op for call in calls].count("moe") == 2
            options = {"input_ids": tokens(2, 5, model.device), "max_new_tokens": 4}
            with ws.backend("reference" if device == "cpu" else "auto"), ws.record() as calls:
                assert torch.equal(ws.generate(model, **options), plain.generate(**options))
            # The engine's graphs could not hold the exchange of tokens.
            assert "_sample" not in {call.op for call in calls}
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
