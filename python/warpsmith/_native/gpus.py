"""What each GPU can do, by its own account of its clocks and units."""

from typing import Any

import torch

# Operations an SM completes each clock, by compute capability: float32, and dense 16-bit GEMMs on
# the tensor cores. They follow from the rates, clocks and SM counts in NVIDIA's data sheets.
_FLOPS_PER_CLOCK = {
    "7.5": (128, 1024),
    "8.0": (128, 2048),
    "8.6": (256, 1024),
    "8.7": (256, 2048),  # Jetson Orin
    "8.9": (256, 1024),
    "9.0": (256, 4096),
    "10.0": (256, 8192),
    "10.3": (256, 8192),
    "11.0": (256, 8192),  # Jetson Thor
    "12.0": (256, 1024),
    "12.1": (256, 1024),  # GB10
}


def flops_per_clock(capability: str, name: str) -> dict[str, int]:
    """Of one SM, for each unit that is known."""
    rates = dict(zip(("float32", "tensor"), _FLOPS_PER_CLOCK.get(capability, (256,)), strict=False))
    if "GTX" in name:
        rates.pop("tensor", None)
    elif "GeForce" in name and "tensor" in rates:
        rates["tensor"] //= 2  # they accumulate in float32 at half the rate
    return rates


def integrated_bandwidth(capability: str, sms: int) -> float | None:
    """In bytes a second, for a GPU that shares the CPU's memory, whose clock CUDA does not give.

    An Orin with 8 SMs or fewer has half the bus, and some of those a slower clock too.
    """
    orin = 204.8e9 if sms > 8 else 102.4e9
    return {"8.7": orin, "11.0": 273e9, "12.1": 273e9}.get(capability)


def describe_gpu(index: int) -> dict[str, Any]:
    """Sizes are bytes, and the bandwidth is the peak in bytes a second."""
    gpu: Any = torch.cuda.get_device_properties(index)
    capability = f"{gpu.major}.{gpu.minor}"
    by_clock = 2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width // 8
    bandwidth = int(integrated_bandwidth(capability, gpu.multi_processor_count) or by_clock)
    sm_clocks_per_byte = gpu.multi_processor_count * gpu.clock_rate * 1000 / max(bandwidth, 1)
    per_clock = flops_per_clock(capability, gpu.name)
    return {
        "index": index,
        "name": gpu.name,
        "compute_capability": capability,
        "sms": gpu.multi_processor_count,
        "memory": gpu.total_memory,
        "bandwidth": bandwidth,
        "l2_cache": gpu.L2_cache_size,
        "shared_memory_per_block": gpu.shared_memory_per_block_optin,
        "shared_memory_per_sm": gpu.shared_memory_per_multiprocessor,
        "flops_per_byte": {
            unit: round(flops * sm_clocks_per_byte, 1) for unit, flops in per_clock.items()
        },
    }
