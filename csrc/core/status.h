#pragma once

#include <string>
#include <utility>

namespace warpsmith {

// The outcome of a launch or of a query to the GPU. A failure names what failed and why.
class [[nodiscard]] Status {
 public:
  Status() = default;
  static Status failure(std::string message) {
    Status status;
    status.message_ = std::move(message);
    return status;
  }

  bool ok() const { return message_.empty(); }
  const std::string& message() const { return message_; }

 private:
  std::string message_;
};

}  // namespace warpsmith

#define WS_RETURN_IF_FAILED(expression)               \
  do {                                                \
    if (auto status_ = (expression); !status_.ok()) { \
      return status_;                                 \
    }                                                 \
  } while (false)
