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

struct EndTokens {
  int tokens[kMostEndTokens] = {};
  int count = 0;
};

// In the order in which transformers applies them. Tokens that tie are kept or dropped together.
struct Rule {
  float repetition_penalty = 1;
  EndTokens end_tokens;  // which are not drawn before `least_steps`
  int least_steps = 0;
  float temperature = 0;  // 0 takes the first of the likeliest
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
};

// The draw is a function of the seed, the sequence's place and its step.
struct Args {
  TensorView logits;  // [sequences, vocabulary], with contiguous rows
  Rule rule;
  const uint8_t* seen = nullptr;  // as the logits, contiguous: the tokens that the penalty is for
  const int64_t* seed = nullptr;
  const int* steps = nullptr;
  int64_t* chosen = nullptr;
};

struct Plan {
  Variant variant = Variant::kBlock;
  DType dtype = DType::kFloat32;
  const void* logits = nullptr;
  int64_t pitch = 0;
  int sequences = 0;
  int vocabulary = 0;
  Rule rule;
  const uint8_t* seen = nullptr;
  const int64_t* seed = nullptr;
  const int* steps = nullptr;
  int64_t* chosen = nullptr;
  // Of kLikeliest tokens with their scores for each sequence, if many SMs make the first pass.
  size_t workspace_bytes = 0;
};

WS_API Selection<Plan> select(const Args& args, const DeviceFacts& facts,
                              std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const Plan& plan, void* workspace, Stream stream);

// The rows of AdvanceArgs::progress.
enum Progress : uint8_t { kSteps, kLengths, kSlots, kEnded, kProgressRows };

// A sequence takes its chosen token, or `pad_token` if it has ended, and grows by one. What has no
// place in a tensor is not written, and a position with no page gives slot -1.
struct AdvanceArgs {
  int sequences = 0;
  const int64_t* chosen = nullptr;
  EndTokens end_tokens;
  int64_t pad_token = 0;
  int* progress = nullptr;    // [kProgressRows, sequences]
  int64_t* tokens = nullptr;  // [most_steps, sequences]
  int64_t most_steps = 0;
  uint8_t* seen = nullptr;  // [sequences, vocabulary], or null
  int64_t vocabulary = 0;
  const int* pages = nullptr;  // [sequences, most_pages]
  int64_t most_pages = 0;
  int page_size = 1;
  int64_t* inputs = nullptr;  // [2, sequences]: the next step's tokens, and their positions
};

struct AdvancePlan {
  Variant variant = Variant::kBlock;
  AdvanceArgs args;
  size_t workspace_bytes = 0;
};

WS_API Selection<AdvancePlan> select(const AdvanceArgs& args, const DeviceFacts& facts,
                                     std::optional<Variant> variant = std::nullopt);
WS_API Status launch(const AdvancePlan& plan, void* workspace, Stream stream);

}  // namespace warpsmith::sampling
