// Where NVIDIA's libraries are found, with a stand-in for them.

#include "backend/cuda/shared_library.hpp"

#include <optional>

#include "tests/support/errors.hpp"
#include "tests/support/files.hpp"
#include "tests/support/scoped_variable.hpp"

namespace tandem::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSoname = "libstand-in.so.13";

class Search : public testing::Test {
 protected:
  void set(const char* name, const std::string& value) { variable_.emplace(name, value.c_str()); }

  void install(const fs::path& folder) {
    fs::create_directories(root_ / folder);
    fs::copy_file(TANDEM_STAND_IN, root_ / folder / kSoname);
  }

  static int load() { return SharedLibrary({kSoname}, "install it").get<int()>("stand_in")(); }

  const TempFolder folder_;
  const fs::path root_ = folder_.path();

 private:
  std::optional<ScopedVariable> variable_;
};

TEST_F(Search, FindsAToolkit) {
  install("lib64");
  set("CUDA_HOME", root_);
  EXPECT_EQ(load(), 13);
}

TEST_F(Search, FindsAWheelOfThePythonOnPath) {
  install("lib/python3.12/site-packages/nvidia/cu13/lib");
  fs::create_directory(root_ / "bin");
  set("PATH", "/nowhere:" + (root_ / "bin").string());
  EXPECT_EQ(load(), 13);
}

TEST_F(Search, FindsAUsersWheel) {
  install(".local/lib/python3.11/site-packages/nvidia/cublas/lib");
  set("HOME", root_);
  EXPECT_EQ(load(), 13);
}

TEST_F(Search, PassesOverABrokenFile) {
  folder_.write(fs::path("nvidia/cu13/lib") / kSoname, "cut short");
  set("PYTHONPATH", root_);
  EXPECT_THAT(load, Fails(ErrorKind::kDevice, "nvidia/cu13/lib", "install it"));
  install("nvidia/nccl/lib");
  EXPECT_EQ(load(), 13);
}

TEST_F(Search, IgnoresRelativeFolders) {
  install("lib64");
  set("CUDA_HOME", fs::relative(root_));
  EXPECT_THAT(load, Fails(ErrorKind::kDevice, kSoname, "install it"));
}

}  // namespace
}  // namespace tandem::test
