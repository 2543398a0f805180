"""A fused activation, relu(gate)² * up, from the idea to a checked and tuned op.

Then profile it: warpsmith profile --kernel relu2 -- python fused_activation.py --once
"""

import sys

import torch
from torch import Tensor

from warpsmith import bench, jit, testing


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return gate.relu().square() * up


# 1. The idea, as an expression. This is a full op already.
quick = jit.elementwise("relu(gate) ** 2 * up", inputs=("gate", "up"), name="relu2_quick")

# 2. By hand, which is the way on to kernels that no expression can say.
SOURCE = r"""
#include "device/grid.cuh"
#include "device/pack.cuh"
using namespace warpsmith;

template <int N, class T>
__device__ void relu2_from(const T* gate, const T* up, T* out) {
  float gates[N], ups[N];
  widen(load_pack<N>(gate), gates);
  widen(load_pack<N>(up), ups);
#pragma unroll
  for (int i = 0; i < N; ++i) ups[i] *= gates[i] < 0 ? 0 : gates[i] * gates[i];
  store_pack(out, narrow<T>(ups));
}

// A thread takes WIDTH neighbours with one load.
template <class T>
__global__ void relu2(const T* gate, const T* up, T* out, int64_t count) {
  const int64_t first = thread_in_grid() * WIDTH;
  if (first + WIDTH <= count) return relu2_from<WIDTH>(gate + first, up + first, out + first);
  for (int64_t i = first; i < count; ++i) relu2_from<1>(gate + i, up + i, out + i);
}
"""
C_TYPES = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
KERNELS = {
    dtype: jit.kernel(SOURCE, f"relu2<{name}>", constants={"WIDTH": 16 // dtype.itemsize})
    for dtype, name in C_TYPES.items()
}


def launch(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = (tensor.contiguous() for tensor in torch.broadcast_tensors(gate, up))
    out = torch.empty_like(gate)
    KERNELS[out.dtype](gate, up, out, out.numel(), grid=-(-out.nbytes // (256 * 16)), block=256)
    return out


by_hand = jit.op("relu2", launch, reference=reference)


def check(device: str) -> None:
    """3. Is it right, for every tensor that someone may pass?"""
    gate, up = torch.randn(2, 8, 96, device=device)
    for op in (quick, by_hand):
        print(op, testing.check(op, reference, gate, up, strict=True), sep="\n", end="\n\n")


def tune(gate: Tensor, up: Tensor) -> None:
    """4. Which launch is fastest, and how does it stand against PyTorch?"""
    count = gate.numel()
    tuning = jit.tune(
        KERNELS[gate.dtype],
        (gate, up, torch.empty_like(gate), count),
        grid=lambda block, **constants: -(-count // (block * constants["WIDTH"])),
        block=[128, 256, 512],
        constants={"WIDTH": [1, 2, 8]},
    )
    print(tuning, f"best: {tuning.best}", sep="\n", end="\n\n")
    contenders = {
        "by hand": lambda: by_hand(gate, up),
        "expression": lambda: quick(gate, up),
        "PyTorch": lambda: reference(gate, up),
    }
    for name, timing in bench.measure(contenders, bytes=3 * gate.nbytes).items():
        print(f"{name:<12}{timing.microseconds:8.1f} µs{timing.gigabytes_per_second:8.0f} GB/s")


def main() -> None:
    if not torch.cuda.is_available():
        print("The kernels compile. There is no GPU, so this checks their fallback.\n")
        check("cpu")
        return
    gate, up = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    if "--once" in sys.argv:
        by_hand(gate, up)
    else:
        check("cuda")
        tune(gate, up)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
