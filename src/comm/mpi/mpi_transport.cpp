#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "comm/transport.hpp"
#include "tandem/mpi.hpp"

namespace tandem {
namespace {

/// Longer transfers go in pieces under Open MPI's eager limit for TCP, each of which is sent
/// without first waiting a round trip for the receiver.
constexpr size_t kPieceBytes = 60 * 1024;

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, reason, &length);
  fail(ErrorKind::kRank, "{} failed: {}; check the other ranks and the network", call, reason);
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm parent) {
    check(MPI_Comm_dup(parent, &communicator_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }

  ~MpiTransport() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0 && requests_.empty()) MPI_Comm_free(&communicator_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::optional<int> exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                              const Patience& patience) override {
    for (const Incoming& receive : receives) post(receive, MPI_Irecv, "MPI_Irecv");
    for (const Outgoing& send : sends) post(send, MPI_Isend, "MPI_Isend");
    // The deadline runs from the last piece that moved, so that a slow link is no fault.
    for (size_t i = 0; i < requests_.size(); ++i) {
      const auto finished = [&] {
        int done = 0;
        check(MPI_Test(&requests_[i], &done, MPI_STATUS_IGNORE), "MPI_Test");
        return done != 0;
      };
      if (!poll_until(finished, patience.spin, patience.deadline)) return peers_[i];
    }
    requests_.clear();
    peers_.clear();
    return std::nullopt;
  }

 private:
  void post(const auto& transfer, auto start, const char* call) {
    for (size_t done = 0; done < transfer.bytes.size(); done += kPieceBytes) {
      const auto count = static_cast<int>(std::min(kPieceBytes, transfer.bytes.size() - done));
      peers_.push_back(transfer.peer);
      check(start(transfer.bytes.data() + done, count, MPI_BYTE, transfer.peer, 0, communicator_,
                  &requests_.emplace_back()),
            call);
    }
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::vector<MPI_Request> requests_;  // left over only by a fault
  std::vector<int> peers_;
};

}  // namespace

std::shared_ptr<Transport> mpi::ranks(MPI_Comm communicator) {
  int initialised = 0;
  int threads = MPI_THREAD_SINGLE;
  MPI_Initialized(&initialised);
  if (initialised != 0) MPI_Query_thread(&threads);
  if (threads < MPI_THREAD_SERIALIZED) {
    refuse(
        "the engine calls MPI from a thread of its own; first call MPI_Init_thread with "
        "MPI_THREAD_MULTIPLE");
  }
  return std::make_shared<MpiTransport>(communicator);
}

}  // namespace tandem
