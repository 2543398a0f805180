#pragma once

#include "kernels/cross_entropy/launchers.h"
#include "kernels/rows/parameter.cuh"

namespace warpsmith::cross_entropy {

// A row's target, checked before anything is read by it. T is the logits' type.
template <class T>
struct Label {
  static constexpr int kNoClass = -1;
  int target;
  float weight;  // 0 if the row is ignored, and NaN if its target is bad
  bool is_ignored;

  WS_DEVICE Label(const Labels& labels, int64_t row, int64_t classes) {
    const int64_t given = labels.targets[row];
    is_ignored = given == labels.ignore_index;
    const bool is_class = !is_ignored && given >= 0 && given < classes;
    target = is_class ? static_cast<int>(given) : kNoClass;
    float found[1] = {is_ignored ? 0.0F : not_a_number()};
    if (is_class) rows::read_or<T>(1.0F, labels.weights, target, found);
    weight = found[0];
    if (!is_class && !is_ignored && labels.bad_index != nullptr) {
      labels.bad_index->index = given;
      __threadfence_system();
      labels.bad_index->is_reported = 1;
    }
  }

  WS_DEVICE bool is_class() const { return target != kNoClass; }
};

}  // namespace warpsmith::cross_entropy
