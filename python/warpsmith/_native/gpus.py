"""What each GPU can do, by its own account of its clocks and units."""

from typing import Any

import torch

# Operations an SM completes each clock, by compute capability: float32, and dense 16-bit products
# on the tensor cores (half that on GeForce cards, which accumulate in float32 at half rate).
_FLOPS_PER_CLOCK = {
    "7.5": (128, 1024),
    "8.0": (128, 2048),
    "8.6": (256, 1024),
    "8.9": (256, 1024),
    "9.0": (256, 4096),
    "10.0": (256, 8192),
}


def describe_gpu(index: int) -> dict[str, Any]:
    """Sizes are bytes, and the bandwidth is the peak in bytes a second."""
    gpu: Any = torch.cuda.get_device_properties(index)
    capability = f"{gpu.major}.{gpu.minor}"
    bandwidth = 2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width // 8
    sm_clocks_per_byte = gpu.multi_processor_count * gpu.clock_rate * 1000 / max(bandwidth, 1)
    per_clock = dict(
        zip(("float32", "tensor"), _FLOPS_PER_CLOCK.get(capability, (256,)), strict=False)
    )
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
