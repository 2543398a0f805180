// What the selection of the forward and of the backward pass share.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/shapes.h"

namespace warpsmith::attention {

// Hands out parts of a workspace that does not exist yet, as offsets. None is null.
class WorkspaceLayout {
 public:
  template <class T>
  void reserve(T*& pointer, int64_t count) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    pointer = reinterpret_cast<T*>(kAlignment + bytes_);
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
  }

  template <class... Ts>
  static void place(void* workspace, Ts*&... pointers) {
    const auto place_one = [&](auto*& pointer) {
      if (pointer == nullptr) return;
      const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - kAlignment;
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(
          static_cast<char*>(workspace) + offset);
    };
    (place_one(pointers), ...);
  }

  size_t bytes() const { return bytes_; }

 private:
  static constexpr int kAlignment = 256;
  size_t bytes_ = 0;
};

WS_API Heads heads_of(const TensorView& view);
WS_API Selection<Problem> describe(const Args& args);
// 64, 128 or 256.
WS_API int padded_width(const Problem& problem);

// Why mma or wgmma cannot take these tensors, or null.
WS_API const char* tensor_core_refusal(Variant variant, const Problem& problem,
                                       std::initializer_list<Heads> others,
                                       const DeviceFacts& facts);

WS_API Selection<Schedule> schedule_of(const Args& args, const Problem& problem, int rows,
                                       bool rows_are_keys, WorkspaceLayout& layout);
WS_API void reserve_cells(Problem& problem, bool by_queries, bool by_keys, WorkspaceLayout& layout);

inline constexpr Refusal kTooManyJobs{"there are more tiles than a grid holds"};
inline constexpr Refusal kNoRoom{"heads of this size do not fit in this GPU's shared memory"};

}  // namespace warpsmith::attention
