#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/tensor_view.hpp"
#include "health/progress.hpp"

namespace tandem {

/// Receives consecutive rows of a slice; `first_row` counts from the slice's first row. The view
/// is read-only, may be unaligned, and is valid only during the call.
using RowSink = std::function<void(int64_t first_row, TensorView rows)>;

struct TensorInfo {
  std::string_view dtype;  // as safetensors spells it
  std::optional<DType> type;
  std::span<const int64_t> shape;
};

/// The named tensors of a model. A vector [n] is read as one row of n columns.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  /// The stored type of tensor `name`. Refuses one that is missing, is not of `shape`, or is not
  /// of floats that Tandem runs.
  virtual DType expect(std::string_view name, std::span<const int64_t> shape) const = 0;
  /// The same for one that holds integers of `type`.
  virtual void expect_integers(std::string_view /*name*/, std::span<const int64_t> /*shape*/,
                               DType /*type*/) const {}

  /// Hands `sink` the slice [rows, cols] of an expected tensor, a bounded window at a time. Each
  /// window leaves this process's resident memory before the next is read.
  virtual void read(std::string_view name, std::span<const int64_t> shape, Range rows, Range cols,
                    const RowSink& sink) const = 0;

  /// Nothing unless its files hold that tensor.
  virtual std::optional<TensorInfo> describe(std::string_view /*name*/) const { return {}; }
  bool stores(std::string_view name) const { return describe(name).has_value(); }
  virtual bool is_random() const { return false; }

  /// The files that it reads.
  virtual std::vector<std::filesystem::path> files() const { return {}; }
};

/// Indexes the safetensors files in `folder`, reading only their headers.
std::unique_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& folder,
                                            ProgressTracker* tracker = nullptr);

/// Random weights of `type` under every name and shape. A value depends only on the tensor's name
/// and its place in it, so that every layout runs the same model. With `float8`, projections are
/// FP8, as in a published checkpoint.
std::unique_ptr<Checkpoint> dummy_checkpoint(DType type, bool float8 = false);

}  // namespace tandem
