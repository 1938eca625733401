#include "tests/emulator/libraries/transfer.hpp"

#include <algorithm>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/libraries/nccl_host.hpp"
#include "util/poll.hpp"

namespace tandem::emulator {

bool shake_hands(const Ring& ring, int peer, bool sends) {
  MPI_Request request = MPI_REQUEST_NULL;
  sends ? MPI_Issend(nullptr, 0, MPI_BYTE, peer, kConnectTag, ring.mpi, &request)
        : MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kConnectTag, ring.mpi, &request);
  int done = 0;
  const auto over = [&] {
    if (ring.aborted) return true;
    if (!nccl_suffers("send-hangs")) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  };
  poll_until(over, Seconds(0));
  return done != 0;
}

bool Transfer::step() {
  if (ring_->aborted || !mpi_is_running()) {
    abandon(std::move(message_));
    return true;
  }
  if (!ring_->moves()) return false;
  if (!begun_) begun_ = begin();
  int done = 0;
  if (begun_) MPI_Test(&request_, &done, MPI_STATUS_IGNORE);
  if (done != 0 && output_ != nullptr)
    std::ranges::copy(message_, static_cast<std::byte*>(output_));
  return done != 0;
}

bool Transfer::begin() {
  const auto count = static_cast<int>(bytes_);
  message_.resize(bytes_);
  if (input_ != nullptr) {
    std::copy_n(static_cast<const std::byte*>(input_), bytes_, message_.data());
    MPI_Issend(message_.data(), count, MPI_BYTE, peer_, kTransferTag, ring_->mpi, &request_);
    return true;
  }
  int arrived = 0;
  MPI_Message message = MPI_MESSAGE_NULL;
  MPI_Status status;
  MPI_Improbe(peer_, kTransferTag, ring_->mpi, &arrived, &message, &status);
  if (arrived == 0) return false;
  int sent = 0;
  MPI_Get_count(&status, MPI_BYTE, &sent);
  if (sent != count) {
    fault("rank {} receives {} bytes, but rank {} sent {}", ring_->rank, count, peer_, sent);
  }
  MPI_Imrecv(message_.data(), count, MPI_BYTE, &message, &request_);
  return true;
}

}  // namespace tandem::emulator
