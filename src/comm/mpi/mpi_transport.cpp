#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <mutex>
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

bool has_ended(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

struct Piece {
  int peer;
  bool incoming;
  MPI_Request request = MPI_REQUEST_NULL;
};

/// A letter that MPI is still moving.
struct Parcel {
  int peer;
  std::string bytes;
  MPI_Request request = MPI_REQUEST_NULL;
};

struct Mailbox {
  std::list<Parcel> leaving;
  std::list<Parcel> arriving;
};

using Mailboxes = std::array<Mailbox, kChannels>;

/// After a fault. MPI cannot take a send back, and may yet use these buffers.
void abandon(Mailboxes mailboxes) {
  static auto& abandoned = *new std::list<Mailboxes>;
  static std::mutex guard;
  const std::lock_guard lock(guard);
  abandoned.push_back(std::move(mailboxes));
}

/// Tag 0 is for exchanges.
int tag_of(Channel channel) { return 1 + static_cast<int>(channel); }

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm parent) {
    check(MPI_Comm_dup(parent, &communicator_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
    int threads = MPI_THREAD_SINGLE;
    MPI_Query_thread(&threads);
    concurrent_ = threads == MPI_THREAD_MULTIPLE;
  }

  ~MpiTransport() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    const auto unfinished = [](const Mailbox& box) {
      return !box.leaving.empty() || !box.arriving.empty();
    };
    if (finalized != 0) return;
    if (open_.empty() && std::ranges::none_of(mailboxes_, unfinished)) {
      MPI_Comm_free(&communicator_);
    } else {
      abandon(std::move(mailboxes_));
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::string library() const override {
    char text[MPI_MAX_LIBRARY_VERSION_STRING] = {};
    int length = 0;
    MPI_Get_library_version(text, &length);
    const std::string all = text;
    return all.substr(0, all.find_first_of(",\n"));
  }

  Ticket begin(std::span<const Outgoing> sends, std::span<const Incoming> receives) override {
    const auto turn = take_turn();
    std::vector<Piece>& pieces = open_[++last_ticket_];
    for (const Incoming& receive : receives) start(receive, MPI_Irecv, "MPI_Irecv", pieces);
    for (const Outgoing& send : sends) start(send, MPI_Isend, "MPI_Isend", pieces);
    return last_ticket_;
  }

  std::optional<int> finish(Ticket ticket, const Patience& patience) override {
    // The deadline runs from the last piece that moved, so that a slow link is no fault.
    for (Piece& piece : open_.at(ticket)) {
      const auto moved = [&] {
        const auto turn = take_turn();
        return has_ended(piece.request);
      };
      if (!patience.wait_for(piece.peer, moved)) {
        cancel_receives();
        return piece.peer;
      }
      if (piece.incoming) Vitals::heard_from(piece.peer);
    }
    open_.erase(ticket);
    return std::nullopt;
  }

  void post(int peer, Channel channel, std::string bytes) override {
    const std::lock_guard lock(mutex_);
    Parcel& parcel = mailbox(channel).leaving.emplace_back(Parcel{peer, std::move(bytes)});
    check(MPI_Isend(parcel.bytes.data(), static_cast<int>(parcel.bytes.size()), MPI_BYTE, peer,
                    tag_of(channel), communicator_, &parcel.request),
          "MPI_Isend");
    forget_sent(channel);
  }

  std::optional<Letter> poll(Channel channel, int from) override {
    const std::lock_guard lock(mutex_);
    std::list<Parcel>& arriving = mailbox(channel).arriving;
    const auto wanted = [&] {
      return std::ranges::find_if(
          arriving, [&](const Parcel& parcel) { return from == kAnyRank || parcel.peer == from; });
    };
    while (wanted() == arriving.end()) {
      if (!begin_receiving(channel)) return std::nullopt;
    }
    const auto parcel = wanted();
    if (!has_ended(parcel->request)) return std::nullopt;
    Letter letter{parcel->peer, std::move(parcel->bytes)};
    arriving.erase(parcel);
    return letter;
  }

  bool flushed(Channel channel) override {
    const std::lock_guard lock(mutex_);
    forget_sent(channel);
    return mailbox(channel).leaving.empty();
  }

 private:
  /// Only where MPI needs it, so that a thread stuck in an exchange does not stop the heartbeats.
  std::unique_lock<std::mutex> take_turn() {
    return concurrent_ ? std::unique_lock<std::mutex>() : std::unique_lock(mutex_);
  }

  Mailbox& mailbox(Channel channel) { return mailboxes_[static_cast<int>(channel)]; }

  void forget_sent(Channel channel) {
    std::list<Parcel>& leaving = mailbox(channel).leaving;
    while (!leaving.empty() && has_ended(leaving.front().request)) leaving.pop_front();
  }

  bool begin_receiving(Channel channel) {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    // Open MPI looks first and then reads its sockets, so what that brings takes a second look.
    for (int look = 0; look < 2 && found == 0; ++look) {
      check(MPI_Improbe(MPI_ANY_SOURCE, tag_of(channel), communicator_, &found, &message, &status),
            "MPI_Improbe");
    }
    if (found == 0) return false;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Parcel& parcel =
        mailbox(channel).arriving.emplace_back(Parcel{status.MPI_SOURCE, std::string(bytes, 0)});
    check(MPI_Imrecv(parcel.bytes.data(), bytes, MPI_BYTE, &message, &parcel.request),
          "MPI_Imrecv");
    return true;
  }

  template <typename Transfer>
  void start(const Transfer& transfer, auto call, const char* name, std::vector<Piece>& pieces) {
    for (size_t done = 0; done < transfer.bytes.size(); done += kPieceBytes) {
      const auto count = static_cast<int>(std::min(kPieceBytes, transfer.bytes.size() - done));
      Piece& piece = pieces.emplace_back(Piece{transfer.peer, std::is_same_v<Transfer, Incoming>});
      check(call(transfer.bytes.data() + done, count, MPI_BYTE, piece.peer, 0, communicator_,
                 &piece.request),
            name);
    }
  }

  void cancel_receives() {
    const auto turn = take_turn();
    for (auto& [ticket, pieces] : open_) {
      for (Piece& piece : pieces) {
        if (piece.incoming && piece.request != MPI_REQUEST_NULL) MPI_Cancel(&piece.request);
      }
    }
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::map<Ticket, std::vector<Piece>> open_;
  Ticket last_ticket_ = 0;
  Mailboxes mailboxes_;
  bool concurrent_ = false;
  std::mutex mutex_;  // for the mailboxes, and unless `concurrent_` for every call to MPI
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
