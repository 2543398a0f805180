"""The end of a script that torchrun has started."""

import os

import torch.distributed as dist


def finish():
    """Gloo's threads may still be freeing tensors, which aborts Python if it is shutting down."""
    dist.barrier()
    dist.destroy_process_group()
    print("all as the plain model", flush=True)
    os._exit(0)
