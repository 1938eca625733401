#pragma once

#include <stdexcept>

#include "backend/backend.hpp"
#include "comm/communicator.hpp"

namespace tandem {

/// The group of one rank, on any backend.
class SoloCommunicator final : public Communicator {
 public:
  explicit SoloCommunicator(Backend& backend) : backend_(backend) {}

  DType reduce_type() const override { return DType::kFloat32; }
  void all_reduce(TensorView /*partial*/) override {}
  void reduce_scatter(TensorView /*partial*/, std::span<const Range> /*shares*/) override {}
  void all_gather_rows(TensorView /*rows*/, std::span<const Range> /*shares*/) override {}

  void all_gather(const void* mine, void* all, size_t bytes) override {
    const auto words = static_cast<int64_t>(bytes / sizeof(float));
    backend_.copy(TensorView::dense(const_cast<void*>(mine), DType::kFloat32, 1, words),
                  TensorView::dense(all, DType::kFloat32, 1, words));
  }

  void send(const void* /*data*/, size_t /*bytes*/, int /*member*/) override { no_peer(); }
  void receive(void* /*data*/, size_t /*bytes*/, int /*member*/) override { no_peer(); }

 private:
  static void no_peer() { throw std::logic_error("a rank that is alone has no peer"); }

  Backend& backend_;
};

}  // namespace tandem
