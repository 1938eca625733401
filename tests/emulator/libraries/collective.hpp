#pragma once

#include <mpi.h>
#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tests/emulator/card.hpp"

namespace tandem::emulator {

/// Collectives use the MPI tags below these.
inline constexpr int kConnectTag = 32766;
inline constexpr int kTransferTag = 32767;

bool mpi_is_running();
/// Keeps a buffer for ever, as MPI cannot take a send back and may yet use it.
void abandon(std::vector<std::byte> buffer);

/// The ranks of one NCCL communicator. Queued collectives keep it alive.
struct Ring {
  int rank = 0;
  int size = 1;
  MPI_Comm mpi = MPI_COMM_NULL;  // null for one rank, which works without MPI
  std::atomic<bool> aborted = false;
  bool blocked = false;  // its links connect, but carry nothing

  bool moves() const { return !blocked && trouble() != Trouble::kNcclHung; }
};

/// What all ranks must agree on.
struct CollectiveCall {
  enum class Kind { kAllReduce, kAllGather, kReduceScatter, kReduce, kBroadcast };

  size_t count = 0;  // of the input
  Kind kind = Kind::kAllReduce;
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  int root = 0;
  bool captured = false;

  bool operator==(const CollectiveCall&) const = default;
  size_t input_bytes() const;
  std::string text() const;
};

/// One collective in progress. Every rank sends its call and input to every other, and all compute
/// the result in the same order. The sends are synchronous, so no rank finishes before all start.
class Collective {
 public:
  Collective(std::shared_ptr<Ring> ring, uint64_t number, CollectiveCall call, const void* input,
             void* output);

  /// Never blocks. True once the output is written, or the communicator or MPI has ended.
  bool step();

 private:
  using Message = std::vector<std::byte>;  // a CollectiveCall, then the input

  void send();
  bool receive();
  void write_output() const;
  void reduce(size_t first, size_t count) const;
  const std::byte* input_of(int rank) const { return messages_[rank].data() + sizeof call_; }
  int tag() const { return static_cast<int>(number_ % kConnectTag); }

  std::shared_ptr<Ring> ring_;
  uint64_t number_;
  CollectiveCall call_;
  const void* input_;
  void* output_;
  std::vector<Message> messages_;  // by rank
  std::vector<MPI_Request> requests_;
};

}  // namespace tandem::emulator
