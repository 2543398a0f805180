// Follows a GEMM's plan, block by block.
#pragma once

#include <map>
#include <set>

#include "gpus.h"
#include "kernels/matmul/matmul.h"

namespace warpsmith::matmul {

// Each job, beside the block that takes it.
inline std::vector<std::pair<int, Job>> jobs_of(const Plan& plan) {
  const Tiling& tiling = plan.problem.tiling;
  std::vector<std::pair<int, Job>> jobs;
  for (int block = 0; block < plan.blocks; ++block) {
    if (plan.variant != Variant::kWgmma) {
      jobs.emplace_back(block, tiling.job(block));
      continue;
    }
    JobQueue queue(tiling, plan.schedule, block / tiling.cluster(), block % tiling.cluster());
    while (!queue.empty()) jobs.emplace_back(block, queue.pop());
  }
  return jobs;
}

// Every tile has each step once, and stream-K's helpers are the blocks that its finisher waits for.
inline void expect_covered(const Plan& plan) {
  const Problem& problem = plan.problem;
  const Tiling& tiling = problem.tiling;
  if (plan.variant == Variant::kStreaming) return;  // projection_test.cpp follows its blocks
  std::map<std::array<int, 3>, std::map<int, std::pair<int, Job>>> tiles;
  std::set<int> partials;
  for (const auto& [block, job] : jobs_of(plan)) {
    ASSERT_GT(job.steps, 0);
    ASSERT_TRUE(job.partial < 0 || partials.insert(job.partial).second);
    if (job.row >= problem.m || job.column >= problem.n) continue;
    ASSERT_TRUE((tiles[{job.batch, job.row, job.column}]
                     .emplace(job.first_step, std::pair(block, job))
                     .second));
  }
  ASSERT_EQ(tiles.size(), problem.batches * ceil_div(problem.m, tiling.tile_rows) *
                              ceil_div(problem.n, tiling.tile_columns));
  for (const auto& [corner, parts] : tiles) {
    const auto& [finisher, last] = parts.rbegin()->second;
    int step = 0;
    int back = last.helpers;
    EXPECT_LE(back, kWarpSize);
    for (const auto& [first, part] : parts) {
      ASSERT_EQ(first, step);
      step += part.second.steps;
      if (plan.variant != Variant::kWgmma) continue;
      if (plan.schedule.paired) {
        ASSERT_TRUE(parts.size() == 2 && part.first / 2 == finisher / 2);
      }
      ASSERT_EQ(part.first, finisher - back * tiling.cluster());
      ASSERT_EQ(part.second.partial, back-- > 0 ? part.first : -1);
    }
    ASSERT_EQ(step, tiling.steps);
  }
}

}  // namespace warpsmith::matmul
