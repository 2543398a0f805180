// Attention between two projections, which wait for it with memory idle. So it does all that it
// can before the newest token exists.
//
// A block takes a piece of one sequence's keys, for one head. While the projection before it runs,
// it copies the first round of them to shared memory. As a rule that is all of them, and one trip
// to L2, for the queries, stands between it and its products. Where a sequence has several pieces,
// the last block to finish merges their results.
//
// Each draft is a sequence of its own. Its block makes the earlier drafts' keys and values again,
// which takes less time than waiting for their blocks.
#include "device/block.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/flag.cuh"
#include "kernels/attention/part.cuh"
#include "kernels/attention/step_heads.cuh"
#include "kernels/attention/step_keys.cuh"
#include "kernels/runtime/launch.h"

namespace warpsmith::attention {

// Whether this block is the last of `count`, and so sees what the others wrote before the call.
WS_DEVICE bool arrives_last(int* arrivals, int count) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && ptx::arrive_at_counter(arrivals, count)) != 0;
}

// The bounds leave half of each SM's registers to a projection.
template <class T, int Width, bool Small, bool Drafts>
__global__ void __launch_bounds__((Width == 256 || Small ? 4 : 8) * kWarpSize, 2)
    step(const __grid_constant__ StepProblem problem, float* partials) {
  using Engine = MmaEngine<T, Width>;
  constexpr StepShape kShape = step_shape(Width, Small);
  constexpr int kKeys = kShape.warp_keys;
  constexpr int kPitch = kShape.partial_pitch();
  using Rows = CachedRows<Engine, kKeys>;
  const int warp = __shfl_sync(kEveryLane, threadIdx.x / kWarpSize, 0);
  const int slot = blockIdx.x / problem.key_heads;
  const int head = blockIdx.x % problem.key_heads;
  const int group = problem.group;
  T* const queries = dynamic_shared<T>();
  const auto tile_of = [&](int owner, int cache) {
    return queries + (kWarpRows + (2 * owner + cache) * kKeys) * Width;
  };

  // The next projection's blocks then queue, and each takes the place of one that leaves.
  ptx::admit_next_grid();
  if (problem.is_stored) ptx::await_previous_grid();
  const Piece piece(problem, slot, kShape.keys());
  if (piece.sequence < 0) return ptx::await_previous_grid();
  const int newest = piece.length - 1;
  int first = piece.begin + warp * kKeys;
  Rows rows(problem, piece, first);
  // The tokens of this step that lie in the piece. Each lane looks after one job: first the group's
  // queries, and then those tokens' keys and values.
  const int asked = Drafts ? problem.earlier[piece.sequence] : 0;
  const int earlier = larger(smaller(asked, smaller(kMostEarlier, piece.sequence)), 0);
  Span fresh{larger(newest - earlier, piece.begin)};
  fresh.length = problem.is_stored ? 0 : larger(piece.end - fresh.start, 0);
  const auto position_of = [&](int job) {
    return Drafts && job >= group ? fresh.start + smaller((job - group) / 2, fresh.length - 1)
                                  : newest;
  };
  const int own_row =
      fresh.length > 0 ? cached_row(problem, piece.sequence, position_of(lane())) : -1;
  if (Drafts ? __any_sync(kEveryLane, own_row < 0) : own_row < 0) fresh.length = 0;
  const HeadRotator<T, Width> rotator(problem, piece.sequence);
  if (first < piece.end) {
#pragma unroll 1
    for (int cache = 0; cache < 2; ++cache)
      rows.fetch(problem, cache, head, tile_of(warp, cache), {fresh.start - first, fresh.length});
  }
  for (int i = threadIdx.x * 8; i < kWarpRows * Width; i += blockDim.x * 8)
    *reinterpret_cast<Pack<T>*>(queries + i) = {};

  // It finds the job's addresses while there is time for it.
  const int jobs = group + 2 * fresh.length;
  const auto role_of = [&](int job) {
    return job < group ? kQuery : static_cast<Role>(kKey + ((job - group) & 1));
  };
  const int own_job = smaller(lane(), jobs - 1);
  const Role own_role = role_of(own_job);
  const bool is_query = own_role == kQuery;
  const int own_cache = larger(own_role - kKey, 0);
  const int token = piece.sequence - (newest - position_of(own_job));
  const int place = position_of(own_job) - piece.begin;
  const int line = is_query ? lane() : place % kKeys;
  const T* const tile = is_query ? queries : tile_of(place / kKeys, own_cache);
  const T* const source = ptx::pinned_global(
      static_cast<const T*>(problem.newest[own_role]) + token * problem.pitches[own_role] +
      (is_query ? (head * group + lane()) * problem.query_pitch : head * problem.head_size));
  const int in_tiles = ptx::pinned(
      is_query || place < kShape.keys() ? static_cast<int>(tile - queries) + line * Width : -1);
  const int swizzle = ptx::pinned(Engine::place(line, 0) % Width);
  T* const in_cache = ptx::pinned_global(cached_head<T>(problem, own_cache, own_row, head));
  T* const tiles = ptx::pinned_shared(queries);
  __syncthreads();
  ptx::await_previous_grid();

  const auto load = [&](int job) {
    if (job >= jobs) return typename HeadRotator<T, Width>::Head();
    return rotator.load(ptx::global_of_lane(source, job));
  };
  const auto tables_of = [&](int job) {
    return rotator.load_tables(newest - position_of(smaller(job, jobs - 1)));
  };
  auto given = load(warp);
  auto tables = tables_of(warp);
#pragma unroll 1
  for (int job = warp; job < jobs; job += kShape.warps) {
    const auto next = load(job + kShape.warps);
    const auto next_tables = Drafts ? tables_of(job + kShape.warps) : tables;
    const int offset = __shfl_sync(kEveryLane, in_tiles, job);
    const int key = __shfl_sync(kEveryLane, swizzle, job);
    const auto result = rotator.rotated(role_of(job), given, tables);
    if (offset >= 0) rotator.store(result, tiles + offset, key);
    if (job >= group) rotator.store(result, ptx::global_of_lane(in_cache, job));
    given = next;
    tables = next_tables;
  }
  __syncthreads();

  const Exponents exponents(problem.scale);
  float output[1][Width / 2] = {};
  OnlineSoftmax softmax;
  bool is_spoiled = piece.length < (Drafts || problem.is_stored ? 0 : 1) || asked != earlier;
  for (; first < piece.end; first += kShape.keys()) {
    is_spoiled = is_spoiled || rows.lacks_page();
    const bool goes_on = first + kShape.keys() < piece.end;
    if (goes_on) rows = Rows(problem, piece, first + kShape.keys());
    // The keys are renewed while the values are used, and the other way round.
    const auto renew = [&](int cache) {
      __syncwarp();
      goes_on ? rows.fetch(problem, cache, head, tile_of(warp, cache)) : ptx::commit_copies();
    };
    ptx::wait_for_copy_groups<1>();
    __syncwarp();
    float scores[1][kKeys / 2];
    Engine::template multiply<Width == 64 || Drafts ? 2 : 4>(scores, queries, tile_of(warp, 0));
    renew(0);
    cap_scores<T>(scores[0], problem.cap);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (first + lane_column() + column_of(i) >= piece.end) scores[0][i] = minus_infinity();
    }
    float corrections[2];
    const bool has_output = first >= piece.begin + kShape.keys();
    if (softmax.weigh(scores[0], exponents, corrections) && has_output)
      scale_rows(output[0], corrections);
    ptx::wait_for_copy_groups<1>();
    __syncwarp();
    Engine::accumulate(output, scores, tile_of(warp, 1));
    renew(1);
  }

  // Each warp leaves its results where its keys were.
  const auto results_of = [&](int owner) { return reinterpret_cast<float*>(tile_of(owner, 0)); };
  softmax.finish(is_spoiled);
  if (slot == piece.first_slot && warp == 0) {
    const auto head_of = [&](int half) {
      return head * group + smaller(lane_row(half), group - 1);
    };
    softmax.add_sinks(problem.sinks, {head_of(0), head_of(1)}, exponents, output[0]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (lane_row(half) < group)
      softmax.leave_partial(output[0], half, results_of(warp) + lane_row(half) * kPitch, Width);
  }
  __syncthreads();

  using Merged = Part<Width / kWarpSize>;
  const auto partial_of = [&](int of_slot, int row) {
    return partials + ((of_slot * problem.key_heads + head) * group + row) * kPitch;
  };
  const auto finish = [&](Merged& part, int row) {
    if (const T* gate = static_cast<const T*>(problem.gate)) {
      gate += piece.sequence * problem.pitches[kQuery] + (head * group + row) * problem.query_pitch;
      part.gate_by(gate, problem.head_size);
    }
    const int64_t query = (piece.sequence * problem.key_heads + head) * group + row;
    part.store(static_cast<T*>(problem.output) + query * problem.head_size, problem.head_size);
  };
  for (int row = warp; row < group; row += kShape.warps) {
    Merged part;
    part.template absorb<kShape.warps>(results_of(0) + row * kPitch, results_of(1) - results_of(0),
                                       kShape.warps, exponents);
    piece.count == 1 ? finish(part, row) : part.write(partial_of(slot, row));
  }
  int* const arrivals = problem.arrivals + piece.sequence * problem.key_heads + head;
  if (piece.count == 1 || !arrives_last(arrivals, piece.count)) return;
  for (int row = warp; row < group; row += kShape.warps) {
    Merged part;
    const float* parts = partial_of(piece.first_slot, row);
    const int64_t pitch = partial_of(1, 0) - partial_of(0, 0);
    piece.count <= 4 ? part.template absorb<4>(parts, pitch, piece.count, exponents)
                     : part.absorb(parts, pitch, piece.count, exponents);
    finish(part, row);
  }
}

__global__ void clear_arrivals(int* arrivals, int count) {
  ptx::admit_next_grid();
  ptx::await_previous_grid();
  for (int i = threadIdx.x; i < count; i += blockDim.x) arrivals[i] = 0;
}

template <class T, bool Small, bool Drafts = false>
auto step_for(int width) {
  return width == 64    ? step<T, 64, Small, Drafts>
         : width == 128 ? step<T, 128, Small, Drafts>
                        : step<T, 256, Small, Drafts>;
}

template <class T>
auto step_for(const StepPlan& plan, int width) {
  if (plan.problem.earlier != nullptr) return step_for<T, false, true>(width);
  return plan.is_small ? step_for<T, true>(width) : step_for<T, false>(width);
}

Status launch(const StepPlan& plan, void* workspace, Stream stream) {
  const StepShape tiles = step_shape(plan.problem.head_size, plan.is_small);
  const LaunchShape shape{plan.blocks, tiles.warps * kWarpSize, tiles.shared_bytes()};
  const auto kernel = plan.dtype == DType::kFloat16 ? step_for<Half>(plan, tiles.width)
                                                    : step_for<BFloat16>(plan, tiles.width);
  StepProblem problem = plan.problem;
  if (problem.arrivals == nullptr && plan.workspace_bytes > 0) {
    const int count = problem.sequences * problem.key_heads;
    problem.arrivals = static_cast<int*>(workspace) + plan.workspace_bytes / sizeof(int) - count;
    WS_RETURN_IF_FAILED(launch_kernel("attention::clear_arrivals", clear_arrivals,
                                      LaunchShape{1, kWarpSize}.in_chain(), stream,
                                      problem.arrivals, count));
  }
  return launch_kernel("attention::step", kernel, shape.in_chain(), stream, problem,
                       static_cast<float*>(workspace));
}

}  // namespace warpsmith::attention
