// Questions to the driver. These are the library's only calls that are not launches.
#pragma once

#include "core/device_facts.h"
#include "core/status.h"

namespace warpsmith {

// Versions as CUDA writes them: 13000 for 13.0. The driver's is 0 where there is none.
WS_API int runtime_version();
WS_API int driver_version();

// Facts about the current device, asked once and kept. Fails, naming both sides, if the driver is
// too old for the library or the library has no code for the GPU. With WARPSMITH_IMITATE set, they
// are those of that GPU of core/known_gpus.h.
WS_API Status current_device_facts(DeviceFacts& facts);

// The two reasons for that failure, worded. Empty if `driver` can run code built with `runtime`.
WS_API std::string driver_complaint(int driver, int runtime);
WS_API std::string architecture_complaint(int compute_capability);

}  // namespace warpsmith
