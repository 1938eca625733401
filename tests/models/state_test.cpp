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

  const RecurrentCache& recurrent =
      state.recurrent({.key_heads = 1, .value_heads = 2, .key_dim = 16, .value_dim = 32});
  EXPECT_EQ(state.sequence_bytes(), 4 * (2 * 16 * 32 + 3 * (2 * 16 + 2 * 32) + 2));

  state.allocate(*backend, DType::kFloat16, 3, 5);
  EXPECT_EQ(latent.type, DType::kFloat16);
  EXPECT_TRUE(heads.data && latent.data && recurrent.data && heads.data != latent.data);
}

}  // namespace
}  // namespace tandem
