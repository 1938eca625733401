// What the loader asks of a checkpoint, given the config of a published model.

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "checkpoint/safetensors.hpp"
#include "models/model.hpp"
#include "tests/support/files.hpp"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

/// Has every tensor, and notes which are asked for.
class Recorder final : public Checkpoint {
 public:
  Recorder(Names& asked, bool float8)
      : asked_(asked), values_(dummy_checkpoint(DType::kBFloat16, float8)) {}

  DType expect(std::string_view name, std::span<const int64_t> shape) const override {
    asked_.emplace(name);
    return values_->expect(name, shape);
  }
  void read(std::string_view name, std::span<const int64_t>, Range, Range,
            const RowSink&) const override {
    ADD_FAILURE() << name << " was read before loading began";
  }

 private:
  Names& asked_;
  std::unique_ptr<Checkpoint> values_;
};

struct Declared {
  Names names;
  double bytes = 0;
  double step_bytes = 0;
};

/// The last rank's weights.
Declared declare(const fs::path& folder, int ranks = 1) {
  const Config config = Config::load(folder / "config.json");
  const ModelSpec spec = read_model_spec(config);
  Declared declared;
  const Recorder checkpoint(declared.names, config.has("quantization_config"));
  const std::vector<std::string> hosts(ranks, "a");
  const Layout layout = make_layout(spec.shape, {.tensor = ranks}, hosts);
  Weights weights(checkpoint, spec.shape, layout.shards.back());
  spec.build(weights);
  const ShardCost cost = weights.cost(ElementTypes::on(false, DType::kBFloat16));
  const ExpertShape& experts = spec.shape.experts;
  declared.bytes = cost.weight_bytes();
  declared.step_bytes =
      cost.decode_bytes(1.0 * experts.chosen / std::max<int64_t>(experts.count, 1));
  return declared;
}

fs::path shape_folder(const char* name) {
  return demo_model().parent_path().parent_path() / "configs" / "models" / name;
}

TEST(PublishedModels, CoderV2LiteIsAskedForExactlyItsIndex) {
  const std::optional<fs::path> models = published_models();
  if (!models) GTEST_SKIP() << "TANDEM_TEST_MODELS is not set";
  const fs::path folder = *models / "DeepSeek-Coder-V2-Lite";
  Names listed;
  for (const auto& entry : read_shard_index(folder / "model.safetensors.index.json").file_of) {
    listed.insert(entry.first);
  }
  for (const int ranks : {1, 3}) {
    EXPECT_THAT(declare(folder, ranks).names, testing::ContainerEq(listed));
  }
}

TEST(PublishedModels, OurShapesDeclareWhatThePublishedConfigsDo) {
  const std::optional<fs::path> models = published_models();
  if (!models) GTEST_SKIP() << "TANDEM_TEST_MODELS is not set";
  for (const auto& [ours, theirs] : {std::pair("deepseek-v2-lite", "DeepSeek-V2-Lite"),
                                     std::pair("deepseek-v3", "DeepSeek-R1")}) {
    EXPECT_EQ(declare(shape_folder(ours)).bytes, declare(*models / theirs).bytes) << theirs;
  }
}

TEST(PublishedModels, V3IsNeverAskedForItsMtpLayer) {
  const Names names = declare(shape_folder("deepseek-v3")).names;
  EXPECT_TRUE(names.contains("model.layers.60.mlp.experts.255.down_proj.weight_scale_inv"));
  EXPECT_TRUE(std::ranges::none_of(
      names, [](const std::string& name) { return name.starts_with("model.layers.61."); }));
}

TEST(PublishedModels, ADecodeStepCountsOnlyTheChosenExperts) {
  // Worked out from the configs: every tensor but the embedding and the unchosen experts.
  EXPECT_NEAR(declare(shape_folder("deepseek-v2-lite")).step_bytes / 4'902'874'112, 1, 0.01);
  EXPECT_NEAR(declare(shape_folder("deepseek-v3")).step_bytes / 37'668'489'568, 1, 0.01);
}

}  // namespace
}  // namespace tandem::test
