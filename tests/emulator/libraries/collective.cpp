#include "tests/emulator/libraries/collective.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/libraries/elements.hpp"

namespace tandem::emulator {
namespace {

struct TypeInfo {
  const char* name;
  size_t bytes;
};

TypeInfo info_of(ncclDataType_t type) {
  constexpr std::array<TypeInfo, 10> kTypes{{{"int8", 1},
                                             {"uint8", 1},
                                             {"int32", 4},
                                             {"uint32", 4},
                                             {"int64", 8},
                                             {"uint64", 8},
                                             {"float16", 2},
                                             {"float32", 4},
                                             {"float64", 8},
                                             {"bfloat16", 2}}};
  static_assert(ncclBfloat16 == kTypes.size() - 1);
  if (type > ncclBfloat16) fault("NCCL data type {} is not emulated", int{type});
  return kTypes[type];
}

cudaDataType summed_type(const CollectiveCall& call) {
  if (call.op == ncclSum) {
    if (call.type == ncclFloat32) return CUDA_R_32F;
    if (call.type == ncclFloat16) return CUDA_R_16F;
    if (call.type == ncclBfloat16) return CUDA_R_16BF;
  }
  fault("{} is not emulated: only sums of float32, float16 and bfloat16 are", call.text());
}

}  // namespace

bool mpi_is_running() {
  int initialised = 0;
  int finalised = 0;
  MPI_Initialized(&initialised);
  MPI_Finalized(&finalised);
  return initialised != 0 && finalised == 0;
}

void abandon(std::vector<std::byte> buffer) {
  static auto& abandoned = *new std::vector<std::vector<std::byte>>;
  abandoned.push_back(std::move(buffer));
}

size_t CollectiveCall::input_bytes() const { return count * info_of(type).bytes; }

std::string CollectiveCall::text() const {
  const std::string values =
      fmt::format("{} {}{}", count, info_of(type).name, captured ? " in a graph" : "");
  if (kind == Kind::kAllGather) return fmt::format("ncclAllGather of {}", values);
  if (kind == Kind::kBroadcast) return fmt::format("ncclBroadcast of {} from {}", values, root);
  if (kind == Kind::kReduce) return fmt::format("ncclReduce of {} to {}", values, root);
  return fmt::format("{} of {} with operation {}",
                     kind == Kind::kAllReduce ? "ncclAllReduce" : "ncclReduceScatter", values,
                     int{op});
}

Collective::Collective(std::shared_ptr<Ring> ring, uint64_t number, CollectiveCall call,
                       const void* input, void* output)
    : ring_(std::move(ring)), number_(number), call_(call), input_(input), output_(output) {}

bool Collective::step() {
  if (ring_->aborted || (ring_->size > 1 && !mpi_is_running())) {
    for (Message& message : messages_) abandon(std::move(message));
    return true;
  }
  if (!ring_->moves()) return false;
  if (messages_.empty()) send();
  if (ring_->size > 1 && !receive()) return false;
  write_output();
  return true;
}

void Collective::send() {
  messages_.resize(ring_->size);
  Message& own = messages_[ring_->rank];
  own.resize(sizeof call_ + call_.input_bytes());
  std::memcpy(own.data(), &call_, sizeof call_);
  std::copy_n(static_cast<const std::byte*>(input_), own.size() - sizeof call_,
              own.data() + sizeof call_);
  for (int peer = 0; peer < ring_->size; ++peer) {
    if (peer == ring_->rank) continue;
    MPI_Issend(own.data(), static_cast<int>(own.size()), MPI_BYTE, peer, tag(), ring_->mpi,
               &requests_.emplace_back());
  }
}

bool Collective::receive() {
  // Probing first lets a message of the wrong size be explained instead of truncated.
  bool all_begun = true;
  for (int peer = 0; peer < ring_->size; ++peer) {
    if (!messages_[peer].empty()) continue;
    int arrived = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    MPI_Improbe(peer, tag(), ring_->mpi, &arrived, &message, &status);
    if (arrived == 0) {
      all_begun = false;
      continue;
    }
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    messages_[peer].resize(bytes);
    MPI_Imrecv(messages_[peer].data(), bytes, MPI_BYTE, &message, &requests_.emplace_back());
  }
  int done = 0;
  MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
  return all_begun && done != 0;
}

void Collective::write_output() const {
  for (int rank = 0; rank < ring_->size; ++rank) {
    CollectiveCall theirs;
    std::memcpy(&theirs, messages_[rank].data(), sizeof theirs);
    if (theirs != call_) {
      fault("mismatched collectives: number {} is {} on rank {}, but {} on rank {}", number_,
            call_.text(), ring_->rank, theirs.text(), rank);
    }
  }
  const size_t bytes = call_.input_bytes();
  auto* output = static_cast<std::byte*>(output_);
  switch (call_.kind) {
    case CollectiveCall::Kind::kAllReduce:
      reduce(0, call_.count);
      break;
    case CollectiveCall::Kind::kReduceScatter:
      reduce(call_.count / ring_->size * ring_->rank, call_.count / ring_->size);
      break;
    case CollectiveCall::Kind::kReduce:
      if (ring_->rank == call_.root) reduce(0, call_.count);
      break;
    case CollectiveCall::Kind::kBroadcast:
      std::copy_n(input_of(call_.root), bytes, output);
      break;
    case CollectiveCall::Kind::kAllGather:
      for (int rank = 0; rank < ring_->size; ++rank) {
        std::copy_n(input_of(rank), bytes, output + rank * bytes);
      }
      break;
  }
}

/// As in a ring, the running sum is rounded to the data type after each addition.
void Collective::reduce(size_t first, size_t count) const {
  const cudaDataType type = summed_type(call_);
  const size_t width = info_of(call_.type).bytes;
  std::copy_n(input_of(0) + first * width, count * width, static_cast<std::byte*>(output_));
  std::vector<float> sums(count);
  std::vector<float> terms(count);
  for (int rank = 1; rank < ring_->size; ++rank) {
    widen(output_, type, 1, count, sums.data());
    widen(input_of(rank) + first * width, type, 1, count, terms.data());
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
    narrow(sums.data(), sums.size(), type, output_);
  }
}

}  // namespace tandem::emulator
