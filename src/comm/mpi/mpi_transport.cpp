#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "comm/transport.hpp"
#include "core/error.hpp"
#include "tandem/mpi.hpp"

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 5
#include <mpi-ext.h>
#endif

namespace tandem {
namespace {

/// Longer transfers go in pieces under Open MPI's eager limit for TCP, each of which is sent
/// without first waiting a round trip for the receiver.
constexpr size_t kPieceBytes = 60 * 1024;

/// Only an MPI that tolerates faults says so.
bool is_lost_peer([[maybe_unused]] int status) {
#ifdef OMPI_HAVE_MPI_EXT_FTMPI
  int kind = MPI_SUCCESS;
  if (status != MPI_SUCCESS) MPI_Error_class(status, &kind);
  return kind == MPI_ERR_PROC_FAILED || kind == MPI_ERR_PROC_FAILED_PENDING;
#else
  return false;
#endif
}

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(status, reason, &length);
  fail(ErrorKind::kRank, "{} failed: {}; check the other ranks and the network", call, reason);
}

/// A send or a receive. With a dead peer it never ends, as with a frozen one, and `Health`
/// then names that rank.
struct Operation {
  MPI_Request request = MPI_REQUEST_NULL;
  bool lost = false;

  void note(int status, const char* call) {
    lost = is_lost_peer(status);
    if (!lost) check(status, call);
  }

  bool has_ended() {
    int done = 0;
    if (!lost) note(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0 && !lost;
  }
};

struct Piece {
  int peer;
  bool incoming;
  Operation operation;
};

/// A message that MPI is still moving.
struct PendingMessage {
  int peer;
  std::string bytes;
  Operation operation;
};

struct Mailbox {
  std::list<PendingMessage> leaving;
  std::list<PendingMessage> arriving;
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

  bool complete(Ticket ticket) override {
    const auto turn = take_turn();
    return std::ranges::all_of(open_.at(ticket),
                               [](Piece& piece) { return piece.operation.has_ended(); });
  }

  std::optional<int> finish(Ticket ticket, const Patience& patience) override {
    // The deadline runs from the last piece that moved, so that a slow link is no fault.
    for (Piece& piece : open_.at(ticket)) {
      const auto moved = [&] {
        const auto turn = take_turn();
        return piece.operation.has_ended();
      };
      if (!patience.wait_for(piece.peer, moved)) {
        cancel_receives();
        return piece.peer;
      }
      if (piece.incoming) patience.tracker->heard_from(piece.peer);
    }
    open_.erase(ticket);
    return std::nullopt;
  }

  void post(int peer, Channel channel, std::string bytes) override {
    const std::lock_guard lock(mutex_);
    PendingMessage& pending =
        mailbox(channel).leaving.emplace_back(PendingMessage{peer, std::move(bytes)});
    pending.operation.note(
        MPI_Isend(pending.bytes.data(), static_cast<int>(pending.bytes.size()), MPI_BYTE, peer,
                  tag_of(channel), communicator_, &pending.operation.request),
        "MPI_Isend");
    forget_sent(channel);
  }

  std::optional<RankMessage> poll(Channel channel, int from) override {
    const std::lock_guard lock(mutex_);
    std::list<PendingMessage>& arriving = mailbox(channel).arriving;
    const auto wanted = [&] {
      return std::ranges::find_if(arriving, [&](const PendingMessage& pending) {
        return !pending.operation.lost && (from == kAnyRank || pending.peer == from);
      });
    };
    while (wanted() == arriving.end()) {
      if (!begin_receiving(channel)) return std::nullopt;
    }
    const auto pending = wanted();
    if (!pending->operation.has_ended()) return std::nullopt;
    RankMessage message{pending->peer, std::move(pending->bytes)};
    arriving.erase(pending);
    return message;
  }

  bool flushed(Channel channel) override {
    const std::lock_guard lock(mutex_);
    forget_sent(channel);
    return mailbox(channel).leaving.empty();
  }

#ifdef OMPI_HAVE_MPI_EXT_FTMPI
  std::vector<int> dead_ranks() override {
    const std::lock_guard lock(mutex_);
    MPI_Group dead = MPI_GROUP_NULL;
    if (MPIX_Comm_get_failed(communicator_, &dead) != MPI_SUCCESS) return {};
    int count = 0;
    MPI_Group_size(dead, &count);
    if (count == 0) return {};
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Comm_group(communicator_, &all);
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) MPI_Group_translate_ranks(dead, 1, &i, all, &ranks[i]);
    MPI_Group_free(&dead);
    MPI_Group_free(&all);
    return ranks;
  }
#endif

 private:
  /// Only where MPI needs it, so that a thread stuck in an exchange does not stop the heartbeats.
  std::unique_lock<std::mutex> take_turn() {
    return concurrent_ ? std::unique_lock<std::mutex>() : std::unique_lock(mutex_);
  }

  Mailbox& mailbox(Channel channel) { return mailboxes_[static_cast<int>(channel)]; }

  void forget_sent(Channel channel) {
    std::list<PendingMessage>& leaving = mailbox(channel).leaving;
    while (!leaving.empty() && leaving.front().operation.has_ended()) leaving.pop_front();
  }

  bool begin_receiving(Channel channel) {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    // Open MPI looks first and then reads its sockets, so what that brings takes a second look.
    for (int look = 0; look < 2 && found == 0; ++look) {
      const int outcome =
          MPI_Improbe(MPI_ANY_SOURCE, tag_of(channel), communicator_, &found, &message, &status);
      if (is_lost_peer(outcome)) return false;
      check(outcome, "MPI_Improbe");
    }
    if (found == 0) return false;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    PendingMessage& pending = mailbox(channel).arriving.emplace_back(
        PendingMessage{status.MPI_SOURCE, std::string(bytes, 0)});
    pending.operation.note(
        MPI_Imrecv(pending.bytes.data(), bytes, MPI_BYTE, &message, &pending.operation.request),
        "MPI_Imrecv");
    return true;
  }

  template <typename Transfer>
  void start(const Transfer& transfer, auto call, const char* name, std::vector<Piece>& pieces) {
    for (size_t done = 0; done < transfer.bytes.size(); done += kPieceBytes) {
      const auto count = static_cast<int>(std::min(kPieceBytes, transfer.bytes.size() - done));
      Piece& piece = pieces.emplace_back(Piece{transfer.peer, std::is_same_v<Transfer, Incoming>});
      piece.operation.note(call(transfer.bytes.data() + done, count, MPI_BYTE, piece.peer, 0,
                                communicator_, &piece.operation.request),
                           name);
    }
  }

  void cancel_receives() {
    const auto turn = take_turn();
    for (auto& [ticket, pieces] : open_) {
      for (Piece& piece : pieces) {
        MPI_Request& request = piece.operation.request;
        if (piece.incoming && request != MPI_REQUEST_NULL) MPI_Cancel(&request);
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
