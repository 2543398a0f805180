// A backward pass may run on another thread, long after its `with` block ended, and through nodes
// that are not ours (a checkpoint, a compiled graph). But every node knows the thread that made it
// and its number in that thread's sequence. So each thread logs its changes of backend against that
// sequence, and an op looks up the node that is running.
#include "bindings/backend.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <optional>

namespace warpsmith::binding {
namespace {

class History {
 public:
  void log(const Choice& choice) {
    const uint64_t next_node = at::sequence_number::peek();
    const std::lock_guard lock(mutex_);
    std::deque<Change>& changes = threads_[at::RecordFunction::currentThreadId()];
    if (!changes.empty() && changes.back().first_node == next_node) changes.pop_back();
    changes.push_back({next_node, choice});
    if (changes.size() > kMostChanges) changes.pop_front();
    if (threads_.size() > kMostThreads) threads_.erase(threads_.begin());
  }

  std::optional<Choice> at(uint64_t thread, uint64_t node) {
    const std::lock_guard lock(mutex_);
    const auto found = threads_.find(thread);
    if (found == threads_.end()) return std::nullopt;
    const std::deque<Change>& changes = found->second;
    const auto after = std::partition_point(changes.begin(), changes.end(),
                                            [&](const Change& c) { return c.first_node <= node; });
    if (after == changes.begin()) return std::nullopt;
    return std::prev(after)->choice;
  }

 private:
  struct Change {
    uint64_t first_node;
    Choice choice;
  };
  // A graph older than this many changes gets the default backend.
  static constexpr size_t kMostChanges = 1 << 16;
  static constexpr size_t kMostThreads = 1 << 12;

  std::mutex mutex_;
  std::map<uint64_t, std::deque<Change>> threads_;
};

struct Process {
  Choice default_choice;
  std::function<Choice()> ask;
  History history;
};

// Never destroyed: autograd threads may outlive static objects.
Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

thread_local std::optional<Choice> own_choice;
thread_local std::optional<Choice> last_logged;

void log_if_changed(const Choice& choice) {
  if (choice != last_logged.value_or(process().default_choice)) {
    process().history.log(choice);
    last_logged = choice;
  }
}

}  // namespace

void initialise_backends(Backend default_backend, std::function<Choice()> ask) {
  process().default_choice = {default_backend, default_backend};
  process().ask = std::move(ask);
}

void set_choice(const Choice& choice) {
  own_choice = choice;
  log_if_changed(choice);
}

uintptr_t running_node() {
  return reinterpret_cast<uintptr_t>(torch::autograd::get_current_node().get());
}

Backend current_backend() {
  if (!own_choice) own_choice = process().ask();
  Choice choice = *own_choice;
  const auto node = torch::autograd::get_current_node();
  if (node && reinterpret_cast<uintptr_t>(node.get()) != choice.entered_under) {
    const Choice forward = process()
                               .history.at(node->thread_id(), node->sequence_nr())
                               .value_or(process().default_choice);
    const Backend backend = c10::GradMode::is_enabled() ? forward.recomputation : forward.backend;
    choice = {backend, backend};
  }
  // A recomputation makes nodes of its own, which must find this choice in their turn.
  if (c10::GradMode::is_enabled()) log_if_changed(choice);
  return choice.backend;
}

}  // namespace warpsmith::binding
