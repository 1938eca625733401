#pragma once

// MLA, experts and FP8 GEMMs, at the shapes of DeepSeek-V2-Lite on one GPU and of
// DeepSeek-V3 on one of eight. `small` shrinks them for the emulator.

#include "benchmarks/kernel_meter.hpp"

namespace tandem::bench {

OpLimits deepseek_limits(bool small);

/// `gpu` has reserved `deepseek_limits(small)`.
void time_deepseek_kernels(Backend& gpu, Rig& rig, Meter& meter, bool small);

}  // namespace tandem::bench
