import os
import sys

from support import ROOT, run


def test_ddp_and_fsdp2(any_device, tmp_path):
    processes = 2 if any_device == "cpu" else 1
    finished = run(
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"),
        *(ROOT / "tests" / "models" / "distributed.py", any_device, tmp_path),
        PYTHONPATH=os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests")]),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    assert finished.stdout.count("all as the plain model") == processes
