// The end of a decoding step: choosing each sequence's next token, and setting up the next step.
// Nothing goes through the host, so one captured graph serves every step.
#pragma once

#include "core/device_facts.h"
#include "core/selection.h"
#include "core/status.h"
#include "core/tensor_view.h"
#include "kernels/runtime/stream.h"

namespace warpsmith::sampling {

enum class Variant : uint8_t { kBlock };
inline constexpr VariantNames<Variant, 1> kVariants{{"block"}};

inline constexpr int kMostEndTokens = 8;
inline constexpr int kLikeliest = 1024;

// How one row of logits becomes a token. The options are in the order in which transformers applies
// them, and tokens that tie are kept or dropped together. ops/sampling.py packs the same fields.
struct Draw {
  // The noise is a function of this and of the position, and of nothing else in the batch.
  uint64_t stream = 0;
  int position = 0;  // of the token that is drawn
  int slot = -1;     // the sequence's row in `seen` and in `latest`, or -1 for padding
  float repetition_penalty = 1;
  int first_end = 0;  // before this position, no end token is drawn
  int end_tokens[kMostEndTokens] = {-1, -1, -1, -1, -1, -1, -1, -1};
  float temperature = 0;  // 0 takes the first of the likeliest
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  int wants_log_prob = 0;
  int unused = 0;
};
inline constexpr int kDrawWords = sizeof(Draw) / sizeof(int);

struct Args {
  TensorView logits;  // [rows, vocabulary], with contiguous rows
  const Draw* draws = nullptr;
  const uint8_t* seen = nullptr;  // [slots, vocabulary]: the tokens that the penalty is for
  int slots = 0;
  int64_t* chosen = nullptr;
  float* log_probs = nullptr;  // of the chosen tokens under the plain logits, or 0 if not wanted
};

struct Plan {
  Variant variant = Variant::kBlock;
  DType dtype = DType::kFloat32;
  const void* logits = nullptr;
  int64_t pitch = 0;
  int rows = 0;
  int vocabulary = 0;
  const Draw* draws = nullptr;
  const uint8_t* seen = nullptr;
  int slots = 0;
  int64_t* chosen = nullptr;
  float* log_probs = nullptr;
  // Of kLikeliest tokens with their scores for each row, if many SMs make the first pass.
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

struct Drawn {
  int token;
  float log_prob;
};

// Hands the chosen tokens to the host and to later steps. Padding changes nothing.
struct AdvanceArgs {
  int rows = 0;
  const int64_t* chosen = nullptr;
  const float* log_probs = nullptr;
  Draw* draws = nullptr;
  int slots = 0;
  int64_t* latest = nullptr;  // each slot's last token
  uint8_t* seen = nullptr;
  int64_t vocabulary = 0;
  // [turns, most_rows], as a rule in the host's memory. Each call takes the next turn.
  Drawn* mailbox = nullptr;
  int turns = 0;
  int most_rows = 0;
  int* turn = nullptr;
  // If each row is a sequence, it moves on by a token, so that the same step can run again as long
  // as none needs a new page. Otherwise these are null.
  int64_t* inputs = nullptr;  // [2, rows]: the tokens, and their positions
  int* places = nullptr;      // [place_count, rows]: the lengths, and the slots in the KV caches
  int place_count = 0;
};

struct AdvancePlan {
  Variant variant = Variant::kBlock;
  AdvanceArgs args;
  size_t workspace_bytes = 0;
};

WS_API Selection<AdvancePlan> select(const AdvanceArgs& args, const DeviceFacts& facts,
                                     std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const AdvancePlan& plan, void* workspace, Stream stream);

// After a step in which each sequence ran its last token and then its drafts. A sequence that has
// no tokens in the step, or no room in its history, stays as it is.
struct RedraftArgs {
  int rows = 0;
  int tokens = 0;
  const int* starts = nullptr;      // [rows + 1]: each sequence's first token in the step
  const int64_t* chosen = nullptr;  // [tokens]: what was drawn after each
  int* history = nullptr;           // [rows, capacity]: all of each sequence's tokens
  int64_t capacity = 0;
  const int* pages = nullptr;  // [groups, table_rows, entries]
  int groups = 0;
  int table_rows = 0;
  int entries = 0;
  int page_size = 0;
  // The step's inputs, which become the next one's.
  int64_t* inputs = nullptr;  // [2, tokens]: the tokens, and their positions
  Draw* draws = nullptr;
  int* lengths = nullptr;
  int* slots = nullptr;  // [groups, tokens]
  // [turns, most_tokens]: a copy of the new tokens for the host, in the row that `turn` names.
  int* outbox = nullptr;
  int turns = 0;
  int most_tokens = 0;
  const int* turn = nullptr;
};

struct RedraftPlan {
  Variant variant = Variant::kBlock;
  RedraftArgs args;
  size_t workspace_bytes = 0;
};

WS_API Selection<RedraftPlan> select(const RedraftArgs& args, const DeviceFacts& facts,
                                     std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const RedraftPlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::sampling
