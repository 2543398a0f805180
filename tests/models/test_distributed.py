import os
import sys

import pytest
import torch

from support import ROOT, run


def assert_passes(script, processes, device, folder):
    finished = run(
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"),
        *(ROOT / "tests" / "models" / script, device, folder),
        PYTHONPATH=os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests")]),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    )
    assert finished.stdout.count("all as the plain model") == processes


def test_ddp_and_fsdp2(any_device, tmp_path):
    assert_passes("distributed.py", 2 if any_device == "cpu" else 1, any_device, tmp_path)


def test_expert_parallelism(any_device, tmp_path):
    if any_device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_passes("expert_parallel.py", 2, any_device, tmp_path)
