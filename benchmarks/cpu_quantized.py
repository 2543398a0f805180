"""Times a quantised linear layer against a plain one on the CPU, and prints JSON."""

import copy
import itertools
import json
import statistics
import time

import torch
from torch import nn

import warpsmith as ws


@torch.no_grad()
def ratio(shape: tuple[int, int], rows: int, bits: int, dtype: torch.dtype) -> float:
    """The quantised layer's median time over the plain one's. They take turns."""
    plain = nn.Sequential(nn.Linear(*shape, dtype=dtype))
    layers = ws.quantize_model(copy.deepcopy(plain), bits=bits), plain
    input, times = torch.randn(rows, shape[0], dtype=dtype), ([], [])  # type: ignore[var-annotated]
    for _, (layer, own) in itertools.product(range(15), list(zip(layers, times, strict=True))):
        start = time.perf_counter()
        layer(input)
        own.append(time.perf_counter() - start)
    return round(statistics.median(times[0]) / statistics.median(times[1]), 2)


def main() -> None:
    kinds = itertools.product(((4096, 4096), (576, 1536)), (torch.float32, torch.bfloat16), (4, 8))
    rows = [
        {
            "layer": f"{shape[0]} to {shape[1]}, {str(dtype).removeprefix('torch.')}, {bits} bits",
            "ratios": {count: ratio(shape, count, bits, dtype) for count in (1, 4, 16, 64, 256)},
        }
        for shape, dtype, bits in kinds
    ]
    machine = {"cpu": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()}
    print(json.dumps({**machine, "torch": torch.__version__, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
