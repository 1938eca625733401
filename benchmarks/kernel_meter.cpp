#include "benchmarks/kernel_meter.hpp"

#include <cuda_runtime.h>
#include <fmt/format.h>

#include <cmath>
#include <cstdio>

#include "backend/cuda/cuda_error.hpp"

namespace tandem::bench {
namespace {

void print(const std::string& fields) {
  fmt::print("{{{}}}\n", fields);
  std::fflush(stdout);
}

}  // namespace

Card measure_card(Backend& gpu, Rig& rig, int side) {
  const auto bytes = static_cast<int64_t>(rig.effort().pool_bytes);
  const double copy_s = rig.seconds_in_queue([&] {
    cuda::check(
        cudaMemcpyAsync(rig.output(1, bytes / 2).data, rig.activations(1, bytes / 2).data, bytes,
                        cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(gpu.native_stream())),
        "run a copy");
  });
  const auto weight = rig.matrices({side, side, DType::kBFloat16});
  const double product_s = rig.seconds_in_queue(
      [&] { gpu.linear(rig.activations(side, side), weight(), nullptr, rig.output(side, side)); });

  const Card card{2.0 * bytes / copy_s, 2 * std::pow(side, 3) / product_s};
  print(fmt::format(R"("card": "{}", "memory_bytes": {}, "copy_bytes_s": {}, "matrix_flops_s": {})",
                    gpu.info().description, gpu.memory().total, card.bytes_s, card.flops_s));
  return card;
}

void Meter::measure(const std::string& name, int rows, Work work, const std::function<void()>& op) {
  const double seconds = rig_.seconds_in_graph(op);
  print(fmt::format(R"("kernel": "{}", "rows": {}, "seconds": {}, "memory_s": {}, "matrix_s": {})",
                    name, rows, seconds, work.bytes / card_.bytes_s, work.flops / card_.flops_s));
}

}  // namespace tandem::bench
