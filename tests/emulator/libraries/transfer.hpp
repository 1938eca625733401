#pragma once

#include <memory>
#include <vector>

#include "tests/emulator/libraries/collective.hpp"

namespace tandem::emulator {

/// Blocks until `peer` makes the opposite call. False if the communicator is aborted first.
bool shake_hands(const Ring& ring, int peer, bool sends);

/// One side of an ncclSend and its ncclRecv. The send is synchronous, so a deadlock shows.
class Transfer {
 public:
  /// A send has `input`, and a receive has `output`.
  Transfer(std::shared_ptr<Ring> ring, int peer, size_t bytes, const void* input, void* output)
      : ring_(std::move(ring)), peer_(peer), bytes_(bytes), input_(input), output_(output) {}

  /// Never blocks. True once it is done, or the communicator or MPI has ended.
  bool step();

 private:
  bool begin();

  std::shared_ptr<Ring> ring_;
  int peer_;
  size_t bytes_;
  const void* input_;
  void* output_;
  bool begun_ = false;
  std::vector<std::byte> message_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace tandem::emulator
