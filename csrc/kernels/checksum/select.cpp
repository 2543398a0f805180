#include "kernels/checksum/checksum.h"

namespace warpsmith::checksum {

Selection<Plan> select(const Args& args, const DeviceFacts& /*facts*/,
                       std::optional<Variant> /*variant*/) {
  Plan plan{Variant::kFused, {{}, args.sum}};
  int64_t blocks = 0;
  for (const Bytes& array : args.arrays) {
    blocks += ceil_div(array.count, kBlockBytes);
    if (array.count > 0) plan.args.arrays.push_back(array);
  }
  if (blocks > INT32_MAX) return Refusal{"it needs more blocks than a grid holds"};
  return plan;
}

}  // namespace warpsmith::checksum
