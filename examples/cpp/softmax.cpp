// Softmax without PyTorch: describe the tensors, select a plan, launch it.
#include <cuda_runtime_api.h>
#include <warpsmith/kernels/runtime/cuda_status.h>
#include <warpsmith/kernels/runtime/devices.h>
#include <warpsmith/kernels/softmax/softmax.h>

#include <cmath>
#include <cstdio>
#include <memory>
#include <vector>

namespace ws = warpsmith;

namespace {

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

ws::Status allocate(size_t bytes, DeviceMemory& memory) {
  void* pointer = nullptr;
  WS_RETURN_IF_FAILED(ws::check_cuda(cudaMalloc(&pointer, bytes), "allocating"));
  memory.reset(pointer);
  return {};
}

ws::Status softmax_in_place(std::vector<float>& values, int64_t width, const ws::DeviceFacts& gpu) {
  const size_t bytes = values.size() * sizeof(float);
  const auto copy = [&](void* to, const void* from) {
    return ws::check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
  };
  DeviceMemory data(nullptr, cudaFree);
  WS_RETURN_IF_FAILED(allocate(bytes, data));
  WS_RETURN_IF_FAILED(copy(data.get(), values.data()));

  const int64_t rows = static_cast<int64_t>(values.size()) / width;
  const auto matrix = ws::TensorView::contiguous(data.get(), ws::DType::kFloat32, {rows, width});
  const auto selection =
      ws::softmax::select({ws::softmax::Function::kSoftmax, {matrix}, matrix, /*dim=*/1}, gpu);
  if (!selection) return ws::Status::failure(selection.reason());
  std::printf("kernel: %s\n", ws::softmax::kVariants[selection.plan().variant]);

  DeviceMemory workspace(nullptr, cudaFree);
  WS_RETURN_IF_FAILED(allocate(selection.plan().workspace_bytes, workspace));
  WS_RETURN_IF_FAILED(ws::softmax::launch(selection.plan(), workspace.get(), ws::Stream{}));
  return copy(values.data(), data.get());
}

}  // namespace

int main() try {
  ws::DeviceFacts gpu;
  if (const ws::Status found = ws::current_device_facts(gpu); !found.ok()) {
    std::puts(found.message().c_str());
    return 3;
  }
  std::vector<float> values = {0, 0, 0, 0, 0, 0, 0, std::log(5.0F)};
  if (const ws::Status done = softmax_in_place(values, 4, gpu); !done.ok()) {
    std::puts(done.message().c_str());
    return 1;
  }
  for (const float value : values) std::printf("%.3f ", value);
  std::puts("");
  return std::abs(values.back() - 0.625F) < 1e-6F ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
