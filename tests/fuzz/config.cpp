// An input is a config.json.

#include <algorithm>

#include "models/model.hpp"
#include "tests/fuzz/target.hpp"

namespace tandem::fuzz {

bool accepts(std::string_view input) {
  return passes([&] {
    const ModelSpec spec = read_model_spec(Config::load(as_file("config.json", input)));
    const ModelShape& shape = spec.shape;
    for (const int64_t size : {shape.layers, shape.hidden, shape.query_heads, shape.kv_heads,
                               shape.head_dim, shape.ffn, shape.vocab, spec.context}) {
      require(size >= 1 && size <= INT32_MAX, "a size is positive and fits 32 bits");
    }
    require(shape.query_heads % shape.kv_heads == 0, "KV heads divide query heads");
    require(shape.experts.chosen <= shape.experts.count, "there are enough experts to choose");
  });
}

}  // namespace tandem::fuzz
