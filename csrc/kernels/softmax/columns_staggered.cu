// One of the three forms of the kernel in columns.cuh. A file each keeps the build parallel.
#include "kernels/softmax/columns.cuh"

namespace warpsmith::softmax {

Status launch_columns_staggered(const Plan& plan, void* partials, Stream stream) {
  return launch_columns<StaggeredColumns>("softmax::columns (staggered)", plan, partials, stream);
}

}  // namespace warpsmith::softmax
