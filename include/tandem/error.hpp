#pragma once

#include <stdexcept>
#include <string>

#include "tandem/export.hpp"

namespace tandem {

enum class ErrorKind {
  kInput,    ///< An option, request or model file is wrong. The command exits with status 2.
  kModel,    ///< NaN or infinite logits, or a fault with a grammar. Only that request fails.
  kDevice,   ///< A GPU, its driver or one of its libraries failed.
  kRank,     ///< Another rank failed or stopped answering.
  kSystem,   ///< The network, a disk or memory failed.
  kStopped,  ///< The engine was destroyed before the request ended.
};

/// The one exception that Tandem throws. `what()` names the cause, the place and the remedy.
class TANDEM_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace tandem
