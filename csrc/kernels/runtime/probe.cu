// An empty kernel, built like all the portable ones. Asking the driver about it tells whether they
// can run on a GPU, and as which architecture's code.
namespace warpsmith {

__global__ void probe() {}

const void* probe_kernel() {
  return reinterpret_cast<const void*>(probe);
}

}  // namespace warpsmith
