// The GPU's int8 groups against the host's, which tests/comm holds to the exact sums.

#include "kernels/cuda/wire.hpp"

#include <cmath>
#include <cstring>

#include "tests/backend/cuda_subjects.hpp"

namespace tandem::test {
namespace {

class Int8Wire : public Ops {
 protected:
  static constexpr int64_t kCols = 70;

  cudaStream_t stream() { return static_cast<cudaStream_t>(device()->native_stream()); }

  static TensorView view_of(std::vector<float>& values) {
    return TensorView::dense(values.data(), DType::kFloat32, std::ssize(values) / kCols, kCols);
  }

  /// Packs on the GPU, and expects the bytes that the host makes of `sum`.
  const Int8Group* pack(const Grid& values, Range which, const Int8Group* addend,
                        std::vector<float> sum) {
    std::vector<Int8Group> expected(which.size() + 1, Int8Group{7});
    Int8Group* groups = device().put(expected);
    EXPECT_EQ(cuda::pack_int8(stream(), device().put(values, activation()), which, addend, groups),
              cudaSuccess);
    pack_int8(view_of(sum), which, expected.data());
    EXPECT_EQ(std::memcmp(device().get(groups, expected.size()).data(), expected.data(),
                          expected.size() * sizeof(Int8Group)),
              0);
    return groups;
  }
};

INSTANTIATE_TEST_SUITE_P(Cuda, Int8Wire, testing::ValuesIn(fast_cuda_subjects()), subject_name);

TEST_P(Int8Wire, PacksAddsAndUnpacksAsTheHostDoes) {
  constexpr Range kAll{0, 9};
  Grid first = random(3, kCols, activation(), 50);
  for (int col = 32; col < 64; ++col) first.at(1, col) = 0;
  const Grid second = random(3, kCols, activation());
  std::vector<float> sum(first.values.begin(), first.values.end());
  pack(first, {2, 7}, nullptr, sum);
  const Int8Group* alone = pack(first, kAll, nullptr, sum);
  sum.assign(second.values.begin(), second.values.end());
  unpack_int8(device().get(alone, 9).data(), kAll, true, view_of(sum));
  const Int8Group* both = pack(second, kAll, alone, sum);

  unpack_int8(device().get(alone, 9).data(), kAll, false, view_of(sum));
  unpack_int8(device().get(both, 9).data(), kAll, true, view_of(sum));
  Grid expected = first;
  expected.values.assign(sum.begin(), sum.end());
  const TensorView out = device().blank(3, kCols, activation());
  EXPECT_EQ(cuda::unpack_int8(stream(), alone, both, out), cudaSuccess);
  EXPECT_TRUE(within(device().get(out), stored_as(activation(), exactly(expected))));
}

TEST_P(Int8Wire, PassesOnWhatIsNotFinite) {
  Grid values = random(1, kCols, activation());
  values.at(0, 5) = NAN;
  values.at(0, 69) = INFINITY;
  const Int8Group* groups =
      pack(values, {0, 3}, nullptr, {values.values.begin(), values.values.end()});
  const TensorView out = device().blank(1, kCols, activation());
  EXPECT_EQ(cuda::unpack_int8(stream(), groups, nullptr, out), cudaSuccess);
  const Grid seen = device().get(out);
  for (int col = 0; col < kCols; ++col)
    EXPECT_EQ(std::isnan(seen.at(0, col)), col / 32 != 1) << col;
}

}  // namespace
}  // namespace tandem::test
