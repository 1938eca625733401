// The op suite on a real GPU, and what the real runtime and libraries can show without one.

#include <dlfcn.h>

#include "backend/cuda/cublas.hpp"
#include "tests/backend/cuda_subjects.hpp"
#include "tests/support/errors.hpp"

#ifdef TANDEM_HAVE_NCCL
#include "comm/nccl/nccl_api.hpp"
#endif

namespace tandem::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Cuda, Ops, testing::ValuesIn(cuda_subjects(missing_gpu)), subject_name);

TEST(RealCuda, ProbeAnswersWhereThereIsNoDriver) {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "this machine has a driver";
  const CudaProbe probe = probe_cuda();
  EXPECT_EQ(probe.state, CudaProbe::State::kAbsent);
  EXPECT_EQ(probe.reason, "no NVIDIA driver is installed");
  EXPECT_THAT([] { make_cuda_backend(0, DType::kBFloat16); },
              Fails(ErrorKind::kDevice, "no NVIDIA driver"));
}

// Loading throws if any symbol is missing.

TEST(RealCuda, CublasHasEverySymbol) {
  EXPECT_STREQ(cuda::CublasApi::load().status_string(CUBLAS_STATUS_NOT_SUPPORTED),
               "the requested functionality is not supported");
}

#ifdef TANDEM_HAVE_NCCL
TEST(RealCuda, NcclHasEverySymbol) {
  const NcclApi api = NcclApi::load();
  EXPECT_THAT([&] { api.check(ncclInvalidUsage, "start"); },
              Fails(ErrorKind::kDevice, "NCCL could not start: invalid usage"));
}
#endif

}  // namespace
}  // namespace tandem::test
