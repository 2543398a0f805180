#include "kernels/runtime/devices.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string_view>

#include "core/known_gpus.h"
#include "kernels/runtime/cuda_status.h"

// The build defines these two.
#ifndef WS_ARCHITECTURES
#error "WS_ARCHITECTURES must name the architectures that the kernels are built for"
#endif
#ifndef WS_HOPPER_KERNELS
#error "WS_HOPPER_KERNELS must say whether the sm_90a files are built"
#endif

namespace warpsmith {

const void* probe_kernel();

namespace {

constexpr int kMaxDevices = 128;

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string dotted_version(int version) {
  return dotted(version / 1000, version % 1000 / 10);
}

// For blocks that each fill an SM.
Status ask_cluster_blocks(DeviceFacts& facts) {
  const auto set = [](cudaFuncAttribute attribute, int value) {
    return check_cuda(cudaFuncSetAttribute(probe_kernel(), attribute, value), "reading the GPU");
  };
  WS_RETURN_IF_FAILED(set(cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  WS_RETURN_IF_FAILED(
      set(cudaFuncAttributeMaxDynamicSharedMemorySize, facts.shared_bytes_per_block));
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cudaLaunchConfig_t config{
      {}, dim3(kWarpSize), static_cast<size_t>(facts.shared_bytes_per_block), nullptr, &cluster, 1};
  for (unsigned blocks = kMaxClusterBlocks; blocks > 1; blocks /= 2) {
    config.gridDim = dim3(blocks);
    cluster.val.clusterDim = {blocks, 1, 1};
    int resident = 0;
    const cudaError_t error = cudaOccupancyMaxActiveClusters(&resident, probe_kernel(), &config);
    if (check_cuda(error, "reading the GPU").ok() && resident > 0) {
      facts.cluster_blocks = static_cast<int>(blocks);
      break;
    }
  }
  return {};
}

const char* kept_for_good(const char* name) {
  static std::mutex guard;
  static auto* const names = new std::set<std::string>;
  const std::lock_guard lock(guard);
  return names->insert(name).first->c_str();
}

// Gives `facts`, which are the real GPU's, those of the GPU called `name`.
Status imitate(std::string_view name, DeviceFacts& facts) {
  const std::string prefix = "WARPSMITH_IMITATE is '" + std::string(name) + "'";
  std::string names;
  for (const DeviceFacts& gpu : kImitableGpus) {
    names += std::string(names.empty() ? "" : ", ") + gpu.name;
    if (name != gpu.name) continue;
    if (facts.code_capability != gpu.code_capability) {
      return Status::failure(prefix + ", which needs kernels compiled for compute_" +
                             std::to_string(gpu.code_capability) + ". Run `warpsmith build`.");
    }
    if (facts.shared_bytes_per_block < gpu.shared_bytes_per_block)
      return Status::failure(prefix + ", which has more shared memory than this GPU.");
    facts = gpu;
    return {};
  }
  return Status::failure(prefix + "; wanted one of " + names + ".");
}

Status ask_driver(int device, DeviceFacts& facts) {
  cudaDeviceProp properties{};
  WS_RETURN_IF_FAILED(check_cuda(cudaGetDeviceProperties(&properties, device), "reading the GPU"));
  facts.compute_capability = properties.major * 10 + properties.minor;
  facts.name = kept_for_good(properties.name);
  facts.sm_count = properties.multiProcessorCount;
  facts.threads_per_sm = properties.maxThreadsPerMultiProcessor;
  facts.shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin);
  facts.shared_bytes_per_sm = static_cast<int>(properties.sharedMemPerMultiprocessor);

  cudaFuncAttributes probe{};
  const Status loaded = check_cuda(cudaFuncGetAttributes(&probe, probe_kernel()), "CUDA says");
  if (!loaded.ok()) {
    return Status::failure(architecture_complaint(facts.compute_capability) + " " +
                           loaded.message());
  }
  facts.code_capability = probe.ptxVersion;
  if (const char* name = std::getenv("WARPSMITH_IMITATE"); name != nullptr && *name != '\0')
    return imitate(name, facts);
  facts.has_hopper_kernels = WS_HOPPER_KERNELS != 0 && facts.compute_capability == 90;
  return facts.has_hopper_kernels ? ask_cluster_blocks(facts) : Status();
}

}  // namespace

int runtime_version() {
  return CUDART_VERSION;
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string driver_complaint(int driver, int runtime) {
  if (driver == 0) return "No NVIDIA driver was found. Install one to run the kernels.";
  if (driver / 1000 >= runtime / 1000) return "";
  return "The driver supports CUDA " + dotted_version(driver) +
         " and the kernels were built with CUDA " + dotted_version(runtime) +
         ". Update the driver, or run `warpsmith build --force` with an older toolkit.";
}

std::string architecture_complaint(int compute_capability) {
  return "The kernels, built for " WS_ARCHITECTURES " with CUDA " +
         dotted_version(runtime_version()) + ", do not load on this GPU of compute capability " +
         dotted(compute_capability / 10, compute_capability % 10) +
         ". Run `warpsmith build --force` on this machine.";
}

Status current_device_facts(DeviceFacts& facts) {
  struct Entry {
    std::atomic<bool> known{false};
    DeviceFacts facts;
  };
  static std::array<Entry, kMaxDevices> entries;
  static std::mutex asking;

  int device = 0;
  if (Status found = check_cuda(cudaGetDevice(&device), "No GPU is usable"); !found.ok()) {
    std::string complaint = driver_complaint(driver_version(), runtime_version());
    return complaint.empty() ? found : Status::failure(std::move(complaint));
  }
  if (device >= kMaxDevices) return ask_driver(device, facts);

  Entry& entry = entries[device];
  if (!entry.known.load(std::memory_order_acquire)) {
    const std::lock_guard lock(asking);
    if (!entry.known.load(std::memory_order_relaxed)) {
      WS_RETURN_IF_FAILED(ask_driver(device, entry.facts));
      entry.known.store(true, std::memory_order_release);
    }
  }
  facts = entry.facts;
  return {};
}

}  // namespace warpsmith
