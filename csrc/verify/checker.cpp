#include "verify/checker.h"

#include <array>
#include <cstdio>

#include "kernels/runtime/cuda_status.h"

namespace warpsmith::verify {
namespace {

class Event {
 public:
  Event() {
    throw_if_failed(check_cuda(cudaEventCreate(&event_), "creating an event"));
    throw_if_failed(check_cuda(cudaEventRecord(event_), "recording an event"));
  }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  float microseconds_since(const Event& start) const {
    float milliseconds = 0;
    throw_if_failed(check_cuda(cudaEventSynchronize(event_), "waiting for a kernel"));
    throw_if_failed(
        check_cuda(cudaEventElapsedTime(&milliseconds, start.event_, event_), "timing"));
    return milliseconds * 1000;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace

std::map<std::string, Family::Check>& Family::all() {
  static std::map<std::string, Check> families;
  return families;
}

void Checker::run(const Case& test, const char* variant, const std::function<Status()>& launch) {
  std::array<char, 80> label{};
  std::snprintf(label.data(), label.size(), "%-22s %-12s %-9s", test.function.c_str(), variant,
                name_of(test.dtype));
  const std::string what = std::string(label.data()) + " on " + test.shape;
  Line& line = line_for(label.data());
  ++line.cases;
  ++checks_;

  for (const Output& output : test.outputs) output.tensor.poison();
  throw_if_failed(launch());
  throw_if_failed(check_cuda(cudaDeviceSynchronize(), what.c_str()));
  size_t mismatches = 0;
  for (const Output& output : test.outputs) {
    const Comparison comparison =
        compare(output.tensor.values(), output.expected, output.tensor.view().dtype);
    line.largest_error = larger(line.largest_error, comparison.largest_error);
    mismatches += comparison.mismatches;
  }
  if (mismatches > 0) {
    line.failed = true;
    fail(test, std::string(variant) + " has " + std::to_string(mismatches) + " wrong elements");
  }

  if (test.elements > line.timed_elements) {
    const Event start;
    throw_if_failed(launch());
    line.microseconds = Event().microseconds_since(start);
    line.timed_elements = test.elements;
    line.timed_shape = test.shape;
  }
}

void Checker::fail(const Case& test, const std::string& what) {
  ++failures_;
  std::printf("MISMATCH %s, %s, %s: %s\n", test.function.c_str(), name_of(test.dtype),
              test.shape.c_str(), what.c_str());
}

Checker::Line& Checker::line_for(const std::string& label) {
  for (Line& line : lines_) {
    if (line.label == label) return line;
  }
  return lines_.emplace_back(Line{label});
}

void Checker::report() {
  for (const Line& line : lines_) {
    std::printf("%-4s %s %3d cases, largest error %8.2e, %8.1f us on %s\n",
                line.failed ? "FAIL" : "ok", line.label.c_str(), line.cases, line.largest_error,
                line.microseconds, line.timed_shape.c_str());
  }
  std::fflush(stdout);
  lines_.clear();
}

}  // namespace warpsmith::verify
