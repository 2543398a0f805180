// The Hopper kernel's tile and schedule: every choice is given a time, and the least wins.
#include <limits>

#include "kernels/quantized/shapes.h"

namespace warpsmith::quantized {
namespace {

using matmul::Shares;
using matmul::Tail;

constexpr double kCyclesPerMicrosecond = 1755;
constexpr int kMostSlices = 8;
constexpr int kBandTiles = 16;
// With more, the first stages land later, behind all the others: 2 to 10% of the time on an H200.
constexpr int kMostFewTokenStages = 4;

Tiling tiles_for(const Plan& plan, const WgmmaChoice& choice) {
  const int depth = wgmma_depth(choice.tokens, plan.weights.bits);
  return {kTileOutputs, choice.tokens, 1, 1,
          static_cast<int>(ceil_div(plan.product.problem.k, depth))};
}

int patches_of(const Plan& plan, const Tiling& tiling) {
  return static_cast<int>(tiling.count_patches(1, plan.product.problem.m, plan.product.problem.n));
}

Shares shares_of(const Plan& plan, const WgmmaChoice& choice, const DeviceFacts& facts) {
  const Tiling tiling = tiles_for(plan, choice);
  matmul::Choice tail;
  tail.tail = choice.tail;
  tail.slices = choice.slices;
  return shares_for(tail, patches_of(plan, tiling), tiling.steps, facts.sm_count);
}

// In microseconds.
double estimate(const Plan& plan, const WgmmaChoice& choice, const DeviceFacts& facts) {
  const Shares shares = shares_of(plan, choice, facts);
  const Tiling tiling = tiles_for(plan, choice);
  const int chunks = wgmma_depth(choice.tokens, plan.weights.bits) / kChunkDepth;
  // In cycles, fitted on an H200.
  const double chunk = larger(255 + 2.6 * choice.tokens, 110 + 4.2 * choice.tokens);
  const auto waves = static_cast<double>(ceil_div(shares.whole_patches, shares.clusters));
  const double area = choice.tokens / 128.0;
  double time = waves * (tiling.steps * chunks * chunk / kCyclesPerMicrosecond + area);
  if (shares.shared_patches > 0) {
    const auto helpers = static_cast<double>(ceil_div(shares.span, shares.quota) -
                                             int{shares.span % shares.quota == 0});
    time += shares.quota * chunks * chunk / kCyclesPerMicrosecond + area;
    time += 1.15 + 0.71 * (helpers + 1) * area;
    // Most blocks then have parts of two tiles, and blocks at different K share less in L2.
    if (shares.span % shares.quota != 0) time = 1.08 * (time + 1.5);
  }
  return time;
}

}  // namespace

WgmmaChoice fastest_choice(const Plan& plan, const DeviceFacts& facts) {
  WgmmaChoice best;
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](WgmmaChoice choice, Tail tail, int slices) {
    choice.tail = tail;
    choice.slices = slices;
    if (const double time = estimate(plan, choice, facts); time < least) {
      least = time;
      best = choice;
    }
  };
  for (const int tokens : kWgmmaTokens) {
    if (plan.weights.transposed ? tokens != kWgmmaGradientTokens
                                : tokens / 2 >= larger(plan.product.problem.n, 16))
      continue;
    const WgmmaChoice choice{tokens};
    const Tiling tiling = tiles_for(plan, choice);
    const int patches = patches_of(plan, tiling);
    const int resident = facts.sm_count;
    consider(choice, Tail::kWhole, 1);
    const int tail = patches % resident;
    if (tail == 0 || tiling.steps < 2 || int64_t{tiling.steps} * resident > INT32_MAX / 4) continue;
    for (int slices = 2; slices <= std::min({resident / tail, tiling.steps, kMostSlices}); ++slices)
      consider(choice, Tail::kSliced, slices);
    if (tail * kMostSlices >= resident) consider(choice, Tail::kShared, 1);
    if (patches > resident) consider(choice, Tail::kSharedWithWave, 1);
  }
  return best;
}

void plan_wgmma(Plan& plan, const WgmmaChoice& choice, const DeviceFacts& facts) {
  matmul::Plan& product = plan.product;
  matmul::Problem& problem = product.problem;
  Weights& weights = plan.weights;
  plan.tokens = choice.tokens;
  problem.tiling = tiles_for(plan, choice);
  problem.tiling.cover(1, problem.m, problem.n, kBandTiles);
  const Shares shares = shares_of(plan, choice, facts);
  product.schedule = shares.schedule(false);
  product.blocks = shares.clusters;

  weights.depth = wgmma_depth(choice.tokens, weights.bits);
  weights.tile = code_tile(weights.bits, weights.depth, weights.transposed, weights.group_shift);
  matmul::SharedLayout& layout = product.shared;
  layout.a_bytes = 2 * choice.tokens * weights.depth;
  layout.stage_bytes =
      layout.a_bytes + (weights.transposed ? weights.tile.bytes() : weights.tile.code_bytes());
  // The GroupRing has two slots a stage, and one more word keeps its lines in different banks.
  const int word_bytes = 4 << weights.tile.word_shift;
  const int ring_lines = weights.transposed ? 0 : kTileOutputs;
  const int room = facts.shared_bytes_per_block - matmul::kBarrierBytes - 4 * ring_lines;
  const int most = choice.tokens <= kMostFewTokens ? kMostFewTokenStages : matmul::kMostWgmmaStages;
  layout.stages = smaller(room / (layout.stage_bytes + 2 * word_bytes * ring_lines), most);
  weights.word_pitch = weights.transposed ? word_bytes : 2 * layout.stages * word_bytes + 4;
  layout.staging_bytes = ring_lines * weights.word_pitch / kWgmmaConsumerWarps;
  layout.streams_b = problem.tiling.patches_across == 1;
  const matmul::WgmmaShape shape{2, kTileOutputs / 2, choice.tokens, false};
  plan.workspace_bytes = shares.shared_patches > 0 ? product.blocks * shape.fixup_bytes() : 0;
}

}  // namespace warpsmith::quantized
