#include "layers/state.hpp"

#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.hpp"

namespace tandem {
namespace {

TEST(ModelState, GivesEachDeclarationMemoryOfItsOwnSize) {
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  ModelState state;
  const KvCache& heads = state.paged({.kv_heads = 2, .head_dim = 64});
  const KvCache& latent = state.paged({.kv_heads = 1, .head_dim = 96, .latent_dim = 64});
  EXPECT_EQ(state.page_bytes(DType::kFloat16), kPageTokens * 2 * (2 * 2 * 64 + 96));
  EXPECT_TRUE(state.rewindable());

  const Buffer& recurrent = state.per_sequence(1000);
  EXPECT_EQ(state.sequence_bytes(), 1000);
  EXPECT_FALSE(state.rewindable());

  state.allocate(*backend, DType::kFloat16, 3, 5);
  EXPECT_EQ(latent.type, DType::kFloat16);
  EXPECT_TRUE(heads.data && latent.data && recurrent && heads.data != latent.data);
}

}  // namespace
}  // namespace tandem
