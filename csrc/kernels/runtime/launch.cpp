#include "kernels/runtime/launch.h"

#include <cuda_runtime.h>

#include <array>
#include <cstdlib>
#include <string_view>

#include "kernels/runtime/cuda_status.h"
#include "kernels/runtime/devices.h"

namespace warpsmith {
namespace {

// Dynamic and static shared memory together may pass 48 KiB only on request.
constexpr int kSharedBytesWithoutRequest = 46 * 1024;
constexpr int kPortableClusterBlocks = 8;
constexpr int kRegistersPerSm = 64 * 1024;

bool debug_requested() {
  static const bool requested = [] {
    const char* value = std::getenv("WARPSMITH_DEBUG");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return requested;
}

Status request_resources(const char* name, const void* kernel, const LaunchShape& shape,
                         const DeviceFacts& facts) {
  // The driver would refuse these too, but not for a GPU that is only imitated.
  if (shape.cluster > facts.cluster_blocks)
    return Status::failure(std::string(name) + ": the cluster has more blocks than the GPU allows");
  if (shape.shared_bytes > kSharedBytesWithoutRequest) {
    // Always the most, so that threads that launch different sizes cannot undo each other.
    cudaFuncAttributes attributes{};
    WS_RETURN_IF_FAILED(check_cuda(cudaFuncGetAttributes(&attributes, kernel), name));
    const int most = facts.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
    if (shape.shared_bytes > most)
      return Status::failure(std::string(name) +
                             ": a block needs more shared memory than the GPU has");
    WS_RETURN_IF_FAILED(check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), name));
  }
  if (shape.shares_sm) {
    WS_RETURN_IF_FAILED(
        check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                        cudaSharedmemCarveoutMaxShared),
                   name));
  }
  if (shape.cluster > kPortableClusterBlocks) {
    return check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), name);
  }
  return {};
}

int64_t shared_bytes_taken(const KernelReport& report, const DeviceFacts& facts) {
  return round_up(report.shared_bytes + facts.reserved_bytes(), 128);
}

// The resource of which one more block would need more than the SM has.
const char* limit_of(const KernelReport& report, const DeviceFacts& facts) {
  const int64_t blocks = report.blocks_per_sm + 1;
  const int64_t threads = blocks * round_up(report.threads, kWarpSize);
  if (threads > facts.threads_per_sm) return "threads";
  if (blocks * shared_bytes_taken(report, facts) > facts.shared_bytes_per_sm)
    return "shared memory";
  // Registers are handed out eight a thread, from four files that each serve a quarter of the
  // warps.
  const int64_t padded_threads = round_up(threads, int64_t{4} * kWarpSize);
  if (padded_threads * round_up(report.registers, 8) > kRegistersPerSm) return "registers";
  return "blocks";
}

Status describe(const char* name, const void* kernel, const LaunchShape& shape,
                const DeviceFacts& facts, std::vector<KernelReport>& reports) {
  cudaFuncAttributes attributes{};
  WS_RETURN_IF_FAILED(check_cuda(cudaFuncGetAttributes(&attributes, kernel), name));
  KernelReport report{name, shape.blocks, shape.threads, shape.cluster, attributes.numRegs};
  report.shared_bytes = shape.shared_bytes + static_cast<int>(attributes.sharedSizeBytes);
  report.local_bytes = static_cast<int>(attributes.localSizeBytes);
  WS_RETURN_IF_FAILED(
      check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&report.blocks_per_sm, kernel,
                                                               shape.threads, shape.shared_bytes),
                 name));
  // The driver answers for the real GPU, and an imitated one may hold fewer.
  const int64_t threads = round_up(shape.threads, kWarpSize);
  const int64_t bytes = larger<int64_t>(shared_bytes_taken(report, facts), 1);
  report.blocks_per_sm = static_cast<int>(
      smaller<int64_t>(report.blocks_per_sm,
                       smaller(facts.threads_per_sm / threads, facts.shared_bytes_per_sm / bytes)));
  const int64_t resident = report.blocks_per_sm * threads;
  report.occupancy = static_cast<double>(resident) / facts.threads_per_sm;
  report.limited_by = limit_of(report, facts);
  reports.push_back(report);
  return {};
}

Status wait_unless_capturing(const char* name, cudaStream_t stream) {
  cudaStreamCaptureStatus capture{};
  WS_RETURN_IF_FAILED(check_cuda(cudaStreamIsCapturing(stream, &capture), name));
  if (capture != cudaStreamCaptureStatusNone) return {};
  return check_cuda(cudaStreamSynchronize(stream), name);
}

}  // namespace

Status launch_untyped(const char* name, const void* kernel, const LaunchShape& shape, Stream stream,
                      void** arguments) {
  if (shape.blocks == 0) return {};
  if (shape.blocks > kMaxBlocks) {
    return Status::failure(std::string(name) + ": the grid needs more than 2^31 - 1 blocks");
  }
  DeviceFacts facts;
  if (const Status found = current_device_facts(facts); !found.ok()) {
    return Status::failure(std::string(name) + ": " + found.message());
  }
  WS_RETURN_IF_FAILED(request_resources(name, kernel, shape, facts));
  if (stream.describe != nullptr) return describe(name, kernel, shape, facts, *stream.describe);

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream.handle;
  config.attrs = attributes.data();
  if (shape.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  // Code built for an older GPU lacks the wait, whatever GPU it runs on.
  if (shape.early && facts.has_dependent_launch()) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  WS_RETURN_IF_FAILED(check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), name));
  return debug_requested() ? wait_unless_capturing(name, stream.handle) : Status();
}

Status shape_for_occupancy(const char* name, const void* kernel, LaunchShape& shape) {
  int blocks = 0;
  WS_RETURN_IF_FAILED(
      check_cuda(cudaOccupancyMaxPotentialBlockSize(&blocks, &shape.threads, kernel), name));
  shape.blocks = blocks;
  return {};
}

}  // namespace warpsmith
