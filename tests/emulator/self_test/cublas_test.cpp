#include <cublas_v2.h>

#include "backend/cuda/shared_library.hpp"
#include "tests/emulator/self_test/support.hpp"
#include "tests/support/errors.hpp"

namespace tandem::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsNan;

using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

struct Operand {
  void* data;
  int leading;
  cublasOperation_t op = CUBLAS_OP_N;
  cudaDataType type = CUDA_R_32F;
};

class Cublas : public testing::Test {
 protected:
  Cublas() { cublasCreate(&handle); }
  ~Cublas() override { cublasDestroy(handle); }

  cublasStatus_t gemm(int m, int n, int k, Operand a, Operand b, Operand c, float alpha = 1,
                      float beta = 0) const {
    return library.get<GemmEx>("cublasGemmEx")(
        handle, a.op, b.op, m, n, k, &alpha, a.data, a.type, a.leading, b.data, b.type, b.leading,
        &beta, c.data, c.type, c.leading, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  }

  const SharedLibrary library{{"libcublas.so.13"}, "install it"};
  cublasHandle_t handle = nullptr;
  // Column-major with a leading dimension of 2: [1 3 5; 2 4 6]. With 3: [1 4; 2 5; 3 6].
  const DeviceArray<float> six{std::vector<float>{1, 2, 3, 4, 5, 6}};
  const DeviceArray<float> out{4};
};

TEST_F(Cublas, MultipliesColumnMajorMatricesInEveryForm) {
  const Operand c{out.get(), 2};
  ASSERT_EQ(gemm(2, 2, 3, {six.get(), 2}, {six.get(), 3}, c), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(out.read(), ElementsAre(22, 28, 49, 64));
  gemm(2, 2, 3, {six.get(), 3, CUBLAS_OP_T}, {six.get(), 3}, c);
  EXPECT_THAT(out.read(), ElementsAre(14, 32, 32, 77));
  gemm(2, 2, 3, {six.get(), 2}, {six.get(), 2, CUBLAS_OP_T}, c);
  EXPECT_THAT(out.read(), ElementsAre(35, 44, 44, 56));
  gemm(2, 2, 3, {six.get(), 3, CUBLAS_OP_T}, {six.get(), 2, CUBLAS_OP_T}, c, 2, -1);
  EXPECT_THAT(out.read(), ElementsAre(2 * 22 - 35, 2 * 49 - 44, 2 * 28 - 44, 2 * 64 - 56));
}

TEST_F(Cublas, WaitsOnItsStreamAndLeavesPaddingAlone) {
  const OwnedStream stream;
  cublasSetStream(handle, stream);
  gemm(1, 2, 1, {six.get() + 1, 1}, {six.get(), 3}, {out.get(), 3});
  EXPECT_THAT(out.read(), Each(IsNan()));
  EXPECT_THAT(out.read(stream), ElementsAre(2, IsNan(), IsNan(), 8));
}

TEST_F(Cublas, SumsBfloat16InFloatAndRoundsOnce) {
  const DeviceArray<__nv_bfloat16> ones(std::vector<__nv_bfloat16>(259, 1.0F));
  const DeviceArray<__nv_bfloat16> rounded(1);
  const Operand a{ones.get(), 259, CUBLAS_OP_T, CUDA_R_16BF};
  const Operand b{ones.get(), 259, CUBLAS_OP_N, CUDA_R_16BF};
  gemm(1, 1, 259, a, b, {out.get(), 1});
  gemm(1, 1, 259, a, b, {rounded.get(), 1, CUBLAS_OP_N, CUDA_R_16BF});
  EXPECT_EQ(out.read()[0], 259);
  EXPECT_EQ(static_cast<float>(rounded.read()[0]), 260);
}

TEST_F(Cublas, RefusesShortLeadingDimensions) {
  const Operand a{six.get(), 2};
  const Operand b{six.get(), 3};
  const Operand c{out.get(), 2};
  EXPECT_EQ(gemm(2, 2, 3, {six.get(), 2, CUBLAS_OP_T}, b, c), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(gemm(2, 2, 3, a, {six.get(), 2}, c), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(gemm(2, 2, 3, a, b, {out.get(), 1}), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(gemm(2, 2, 0, a, {six.get(), 0}, c), CUBLAS_STATUS_INVALID_VALUE);
}

TEST_F(Cublas, RefusesMixedTypes) {
  const auto with = [&](cudaDataType a, cudaDataType b, cudaDataType c) {
    return gemm(1, 1, 1, {six.get(), 1, CUBLAS_OP_N, a}, {six.get(), 1, CUBLAS_OP_N, b},
                {out.get(), 1, CUBLAS_OP_N, c});
  };
  EXPECT_EQ(with(CUDA_R_16F, CUDA_R_16F, CUDA_R_32F), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(with(CUDA_R_16BF, CUDA_R_32F, CUDA_R_32F), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(with(CUDA_R_16BF, CUDA_R_16BF, CUDA_R_16F), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(Cublas, CatchesMatricesInTheWrongPlace) {
  float host = 1;
  EXPECT_DEATH(gemm(2, 2, 3, {six.get(), 3}, {six.get(), 3}, {out.get(), 2}),
               "matrix A .* 32 bytes at offset 0 .* out of bounds");
  EXPECT_DEATH(gemm(1, 1, 1, {six.get(), 1}, {&host, 1}, {out.get(), 1}), "matrix B .* pageable");
  EXPECT_DEATH(gemm(1, 1, 1, {six.get(), 1}, {out.get(), 1}, {out.get(), 1}), "overlaps an input");
}

TEST_F(Cublas, TakesBlocksOfOneArrayUnlessTheyShareAnElement) {
  const Operand two{six.get() + 1, 1};
  gemm(1, 2, 1, two, {six.get(), 3}, {six.get() + 2, 3});
  EXPECT_THAT(six.read(), ElementsAre(1, 2, 2, 4, 5, 8));
  EXPECT_DEATH(gemm(1, 2, 1, two, {six.get(), 3}, {six.get() + 2, 1}), "overlaps an input");
}

TEST_F(Cublas, CatchesAWorkspaceThatWouldBeLost) {
  EXPECT_EQ(cublasSetWorkspace(handle, six.get() + 1, 4), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(cublasSetWorkspace(handle, six.get(), 4), CUBLAS_STATUS_SUCCESS);
  EXPECT_DEATH(cublasSetStream(handle, nullptr), "discards the workspace");
}

TEST_F(Cublas, CanBeMissingAndExportsOnlyTheRealNames) {
  EXPECT_THAT([&] { library.get<void()>("cublasCreate"); },
              Fails(ErrorKind::kDevice, "no function cublasCreate"));
  const ScopedVariable missing("TANDEM_EMULATOR_MISSING", "libcublas");
  EXPECT_THAT([] { const SharedLibrary absent({"libcublas.so.13"}, "install it"); },
              Fails(ErrorKind::kDevice, "libcublas.so.13", "install it"));
}

TEST_F(Cublas, NeedsItsOwnWorkspaceInACapture) {
  const OwnedStream stream;
  cublasSetStream(handle, stream);
  const auto capture = [&] {
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    gemm(2, 2, 3, {six.get(), 2}, {six.get(), 3}, {out.get(), 2});
  };
  EXPECT_DEATH(capture(), "give it a workspace");
}

}  // namespace
}  // namespace tandem::test
