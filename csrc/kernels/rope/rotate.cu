// A thread takes two packs that hold both members of their pairs, so it needs no other thread.
//
// It reads their cosines and sines once and uses them for several heads: for one head, the tables
// would be twice the traffic of the data. Threads follow the queries' order in memory, whether that
// is [B, H, S, D] or [B, S, H, D]. Memory bandwidth bounds it.
#include "device/grid.cuh"
#include "device/pack.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "kernels/rope/rope.h"
#include "kernels/runtime/dispatch.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::rope {

template <class T>
WS_DEVICE T* start_of(const Strided& tensor, const Job& job) {
  return static_cast<T*>(tensor.data) + job.batch * tensor.batch + job.token * tensor.token +
         job.head * tensor.head;
}

// A unit's 2 N values side by side.
template <class T, int N>
WS_DEVICE void read_table(const Strided& table, const Job& job, float (&values)[2 * N]) {
  constexpr int kWidth = smaller(N, kVectorWidth<T>);
  const T* row = start_of<T>(table, job);
#pragma unroll
  for (int i = 0; i < 2 * N; i += kWidth) {
    const int position = (i < N ? job.unit.first : job.unit.second) + i % N;
    widen(load_pack<kWidth>(row + position * (N > 1 ? 1 : table.step)),
          reinterpret_cast<float (&)[kWidth]>(values[i]));
  }
}

// Each pair (a, b) becomes (a cos - b sin, b cos + a sin), each member with its own table entries.
// The pair's members are `Gap` apart.
template <int Gap, int Count>
WS_DEVICE void rotate_pairs(float (&x)[Count], const float (&cos)[Count], const float (&sin)[Count],
                            bool transposed) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i / Gap % 2 == 1) continue;
    const int j = i + Gap;
    const float a = x[i];
    x[i] = fmaf(a, cos[i], x[j] * (transposed ? sin[j] : -sin[i]));
    x[j] = fmaf(x[j], cos[j], a * (transposed ? -sin[i] : sin[j]));
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ Problem problem) {
  const Job job = problem.job(thread_in_grid(), N);
  const Strided& from = problem.inputs[job.tensor];
  const Strided& to = problem.outputs[job.tensor];
  const int heads = smaller<int64_t>(problem.heads[job.tensor] - job.head, kHeadsPerThread);
  const int positions[2] = {job.unit.first, job.unit.second};
  ptx::await_previous_grid();
  if (thread_in_grid() >= problem.jobs) return;

  Pack<T, N> packs[kHeadsPerThread][2];
#pragma unroll
  for (int head = 0; head < kHeadsPerThread; ++head) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const T* source =
          start_of<T>(from, job) + head * from.head + positions[i] * (N > 1 ? 1 : from.step);
      if (head < heads && positions[i] < problem.width) packs[head][i] = load_pack<N>(source);
    }
  }
  float tables[2][2 * N];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (!job.unit.rotates) break;
    if (sizeof(T) == sizeof(float) || problem.float32_tables) {
      read_table<float, N>(problem.tables[i], job, tables[i]);
    } else {
      read_table<T, N>(problem.tables[i], job, tables[i]);
    }
  }

#pragma unroll
  for (int head = 0; head < kHeadsPerThread; ++head) {
    if (head >= heads) break;
    if (job.unit.rotates) {
      float x[2][N];
      auto& both = reinterpret_cast<float (&)[2 * N]>(x);
#pragma unroll
      for (int i = 0; i < 2; ++i) widen(packs[head][i], x[i]);
      if (problem.interleaved) {
        rotate_pairs<1>(both, tables[0], tables[1], problem.transposed);
      } else {
        rotate_pairs<N>(both, tables[0], tables[1], problem.transposed);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) packs[head][i] = narrow<T>(x[i]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      T* target = start_of<T>(to, job) + head * to.head + positions[i] * (N > 1 ? 1 : to.step);
      if (positions[i] < problem.width) store_pack(target, packs[head][i]);
    }
  }
}

Status launch(const Plan& plan, void* /*workspace*/, Stream stream) {
  const LaunchShape shape{ceil_div(plan.problem.jobs, kThreads), kThreads};
  return dispatch_floating(plan.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int kWhole = kVectorWidth<T>;
    const auto kernel = plan.pack_width == kWhole ? rotate<T, kWhole>
                        : plan.pack_width == 4    ? rotate<T, 4>
                        : plan.pack_width == 2    ? rotate<T, 2>
                                                  : rotate<T, 1>;
    return launch_kernel("rope::rotate", kernel, shape.starting_early(), stream, plan.problem);
  });
}

}  // namespace warpsmith::rope
