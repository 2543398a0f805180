// What the delta rule's kernels are told, and the shapes that selection must know too.
#pragma once

#include "core/dtype.h"
#include "kernels/linear_attention/sequences.h"

namespace warpsmith::linear_attention {

inline constexpr float kNormEpsilon = 1e-6F;

inline constexpr int kRecurrentWarps = 8;
inline constexpr int kWidestRecurrentKey = 256;
// The rows of the state that a thread of the recurrent kernels holds.
WS_HOST_DEVICE constexpr int recurrent_rows(int key_width) {
  return (key_width <= kWidestRecurrentKey / 2 ? 1 : 2) * kWidestRecurrentKey / 2 / kRecurrentWarps;
}

inline constexpr int kChunk = 64;      // tokens
inline constexpr int kKeyWidth = 128;  // narrower keys are padded with zeros
inline constexpr int kSlab = 64;       // the values' columns that one block of a scan takes
inline constexpr int kChunkThreads = 4 * kWarpSize;

// One number for each token of a chunk. With G the running sum of g, and the norms' factors:
struct ScanFactors {
  float log_decay[kChunk];  // G, to base 2
  float beta[kChunk];
  float query_read[kChunk];  // scale exp(G) / |q|
  float key_read[kChunk];    // exp(G) / |k|
  float key_write[kChunk];   // exp(G_last - G) / |k|
};

struct Factors : ScanFactors {
  float inverse_norms[2][kChunk];  // of the queries, and of the keys
};

// What a chunk of one head needs that does not depend on the state. The matrices have 16-bit
// elements, and are stored as Tile::load_blocks() reads them.
struct alignas(kVectorBytes) Record {
  uint16_t inverse[kChunk * kChunk];
  uint16_t scores[kChunk * kChunk];
  Factors factors;
  float gains[2][kChunk];  // by which the queries and the keys were multiplied beforehand
};

// A slab of a state, transposed and rounded, in that same order.
struct alignas(kVectorBytes) StateSlab {
  uint16_t elements[kSlab * kKeyWidth];
};

// Of shared memory, for one stage of a scan and for the kernel of the gradients.
constexpr int stage_bytes(bool reads_queries) {
  const int keys_and_square = 2 * kChunk * (kKeyWidth + kChunk);
  return (reads_queries ? 2 : 1) * keys_and_square + 2 * kChunk * kSlab + 2048;
}
inline constexpr int kGradientSharedBytes = 99 << 10;

// [B, T, H, width] or [B, T, H].
struct Heads {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t sample = 0;
  int64_t token = 0;
  int64_t head = 0;

  static Heads dense(void* data, DType dtype, int64_t tokens, int64_t heads, int64_t width) {
    return {data, dtype, tokens * heads * width, heads * width, width};
  }
  WS_HOST_DEVICE int64_t offset(const Span& span, int at_token, int at_head) const {
    return span.sample * sample + (span.first + at_token) * token + at_head * head;
  }
  template <class T>
  WS_HOST_DEVICE T* at(const Span& span, int at_token, int at_head) const {
    return static_cast<T*>(data) + offset(span, at_token, at_head);
  }
};

// If given, g and beta come as a model's projections give them, and stand for
// -exp(log_rate) softplus(g + bias) and sigmoid(beta). Each parameter is [Hv].
struct GateParameters {
  const void* log_rate = nullptr;
  const void* bias = nullptr;
  DType log_rate_dtype = DType::kFloat32;
  DType bias_dtype = DType::kFloat32;
};

// The gradients that are sums over the values' columns and, for queries and keys, over heads.
struct Summed {
  Heads query;
  Heads key;
  Heads log_decay;
  Heads beta;
};

struct Problem {
  Sequences sequences;
  int heads = 0;  // of the values
  int group = 1;  // value heads for each key head
  int key_width = 0;
  int value_width = 0;
  float scale = 1;
  bool normalises = false;
  Heads query;
  Heads key;
  Heads value;
  Heads log_decay;
  Heads beta;
  GateParameters gate_parameters;
  const float* initial_state = nullptr;
  Heads output;
  float* final_state = nullptr;

  Heads of_output;
  const float* of_final_state = nullptr;
  Heads of_value;
  float* of_initial_state = nullptr;
  // A block has one slice of one head's columns, and writes its part as if that were a head.
  int slices = 1;
  Summed parts;
  Summed totals;  // the same memory, if there is nothing to add up

  // In the workspace.
  Record* records = nullptr;
  Heads unit_query;  // what the kernels after prepare() read
  Heads unit_key;
  StateSlab* states = nullptr;  // at each chunk's start
  void* of_states = nullptr;    // at each chunk's end or, for the recurrent kernel, its start
  Heads residuals;              // v - k S, of each token

  WS_HOST_DEVICE int slabs() const { return static_cast<int>(ceil_div(value_width, kSlab)); }
  WS_HOST_DEVICE int64_t state_offset(int64_t state, int head) const {
    return (state * heads + head) * key_width * value_width;
  }
  // float16 has too few exponents for the norms to be folded into other factors.
  WS_HOST_DEVICE bool copies_unit_vectors() const {
    return normalises && value.dtype == DType::kFloat16;
  }
};

}  // namespace warpsmith::linear_attention
