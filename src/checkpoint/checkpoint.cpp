#include "checkpoint/checkpoint.hpp"

#include <algorithm>

#include "checkpoint/aliases.hpp"
#include "checkpoint/safetensors.hpp"
#include "checkpoint/slice.hpp"
#include "core/error.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kWindowBytes = 8 << 20;

[[noreturn]] void refuse_without_weights(const fs::path& folder) {
  if (const auto names = names_in(folder, ".safetensors"); !names.empty()) {
    if (names.size() == 1 && names.front().find("-of-") == std::string::npos) {
      refuse(
          "{} has {} but no {}; if that file holds the whole model as transformers saves it, "
          "rename it",
          folder.string(), names.front(), kSingleWeightsFile);
    }
    refuse("{} has shards such as {} but no {} to list them; download that file too",
           folder.string(), names.front(), kShardIndexFile);
  }
  if (const auto names = names_in(folder, ".gguf"); !names.empty()) {
    refuse(
        "{} has only GGUF weights ({}), which Tandem does not read; use the model's original "
        "safetensors release, with --quantization int4 for as small a model",
        folder.string(), names.front());
  }
  for (const char* suffix : {".bin", ".pth", ".pt"}) {
    for (const std::string& name : names_in(folder, suffix)) {
      if (name == "training_args.bin") continue;
      refuse(
          "{} has only PyTorch weights ({}), which Tandem does not read; convert them to "
          "safetensors with transformers' save_pretrained",
          folder.string(), name);
    }
  }
  refuse(
      "{} has no weights: neither {} nor {} is there; download them, or pass --load-format "
      "dummy for random ones",
      folder.string(), kSingleWeightsFile, kShardIndexFile);
}

/// Holds no file open between calls, as a model may have more shards than a process descriptors.
class SafetensorsCheckpoint final : public Checkpoint {
 public:
  SafetensorsCheckpoint(fs::path folder, ShardIndex index, ProgressTracker* tracker)
      : folder_(std::move(folder)), index_(std::move(index)), tracker_(tracker) {
    shards_.reserve(index_.files.size());
    places_.reserve(index_.file_of.size());
    for (const std::string& name : index_.files) add_shard(name);
  }

  DType expect(std::string_view name, std::span<const int64_t> shape) const override {
    const Place place = find(name);
    const std::optional<DType> type = place.tensor->type();
    if (!type || is_integer(*type)) {
      refuse(
          "tensor \"{}\" in {} is stored as {}, which Tandem does not run; use a BF16, F16, F32 "
          "or F8_E4M3 release of the model",
          name, place.shard->path.string(), place.tensor->dtype);
    }
    require_shape(place, shape);
    return *type;
  }

  void expect_integers(std::string_view name, std::span<const int64_t> shape,
                       DType type) const override {
    const Place place = find(name);
    if (place.tensor->type() != type) {
      refuse(
          "tensor \"{}\" in {} is stored as {}, but its quantisation packs {}; check that it and "
          "config.json are from the same model",
          name, place.shard->path.string(), place.tensor->dtype, name_of(type));
    }
    require_shape(place, shape);
  }

  void read(std::string_view name, std::span<const int64_t> shape, Range rows, Range cols,
            const RowSink& sink) const override {
    const Place place = find(name);
    require_shape(place, shape);
    const std::optional<DType> known = place.tensor->type();
    const DType type = known ? *known : expect(name, shape);
    if (rows.empty() || cols.empty()) return;
    const MatrixShape matrix(shape);
    matrix.require_slice(name, rows, cols);

    const auto element_bytes = static_cast<int64_t>(size_of(type));
    const int64_t step = rows_per_window(matrix.cols * element_bytes, kWindowBytes);
    const auto rows_from = [&](int64_t row) { return std::min(step, rows.end - row); };
    const auto offset_of = [&](int64_t row, int64_t col) {
      return place.tensor->bytes.begin + (row * matrix.cols + col) * element_bytes;
    };
    const auto window_at = [&](int64_t row) {
      return Range{offset_of(row, cols.begin), offset_of(row + rows_from(row) - 1, cols.end)};
    };

    const WeightFile file(place.shard->path);
    file.prefetch(window_at(rows.begin));
    for (int64_t row = rows.begin; row < rows.end; row += step) {
      note_progress(tracker_);
      if (row + step < rows.end) file.prefetch(window_at(row + step));
      file.visit(window_at(row), [&](std::byte* data) {
        // A cut within the window's last page fails no call, and would read as zeros.
        file.require_unchanged(place.shard->stamp);
        sink(row - rows.begin, {data, type, rows_from(row), cols.size(), matrix.cols});
      });
    }
    file.require_unchanged(place.shard->stamp);
  }

  std::optional<TensorInfo> describe(std::string_view name) const override {
    const auto found = places_.find(name);
    if (found == places_.end()) return std::nullopt;
    const StoredTensor& tensor = *found->second.tensor;
    return TensorInfo{tensor.dtype, tensor.type(), tensor.shape};
  }

  std::vector<fs::path> files() const override {
    std::vector<fs::path> paths(shards_.size());
    std::ranges::transform(shards_, paths.begin(), &Shard::path);
    std::ranges::sort(paths);
    return paths;
  }

 private:
  struct Shard {
    fs::path path;
    FileStamp stamp;
    std::vector<StoredTensor> tensors;
  };

  struct Place {
    const Shard* shard;
    const StoredTensor* tensor;
  };

  void add_shard(const std::string& name) {
    if (!is_present(folder_ / name)) {
      refuse("{} is missing, though {} lists it; download or copy that shard too",
             (folder_ / name).string(), kShardIndexFile);
    }
    const WeightFile file(folder_ / name);
    note_progress(tracker_);
    const size_t number = shards_.size();
    shards_.push_back({file.path(), file.stamp(), read_safetensors_header(file)});
    add_published_names(shards_.back().tensors);
    for (const StoredTensor& tensor : shards_.back().tensors) {
      const Place place{&shards_.back(), &tensor};
      const auto [known, is_new] = places_.try_emplace(tensor.name, place);
      // Between two shards that hold one name, the index decides.
      if (!is_new && listed_shard(tensor.name) == number) known->second = place;
    }
  }

  std::optional<size_t> listed_shard(std::string_view name) const {
    const auto found = index_.file_of.find(std::string(name));
    return found == index_.file_of.end() ? std::nullopt : std::optional(found->second);
  }

  Place find(std::string_view name) const {
    const auto found = places_.find(name);
    if (found == places_.end()) {
      if (const std::optional<size_t> number = listed_shard(name)) {
        refuse("{} lacks tensor \"{}\", which {} puts there; download both from one revision",
               shards_[*number].path.string(), name, kShardIndexFile);
      }
      refuse("the weights in {} lack tensor \"{}\"; check that they belong with its config.json",
             folder_.string(), name);
    }
    return found->second;
  }

  static void require_shape(Place place, std::span<const int64_t> shape) {
    const auto& [shard, tensor] = place;
    if (std::ranges::equal(shape, tensor->shape)) return;
    refuse(
        "tensor \"{}\" in {} has shape {}, but config.json calls for {}; check that both are from "
        "the same model",
        tensor->name, shard->path.string(), format_shape(tensor->shape), format_shape(shape));
  }

  fs::path folder_;
  ShardIndex index_;
  ProgressTracker* tracker_;
  std::vector<Shard> shards_;  // reserved in full, as `places_` points into it
  std::unordered_map<std::string_view, Place> places_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_checkpoint(const fs::path& folder, ProgressTracker* tracker) {
  for (const char* adapter : {"adapter_model.safetensors", "adapter_model.bin"}) {
    if (!is_present(folder / adapter)) continue;
    refuse(
        "{} holds an adapter, which Tandem does not apply; merge it into the model with PEFT's "
        "merge_and_unload, or move {} away if it is merged already",
        folder.string(), adapter);
  }
  // The single file wins over an index, as in transformers.
  if (is_present(folder / kSingleWeightsFile)) {
    return std::make_unique<SafetensorsCheckpoint>(folder, ShardIndex{{kSingleWeightsFile}, {}},
                                                   tracker);
  }
  if (!is_present(folder / kShardIndexFile)) refuse_without_weights(folder);
  return std::make_unique<SafetensorsCheckpoint>(folder, read_shard_index(folder / kShardIndexFile),
                                                 tracker);
}

}  // namespace tandem
