// Checks every kernel against a float64 reference on the CPU: warpsmith_verify [FAMILY...]
// Exits with 0 if all match, 1 on a mismatch or a failed launch, 2 on bad usage, 3 with no GPU.
#include <cstdio>

#include "kernels/runtime/devices.h"
#include "verify/checker.h"

namespace warpsmith::verify {
namespace {

int run(std::vector<std::string> names) {
  const auto& families = Family::all();
  for (const std::string& name : names) {
    if (families.count(name) != 0) continue;
    std::fprintf(stderr, "There is no family '%s'. The families are:", name.c_str());
    for (const auto& family : families) std::fprintf(stderr, " %s", family.first.c_str());
    std::fprintf(stderr, "\n");
    return 2;
  }
  if (names.empty()) {
    for (const auto& family : families) names.push_back(family.first);
  }

  DeviceFacts facts;
  if (const Status found = current_device_facts(facts); !found.ok()) {
    std::fprintf(stderr, "No kernel was checked. %s\n", found.message().c_str());
    return 3;
  }
  Checker checker(facts);
  for (const std::string& name : names) {
    families.at(name)(checker);
    checker.report();
  }
  std::printf("%d passed, %d failed\n", checker.checks() - checker.failures(), checker.failures());
  return checker.failures() == 0 ? 0 : 1;
}

}  // namespace
}  // namespace warpsmith::verify

int main(int argc, char** argv) {
  try {
    return warpsmith::verify::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED: %s\n", error.what());
    return 1;
  }
}
