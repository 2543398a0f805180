// What `warpsmith tune` measured, which `auto` follows in place of its built-in rules.
#pragma once

#include <string>
#include <vector>

#include "core/contest.h"
#include "core/device_facts.h"

namespace warpsmith::binding {

// The lead changes at each of `flops`, which rise.
struct Crossovers {
  std::string gpu;
  std::string kind;
  DType dtype;
  bool wins_smallest;
  std::vector<double> flops;
};

void set_crossovers(std::vector<Crossovers> all);

// Why PyTorch should take the call, or null. `untuned` is the built-in rule's answer.
const char* verdict(const Contest& contest, const DeviceFacts& facts, const char* untuned);

// The latest that this thread asked about, from which `tune` learns how to file a call.
Contest& latest_contest();

}  // namespace warpsmith::binding
