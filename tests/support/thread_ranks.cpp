#include "tests/support/thread_ranks.hpp"

#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace tandem::test {
namespace {

struct Links {
  int size;
  std::mutex mutex;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> queues;  // by (from, to)
  std::map<std::pair<int, Channel>, std::deque<Letter>> letters;             // by recipient
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Links& links, int rank) : links_(links), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return links_.size; }
  std::string library() const override { return "threads"; }

  std::optional<int> exchange(std::span<const Outgoing> sends, std::span<const Incoming> receives,
                              const Patience& patience) override {
    const auto wait = [&](int peer, const auto& ready) {
      const auto locked = [&] {
        const std::lock_guard lock(links_.mutex);
        return ready();
      };
      Patience sleepy = patience;
      sleepy.spin = Seconds(0.001);
      return sleepy.wait_for(peer, locked);
    };
    for (const Outgoing& send : sends) {
      const std::lock_guard lock(links_.mutex);
      links_.queues[{rank_, send.peer}].emplace_back(send.bytes.begin(), send.bytes.end());
    }
    for (const Incoming& receive : receives) {
      if (!wait(receive.peer, [&] { return take(receive); })) return receive.peer;
    }
    for (const Outgoing& send : sends) {
      if (!wait(send.peer, [&] { return links_.queues[{rank_, send.peer}].empty(); }))
        return send.peer;
    }
    return std::nullopt;
  }

  void post(int peer, Channel channel, std::string bytes) override {
    const std::lock_guard lock(links_.mutex);
    links_.letters[{peer, channel}].push_back({rank_, std::move(bytes)});
  }

  std::optional<Letter> poll(Channel channel, int from) override {
    const std::lock_guard lock(links_.mutex);
    std::deque<Letter>& letters = links_.letters[{rank_, channel}];
    const auto found = std::ranges::find_if(
        letters, [&](const Letter& letter) { return from == kAnyRank || letter.from == from; });
    if (found == letters.end()) return std::nullopt;
    Letter letter = std::move(*found);
    letters.erase(found);
    return letter;
  }

  bool flushed(Channel /*channel*/) override { return true; }

 private:
  bool take(const Incoming& receive) {
    auto& queue = links_.queues[{receive.peer, rank_}];
    if (queue.empty()) return false;
    if (queue.front().size() > receive.bytes.size()) throw std::length_error("message truncated");
    std::ranges::copy(queue.front(), receive.bytes.begin());
    queue.pop_front();
    return true;
  }

  Links& links_;
  int rank_;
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
