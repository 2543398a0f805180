// The log-probability of each row's target and the entropy of the row, and their gradient.
//
// Both are 0 for a row that is ignored, and NaN if its target is no class. Sums are float32, and
// the same on every run.
#pragma once

#include "kernels/cross_entropy/cross_entropy.h"

namespace warpsmith::cross_entropy {

enum class LogProbVariant : uint8_t { kBlock };
inline constexpr VariantNames<LogProbVariant, 1> kLogProbVariants{{"block"}};

// Each pointer is to a number for each row, or null.
struct LogProbRows {
  Labels labels;  // with no weights and no smoothing
  LogitMap logit_map;
  float* log_probs = nullptr;
  float* entropies = nullptr;
  // With either of the results' gradients, the logits are overwritten by theirs.
  const float* of_log_probs = nullptr;
  const float* of_entropies = nullptr;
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
