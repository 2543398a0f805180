// Which backend holds for the current call. Python's `backend` blocks write it; ops read it as they
// run, so a compiled graph follows it without a guard.
#pragma once

#include <cstdint>
#include <functional>

namespace warpsmith::binding {

enum class Backend : uint8_t { kAuto, kNative, kReference };

struct Choice {
  Backend backend = Backend::kAuto;
  // What held outside the enclosing checkpoint. Its recomputation starts from there, and enters the
  // inner blocks again by itself.
  Backend recomputation = Backend::kAuto;
  // The autograd node that was running when the block was entered, or 0.
  uintptr_t entered_under = 0;

  bool operator!=(const Choice& other) const {
    return backend != other.backend || recomputation != other.recomputation;
  }
};

// `ask` gives a thread's choice the first time it is needed, for blocks entered before loading.
void initialise_backends(Backend default_backend, std::function<Choice()> ask);
void set_choice(const Choice& choice);
uintptr_t running_node();

// This thread's backend or, inside a backward pass, the one that its forward pass had.
Backend current_backend();

}  // namespace warpsmith::binding
