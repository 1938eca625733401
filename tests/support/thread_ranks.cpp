#include "tests/support/thread_ranks.hpp"

#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>
#include <vector>

namespace tandem::test {
namespace {

/// From, to, and how many went that way before.
using MessageId = std::tuple<int, int, int64_t>;

struct Links {
  int size;
  std::mutex mutex;
  std::map<MessageId, std::vector<std::byte>> messages;
  std::map<std::pair<int, Channel>, std::deque<RankMessage>> posted;  // by recipient
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Links& links, int rank) : links_(links), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return links_.size; }
  std::string library() const override { return "threads"; }

  Ticket begin(std::span<const Outgoing> sends, std::span<const Incoming> receives) override {
    const std::lock_guard lock(links_.mutex);
    Transfers& transfers = open_[++last_ticket_];
    for (const Outgoing& send : sends) {
      const MessageId id = transfers.sends.emplace_back(rank_, send.peer, sent_[send.peer]++);
      links_.messages[id].assign(send.bytes.begin(), send.bytes.end());
    }
    for (const Incoming& receive : receives) {
      transfers.receives[{receive.peer, rank_, received_[receive.peer]++}] = receive.bytes;
    }
    return last_ticket_;
  }

  std::optional<int> finish(Ticket ticket, const Patience& patience) override {
    const auto wait = [&](int peer, const auto& ready) {
      const auto locked = [&] {
        const std::lock_guard lock(links_.mutex);
        return ready();
      };
      Patience sleepy = patience;
      sleepy.spin = Seconds(0.001);
      return sleepy.wait_for(peer, locked);
    };
    const Transfers transfers = std::move(open_.extract(ticket).mapped());
    for (const auto& receive : transfers.receives) {
      const int peer = std::get<0>(receive.first);
      if (!wait(peer, [&] { return take(receive.first, receive.second); })) return peer;
    }
    for (const MessageId& id : transfers.sends) {
      const int peer = std::get<1>(id);
      if (!wait(peer, [&] { return !links_.messages.contains(id); })) return peer;
    }
    return std::nullopt;
  }

  void post(int peer, Channel channel, std::string bytes) override {
    const std::lock_guard lock(links_.mutex);
    links_.posted[{peer, channel}].push_back({rank_, std::move(bytes)});
  }

  std::optional<RankMessage> poll(Channel channel, int from) override {
    const std::lock_guard lock(links_.mutex);
    std::deque<RankMessage>& posted = links_.posted[{rank_, channel}];
    const auto found = std::ranges::find_if(posted, [&](const RankMessage& message) {
      return from == kAnyRank || message.from == from;
    });
    if (found == posted.end()) return std::nullopt;
    RankMessage message = std::move(*found);
    posted.erase(found);
    return message;
  }

  bool flushed(Channel /*channel*/) override { return true; }

 private:
  struct Transfers {
    std::vector<MessageId> sends;
    std::map<MessageId, std::span<std::byte>> receives;
  };

  bool take(const MessageId& id, std::span<std::byte> to) {
    const auto message = links_.messages.extract(id);
    if (message.empty()) return false;
    if (message.mapped().size() > to.size()) throw std::length_error("message truncated");
    std::ranges::copy(message.mapped(), to.begin());
    return true;
  }

  Links& links_;
  int rank_;
  std::map<int, int64_t> sent_;  // by peer
  std::map<int, int64_t> received_;
  std::map<Ticket, Transfers> open_;
  Ticket last_ticket_ = 0;
};

}  // namespace

void run_on_ranks(int size, const std::function<void(std::shared_ptr<Transport>)>& body) {
  Links links{size};
  std::vector<std::future<void>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] =
        std::async(std::launch::async, body, std::make_shared<ThreadTransport>(links, rank));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace tandem::test
