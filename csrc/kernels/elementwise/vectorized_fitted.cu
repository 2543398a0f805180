// Step 3 in place, where every input is whole aligned vectors or a broadcast element: a bias, a
// scale for each row, the two halves of one tensor.
#include "kernels/elementwise/in_place.cuh"

namespace warpsmith::elementwise {

Status launch_vectorized_fitted(const Plan& plan, Stream stream) {
  return launch_in_place<FittedRead>("elementwise::vectorized_in_place (fitted)", plan, stream);
}

}  // namespace warpsmith::elementwise
