#pragma once

#include <atomic>
#include <cstddef>

namespace tandem::server {

/// The bytes of all open requests' bodies. Large ones may fill only half, and so never shut out
/// ordinary requests.
class BodyBudget {
 public:
  static constexpr size_t kLargeBytes = size_t{1} << 20;

  /// One request's part, given back when it is destroyed, on any thread.
  class Share {
   public:
    explicit Share(BodyBudget& budget) : budget_(budget) {}
    ~Share() { budget_.held_ -= bytes_; }
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;

    /// On the server's thread. False if there is no room.
    bool grow_to(size_t bytes) {
      if (bytes <= bytes_) return true;
      const size_t limit = bytes > kLargeBytes ? budget_.total_ / 2 : budget_.total_;
      if (budget_.held_ + (bytes - bytes_) > limit) return false;
      budget_.held_ += bytes - bytes_;
      bytes_ = bytes;
      return true;
    }
    bool large() const { return bytes_ > kLargeBytes; }

   private:
    BodyBudget& budget_;
    size_t bytes_ = 0;
  };

  explicit BodyBudget(size_t total) : total_(total) {}

 private:
  const size_t total_;
  std::atomic<size_t> held_ = 0;
};

}  // namespace tandem::server
