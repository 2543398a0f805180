// The log-probability of each row's target and the entropy of the row, and their gradient.
//
// Both are 0 for a row that is ignored, and NaN if its target is no class. Sums are float32, and
// the same on every run.
#pragma once

#include "kernels/cross_entropy/cross_entropy.h"

namespace warpsmith::cross_entropy {

enum class LogProbVariant : uint8_t { kBlock };
inline constexpr VariantNames<LogProbVariant, 1> kLogProbVariants{{"block"}};

// What the forward pass keeps of a row's mapped logits. The last two are for a trainer's metrics.
struct RowSummary {
  float max;
  float sum;            // of exp(logit - max)
  float mean_distance;  // from the maximum, under the softmax
  float chosen;         // the target's logit
  float mean;
  float is_likeliest;  // 1 if the target is the first class with the largest logit, and otherwise 0
};

// Each pointer is to an entry for each row, or null.
struct LogProbRows {
  Labels labels;  // with no weights and no smoothing
  LogitMap logit_map;
  RowSummary* summaries = nullptr;
  // With these two, the summaries are written. Without them they are read, and the logits may be
  // those of only some classes, from `first_class` on.
  float* log_probs = nullptr;
  float* entropies = nullptr;
  int64_t first_class = 0;
  int64_t classes = 0;
  // With the first of the results' gradients, the logits are overwritten by theirs.
  const float* of_log_probs = nullptr;
  const float* of_entropies = nullptr;
  // For a gradient alone: the first rows' logits are read from this [held_rows, classes] instead.
  const void* held = nullptr;
  int64_t held_rows = 0;
};

struct LogProbArgs : LogProbRows {
  TensorView logits;  // [rows, classes], with contiguous rows
};

// So that an SM has two blocks, of which one loads while the other reduces.
inline constexpr int kMostLogProbWarps = 16;

struct LogProbPlan {
  LogProbVariant variant = LogProbVariant::kBlock;
  LogProbArgs args;
  int threads = 0;
  size_t workspace_bytes = 0;
};

WS_API Selection<LogProbPlan> select(const LogProbArgs& args, const DeviceFacts& facts,
                                     std::optional<LogProbVariant> variant = std::nullopt);
WS_API Status launch(const LogProbPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::cross_entropy
