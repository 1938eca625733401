#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <numeric>
#include <random>

#include "tests/checkpoint/slices.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"
#include "util/strings.hpp"

namespace {
bool kernel_can_populate = true;
}

// The linker sends the library's madvise here, so that a kernel before 5.14 can be imitated.
extern "C" int __real_madvise(void* address, size_t length, int advice);
extern "C" int __wrap_madvise(void* address, size_t length, int advice) {
  if (kernel_can_populate) return __real_madvise(address, length, advice);
  errno = EINVAL;
  return -1;
}

namespace tandem::test {
namespace {

namespace fs = std::filesystem;

int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

class Read : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { kernel_can_populate = GetParam(); }
  void TearDown() override { kernel_can_populate = true; }

  /// A checkpoint of one matrix "w" at an odd address: `data`, and then zeros.
  std::unique_ptr<Checkpoint> store(DType type, int64_t rows, int64_t cols,
                                    const std::string& data = "") {
    shape = {rows, cols};
    const uint64_t bytes = rows * cols * size_of(type);
    const char* dtype = type == DType::kFloat32 ? "F32" : type == DType::kFloat16 ? "F16" : "BF16";
    std::string header =
        "{" + entry("w", dtype, std::to_string(rows) + "," + std::to_string(cols), 0, bytes) + "}";
    if (header.size() % 2 == 0) header += ' ';
    file = folder.write("model.safetensors", safetensors(header, data));
    fs::resize_file(file, 8 + header.size() + bytes);
    return open_checkpoint(folder.path());
  }

  void read_whole(const Checkpoint& checkpoint, const RowSink& sink) const {
    checkpoint.read("w", shape, {0, shape[0]}, {0, shape[1]}, sink);
  }

  TempFolder folder;
  fs::path file;
  Shape shape;
};

TEST_P(Read, GivesAnySliceOfEachType) {
  std::vector<float> whole(13 * 19);
  std::iota(whole.begin(), whole.end(), -100);
  std::mt19937 random(1);
  const auto range_within = [&](int64_t extent) {
    const int64_t begin = random() % extent;
    return Range{begin, begin + 1 + static_cast<int64_t>(random() % (extent - begin))};
  };
  for (const DType type : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    const auto checkpoint = store(type, 13, 19, bytes_of(whole, type));
    EXPECT_EQ(checkpoint->expect("w", shape), type);
    for (int trial = 0; trial < 100; ++trial) {
      const Range rows = range_within(13);
      const Range cols = range_within(19);
      EXPECT_EQ(read_floats(*checkpoint, "w", shape, rows, cols), cut(whole, 19, rows, cols));
    }
  }
}

TEST_P(Read, JoinsWindowsWithoutASeam) {
  std::vector<float> whole(4500 * 1001);
  std::iota(whole.begin(), whole.end(), 0);
  const auto checkpoint = store(DType::kFloat32, 4500, 1001, bytes_of(whole));
  for (const Range cols : {Range{0, 3}, Range{990, 1001}}) {
    EXPECT_EQ(read_floats(*checkpoint, "w", shape, {7, 4500}, cols),
              cut(whole, 1001, {7, 4500}, cols));
  }
}

TEST_P(Read, WindowsAreBoundedAndHoldWholeTiles) {
  for (const int64_t cols : {896, 18'944, 100'000, 1'000'000}) {
    const int64_t rows = 20'000'000 / cols;
    int windows = 0;
    read_whole(*store(DType::kBFloat16, rows, cols), [&](int64_t first, TensorView window) {
      EXPECT_LE(window.rows * window.stride_bytes(), 16 * kMiB);
      EXPECT_TRUE(first % 64 == 0 || 64 * window.stride_bytes() > 16 * kMiB) << cols;
      ++windows;
    });
    EXPECT_THAT(windows, testing::AllOf(testing::Ge(3), testing::Le(6))) << cols;
  }
}

TEST_P(Read, ResidentMemoryStaysFlat) {
  const auto checkpoint = store(DType::kBFloat16, 16'384, 4096);  // 128 MiB
  const int64_t before = resident_bytes();
  int64_t peak = 0;
  int64_t zeros = 0;
  read_whole(*checkpoint, [&](int64_t, TensorView window) {
    for (int64_t i = 0; i < window.rows; ++i) zeros += *window.row<char>(i) == 0 ? 1 : 0;
    peak = std::max(peak, resident_bytes());
  });
  EXPECT_EQ(zeros, 16'384);
  EXPECT_LT(peak - before, static_cast<int64_t>(24 * kMiB));
}

TEST_P(Read, AnEmptySliceCallsNothingAndAnOversizedOneFails) {
  const auto checkpoint = store(DType::kFloat32, 4, 4);
  const RowSink never = [](int64_t, TensorView) { ADD_FAILURE(); };
  checkpoint->read("w", shape, {4, 4}, {0, 4}, never);
  checkpoint->read("w", shape, {0, 4}, {2, 2}, never);
  EXPECT_THAT(
      [&] {
        checkpoint->read("w", shape, {0, 5}, {0, 4}, never);
      },
      Fails(ErrorKind::kSystem, "outside tensor \"w\""));
}

TEST_P(Read, AFileCutBetweenWindowsIsAnError) {
  for (const uint64_t lost : {uint64_t{1}, 12 * kMiB}) {
    const auto checkpoint = store(DType::kBFloat16, 3072, 4096);
    const uint64_t size = fs::file_size(file);
    const RowSink cutter = [&](int64_t first, TensorView) {
      EXPECT_EQ(first, 0);
      fs::resize_file(file, size - lost);
    };
    EXPECT_THAT([&] { read_whole(*checkpoint, cutter); }, Refuses(file, "changed while"));
  }
}

TEST_P(Read, AFileCutReplacedOrRemovedAfterOpeningIsAnError) {
  const auto checkpoint = store(DType::kBFloat16, 64, 4096);
  const auto reading = [&] { read_whole(*checkpoint, [](int64_t, TensorView) { ADD_FAILURE(); }); };
  const fs::path newer = folder.path() / "newer";
  fs::copy_file(file, newer);
  fs::last_write_time(newer, fs::last_write_time(file) + std::chrono::seconds(5));
  fs::resize_file(file, 100);
  EXPECT_THAT(reading, Refuses(file, "changed while"));
  fs::rename(newer, file);
  EXPECT_THAT(reading, Refuses(file, "changed while"));
  fs::remove(file);
  EXPECT_THAT(reading, Refuses(file, "is missing"));
}

TEST_P(Read, AFileOverwrittenDuringTheLastWindowIsAnError) {
  const auto checkpoint = store(DType::kBFloat16, 4, 64);
  const auto overwrite = [&](int64_t, TensorView) {
    fs::last_write_time(file, fs::last_write_time(file) + std::chrono::seconds(5));
  };
  EXPECT_THAT([&] { read_whole(*checkpoint, overwrite); }, Refuses(file, "changed while"));
}

INSTANTIATE_TEST_SUITE_P(Windows, Read, testing::Bool(),
                         [](const auto& test) { return test.param ? "mapped" : "copied"; });

}  // namespace
}  // namespace tandem::test
