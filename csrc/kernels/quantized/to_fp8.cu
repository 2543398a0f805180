// Rounds to fp8 in one pass over memory, which bounds it.
//
// `rows` gives a block one row, which it holds in registers, and reads again only beyond 16,384
// columns. `tiles` gives each thread 8 x 8 elements of a tile. That is 8 bytes of each of its
// rows, and also of each row of the transposed copy, so no element passes through shared memory.
#include "kernels/quantized/to_fp8.h"

#include "device/activations.cuh"
#include "device/block.cuh"
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/fp8.cuh"
#include "device/reducers.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::to_fp8 {

WS_DEVICE float scale_for(float largest) {
  return fmaxf(largest * (1.0F / 448), 0x1p-126F);
}

WS_DEVICE uint2 codes_of(const float (&values)[8], float inverse) {
  const auto four = [&](int i) {
    return ptx::round_to_e4m3(values[i] * inverse, values[i + 1] * inverse) |
           ptx::round_to_e4m3(values[i + 2] * inverse, values[i + 3] * inverse) << 16;
  };
  return {four(0), four(4)};
}

// It passes over NaN, which stays NaN as a code.
struct Largest {
  using State = float;
  static WS_DEVICE float identity() { return 0; }
  static WS_DEVICE float merge(float a, float b) { return fmaxf(a, b); }
};

template <class T>
__global__ void __launch_bounds__(512) rows(const __grid_constant__ Plan plan) {
  const T* input = static_cast<const T*>(plan.inputs[0]) + blockIdx.x * plan.pitches[0];
  const auto* gains = static_cast<const T*>(plan.norm.weight);
  const int padded = round_up(plan.columns, kRowMultiple);
  float inverse_rms = 0;
  // A thread takes 16 columns at a time, and all lanes of a warp take every turn.
  using Sixteen = Pack<T>[2];
  const auto column_of = [](int turn) -> int { return (turn * blockDim.x + threadIdx.x) * 16; };
  const auto load = [&](int k, Sixteen& packs) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      packs[i] = k + 8 * i < plan.columns ? load_pack<8>(input + k + 8 * i) : Pack<T>{};
  };
  ptx::await_previous_grid();
  Sixteen held[kHeldTurns];
#pragma unroll
  for (int turn = 0; turn < kHeldTurns; ++turn) load(column_of(turn), held[turn]);

  const auto each = [&](bool normalised, auto visit) {
    const auto take = [&](int k, const Sixteen& packs) {
      float values[2][8];
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        widen(packs[i], values[i]);
        if (normalised && k + 8 * i < plan.columns) {
          const Pack<T> gain = load_pack<8>(gains + k + 8 * i);
#pragma unroll
          for (int j = 0; j < 8; ++j)
            values[i][j] = values[i][j] * inverse_rms * (plan.norm.offset + to_float(gain[j]));
        }
#pragma unroll
        for (const float value : values[i]) largest = fmaxf(largest, fabsf(value));
      }
      visit(k, values, largest);
    };
#pragma unroll
    for (int turn = 0; turn < kHeldTurns; ++turn) take(column_of(turn), held[turn]);
#pragma unroll 1
    for (int turn = kHeldTurns; turn * blockDim.x * 16 < padded; ++turn) {
      Sixteen packs;
      load(column_of(turn), packs);
      take(column_of(turn), packs);
    }
  };
  if (gains != nullptr) {
    float squares = 0;
    each(false, [&](int, const auto& values, float) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        squares = fmaf(values[i / 8][i % 8], values[i / 8][i % 8], squares);
    });
    inverse_rms = rsqrtf(block_reduce<Sum>(squares) / plan.columns + plan.norm.eps);
  }
  const bool by_row = plan.target.scaling == Scaling::kRow;
  float of_row = 0;
  if (by_row) {
    each(gains != nullptr,
         [&](int, const auto&, float largest) { of_row = fmaxf(of_row, largest); });
    of_row = block_reduce<Largest>(of_row);
  }
  each(gains != nullptr, [&](int k, const auto& values, float largest) {
    const float scale = scale_for(by_row ? of_row : warp_reduce<Largest>(largest, kRun / 16));
    if (k >= padded) return;
    if (by_row ? k == 0 : k % kRun == 0)
      plan.target.scales[int64_t{k / kRun} * plan.rows + blockIdx.x] = scale;
    const float inverse = 1 / scale;
    const uint2 first = codes_of(values[0], inverse);
    const uint2 second = codes_of(values[1], inverse);
    *reinterpret_cast<uint4*>(plan.target.codes + int64_t{blockIdx.x} * padded + k) = {
        first.x, first.y, second.x, second.y};
  });
}

// A thread's 8 x 8 elements from (row, column) on, rounded to T as a kernel of their own would.
template <class T>
WS_DEVICE void compute_square(const Plan& plan, int row, int column, Pack<T> (&square)[8]) {
  const auto load = [&](int which, Pack<T>(&packs)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const T* line = static_cast<const T*>(plan.inputs[which]) + (row + i) * plan.pitches[which];
      packs[i] =
          row + i < plan.rows && column < plan.columns ? stream_pack(line + column) : Pack<T>{};
    }
  };
  load(0, square);
  if (plan.inputs[1] == nullptr) return;
  const bool is_slope = plan.inputs[2] != nullptr;
  Pack<T> seconds[8];
  Pack<T> thirds[8] = {};
  load(1, seconds);
  if (is_slope) load(2, thirds);
  // Rolled, for the sake of the activations' code. The registers rotate past the first.
#pragma unroll 1
  for (int turn = 0; turn < 8; ++turn) {
    float values[8];
    with_activation<T>(plan.activation, [&](auto activation) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const ValueAndSlope gate = activation.with_slope(to_float(square[0][j]));
        values[j] =
            to_float(seconds[0][j]) * (is_slope ? gate.slope * to_float(thirds[0][j]) : gate.value);
      }
    });
#pragma unroll
    for (int i = 0; i < 7; ++i) {
      square[i] = square[i + 1];
      seconds[i] = seconds[i + 1];
      thirds[i] = thirds[i + 1];
    }
    square[7] = narrow<T>(values);
  }
}

// Writes 8 codes of each of 8 lines, from `along` on. value(line, i) gives an element.
template <class Value>
WS_DEVICE void write_lines(const Target& target, int first, int lines, int along, int length,
                           const float* inverses, Value value) {
  const int padded = round_up(length, kRowMultiple);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = value(i, j);
    if (first + i < lines && along < padded) {
      *reinterpret_cast<uint2*>(target.codes + int64_t{first + i} * padded + along) =
          codes_of(values, inverses[i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(256, 2) tiles(const __grid_constant__ Plan plan) {
  // A warp has 32 rows by 64 columns.
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int own_row = warp / 2 * 32 + lane / 8 * 8;
  const int own_column = warp % 2 * 64 + lane % 8 * 8;
  const int across = ceil_div(plan.columns, kRun);
  const int top = blockIdx.x / across * kRun;
  const int left = blockIdx.x % across * kRun;
  __shared__ float of_rows[2][kRun];
  __shared__ float of_columns[4][kRun];
  __shared__ float inverses[2][kRun];
  ptx::await_previous_grid();

  Pack<T> square[8];
  compute_square(plan, top + own_row, left + own_column, square);
  float in_row[8] = {};
  float in_column[8] = {};
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    const float size = fabsf(to_float(square[i / 8][i % 8]));
    in_row[i / 8] = fmaxf(in_row[i / 8], size);
    in_column[i % 8] = fmaxf(in_column[i % 8], size);
  }
  warp_reduce_each<Largest>(in_row, 8);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    in_column[i] = fmaxf(in_column[i], shuffle_xor(in_column[i], 8));
    in_column[i] = fmaxf(in_column[i], shuffle_xor(in_column[i], 16));
    if (lane % 8 == 0) of_rows[warp % 2][own_row + i] = in_row[i];
    if (lane < 8) of_columns[warp / 2][own_column + i] = in_column[i];
  }
  __syncthreads();

  // Half of the threads find a row's scale, and half a column's.
  const int line = threadIdx.x % kRun;
  const bool is_column = threadIdx.x >= kRun;
  const float of_line = is_column ? fmaxf(fmaxf(of_columns[0][line], of_columns[1][line]),
                                          fmaxf(of_columns[2][line], of_columns[3][line]))
                                  : fmaxf(of_rows[0][line], of_rows[1][line]);
  const float of_block = block_reduce<Largest>(of_line);
  const Target& target = is_column ? plan.transposed : plan.target;
  const float scale = scale_for(target.scaling == Scaling::kBlock ? of_block : of_line);
  inverses[is_column][line] = 1 / scale;
  const int lines = is_column ? plan.columns : plan.rows;
  if (const int own = (is_column ? left : top) + line; target.codes != nullptr && own < lines)
    target.scales[int64_t{(is_column ? top : left) / kRun} * lines + own] = scale;
  __syncthreads();

  write_lines(plan.target, top + own_row, plan.rows, left + own_column, plan.columns,
              inverses[0] + own_row, [&](int i, int j) { return to_float(square[i][j]); });
  if (plan.transposed.codes == nullptr) return;
  write_lines(plan.transposed, left + own_column, plan.columns, top + own_row, plan.rows,
              inverses[1] + own_column, [&](int i, int j) { return to_float(square[j][i]); });
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape = LaunchShape{plan.blocks, plan.threads}.starting_early();
  const bool is_half = plan.dtype == DType::kFloat16;
  if (plan.variant == Variant::kRows)
    return launch_kernel("to_fp8::rows", is_half ? rows<Half> : rows<BFloat16>, shape, stream,
                         plan);
  return launch_kernel("to_fp8::tiles", is_half ? tiles<Half> : tiles<BFloat16>, shape, stream,
                       plan);
}

}  // namespace warpsmith::to_fp8
