#pragma once

#include <cstdint>

#include "backend/backend.hpp"
#include "backend/cpu/input_rounder.hpp"
#include "core/arena.hpp"

namespace tandem {

/// Backend::add_experts. It sorts the choices by expert, and runs them in waves of as many whole
/// experts as its scratch memory holds. A wave is two GEMMs, each spread over all threads, and
/// a step of decoding is one wave. A row's terms are added in the order of their experts.
class ExpertMixer {
 public:
  /// The op's arguments.
  struct Call {
    TensorView activation;
    const ExpertChoice* choices;
    int32_t chosen;
    const Experts& experts;
    TensorView partial;
    const InputRounder& round;
  };

  /// In a wave.
  static int64_t most_rows(const OpLimits& limits);

  ExpertMixer() = default;
  ExpertMixer(const OpLimits& limits, Arena& arena);

  void run(Workers& workers, const Call& call);

 private:
  void sort_choices(const Call& call);
  void run_wave(Workers& workers, const Call& call, Range experts);

  int32_t* sorted_ = nullptr;  // indices of this rank's choices
  int32_t* starts_ = nullptr;  // expert e has those from starts_[e] to starts_[e + 1]
  // A row for each choice of a wave.
  TensorView outer_;  // the expert's input, and then its output
  TensorView inner_;  // gate and up
};

}  // namespace tandem
