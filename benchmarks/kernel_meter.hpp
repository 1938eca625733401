#pragma once

#include <functional>
#include <string>

#include "benchmarks/kernel_rig.hpp"

namespace tandem::bench {

/// A card's limits, as measured.
struct Card {
  double bytes_s = 0;
  double flops_s = 0;
};

/// Times a copy, and a GEMM of squares of that `side`. Prints the rates as a line of JSON.
Card measure_card(Backend& gpu, Rig& rig, int side);

/// The least that an op must do: each input read once, and each output written once.
struct Work {
  double bytes = 0;
  double flops = 0;
};

class Meter {
 public:
  Meter(Rig& rig, Card card) : rig_(rig), card_(card) {}

  /// Prints a line of JSON with the time of `op`, and the least that each limit allows.
  void measure(const std::string& name, int rows, Work work, const std::function<void()>& op);

 private:
  Rig& rig_;
  Card card_;
};

}  // namespace tandem::bench
