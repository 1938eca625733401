"""--kv-cache-dtype fp8 halves the cache, and moves the answer by no more than its rounding."""

import pytest

from tests.support.checkpoints import published_tensors, small_config, write_model
from tests.support.families import V2_LITE, V3_2
from tests.support.reference import GREEDY, continue_ids, random_prompt

DENSE = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "num_attention_heads": 2}
MODELS = {
    "gqa": small_config("qwen3", (4, 2), head_dim=64),
    "mla": V2_LITE | DENSE | {"num_key_value_heads": 2},
    "indexer": V3_2 | DENSE | {"num_key_value_heads": 2, "index_topk": 64},
}


@pytest.mark.parametrize("family", MODELS)
def test_half_the_bytes_and_nearly_the_same_answer(tmp_path, family, device):
    model = write_model(tmp_path, MODELS[family], published_tensors(MODELS[family]), dtype=None)
    words = (model, random_prompt(40), 4, *GREEDY, "--max-num-batched-tokens", 24)
    wide, narrow = (
        continue_ids(*words, "--kv-cache-dtype", dtype, ranks=2, device=device)
        for dtype in ("auto", "fp8")
    )
    assert 0.5 < narrow["ranks"][0]["kv_bytes"] / wide["ranks"][0]["kv_bytes"] <= 0.55

    exact, rounded = (
        {top["id"]: top["logprob"] for top in answer["logprobs"][0]["top"]}
        for answer in (wide, narrow)
    )
    errors = [abs(rounded[token] - exact[token]) for token in exact.keys() & rounded.keys()]
    # A value is off by at most a sixteenth, and so a logit by about that share of the logits' size.
    assert len(errors) > len(exact) / 2
    assert 0 < max(errors) < max(map(abs, exact.values())) / 16
