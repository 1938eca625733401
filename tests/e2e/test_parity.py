"""Small random checkpoints give transformers' log-probabilities, however they are split."""

import pytest
import torch

from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    GREEDY,
    assert_greedy_parity,
    continue_ids,
    largest_difference,
    logprob_error,
    random_prompt,
    reference_logits,
    rounding_tolerance,
)

YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BIASES = {"attention_bias": True, "mlp_bias": True}


def check_exact(folder, *options, ranks, prompt_length=37):
    answer = continue_ids(
        folder, random_prompt(prompt_length), 14, *GREEDY, *FLOAT32, *options, ranks=ranks
    )
    assert_greedy_parity(answer, reference_logits(folder, answer))
    return answer


@pytest.mark.parametrize(
    ("heads", "ranks"),
    [
        ((14, 2), 1),
        ((14, 2), 2),
        ((14, 2), 3),
        ((14, 2), 4),
        ((28, 4), 3),
        ((28, 4), 8),
        ((2, 1), 3),
    ],
    ids=str,
)
def test_qwen2_on_any_rank_count(tmp_path, heads, ranks):
    check_exact(write_model(tmp_path, small_config("qwen2", heads)), ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(small_config("qwen3", head_dim=32), id="qwen3"),
        pytest.param(small_config("qwen3", head_dim=32, attention_bias=True), id="qwen3-bias"),
        pytest.param(small_config("llama", (9, 3), tie_word_embeddings=True), id="llama-tied"),
        pytest.param(small_config("llama", (4, 4), **BIASES), id="llama-biases"),
    ],
)
def test_other_families(tmp_path, config, ranks):
    check_exact(write_model(tmp_path, config), ranks=ranks)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        pytest.param("qwen2", {"rope_theta": 500}, id="theta-v4"),
        pytest.param(
            "qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}, id="theta-v5"
        ),
        pytest.param(
            "llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, id="linear"
        ),
        pytest.param("qwen2", {"rope_scaling": {"type": "yarn", **YARN}}, id="yarn-v4"),
        pytest.param(
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "beta_fast": 8, **YARN}},
            id="yarn-v5",
        ),
        pytest.param("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, id="llama3-v4"),
        pytest.param(
            "llama",
            {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}},
            id="llama3-v5",
        ),
    ],
)
def test_rope_settings(tmp_path, family, rope):
    answer = check_exact(
        write_model(tmp_path / "set", small_config(family, **rope)), ranks=1, prompt_length=150
    )
    unset = write_model(tmp_path / "unset", small_config(family))
    assert logprob_error(answer, reference_logits(unset, answer)) > 50 * EXACT_TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "files", "spelling"),
    [
        (torch.float16, 1, {"torch_dtype": "float16"}),
        (torch.float32, 3, {"dtype": "float32"}),
        # The tensors' own headers count, not the config.
        (torch.float32, 1, {"dtype": "bfloat16", "tie_word_embeddings": True}),
        (torch.bfloat16, 4, {"torch_dtype": "bfloat16", "tie_word_embeddings": True}),
    ],
    ids=["fp16", "fp32-3-files", "fp32-called-bf16", "bf16-4-files-tied"],
)
def test_stored_forms(tmp_path, dtype, files, spelling):
    check_exact(write_model(tmp_path, small_config(**spelling), dtype=dtype, files=files), ranks=2)


@pytest.mark.parametrize(("budget", "ranks"), [(1, 1), (7, 2), (64, 1)])
def test_chunked_prefill(tmp_path, budget, ranks):
    options = ("--max-num-batched-tokens", budget, "--max-num-seqs", 1)
    check_exact(write_model(tmp_path, small_config()), *options, ranks=ranks, prompt_length=130)


def test_a_thread_count_that_divides_nothing(tmp_path):
    answer = check_exact(write_model(tmp_path, small_config()), "--threads", 3, ranks=1)
    assert answer["ranks"][0]["threads"] == 3


QWEN2_64 = small_config("qwen2", (7, 1), hidden_size=112, head_dim=64, tie_word_embeddings=True)
QWEN3_128 = small_config("qwen3", head_dim=128)
LLAMA_64 = small_config(
    "llama", (3, 3), head_dim=64, rope_scaling={"rope_type": "llama3", **LLAMA3}, **BIASES
)


@pytest.mark.parametrize(
    ("config", "dtype", "ranks"),
    [
        pytest.param(QWEN2_64, "bfloat16", 1, id="qwen2-64-bf16-1"),
        pytest.param(QWEN2_64, "bfloat16", 2, id="qwen2-64-bf16-2"),
        pytest.param(QWEN3_128, "float16", 1, id="qwen3-128-fp16-1"),
        pytest.param(QWEN3_128, "bfloat16", 2, id="qwen3-128-bf16-2"),
        pytest.param(LLAMA_64, "bfloat16", 2, id="llama-64-bf16-2"),
        pytest.param(LLAMA_64, "float16", 2, id="llama-64-fp16-2"),
        pytest.param(small_config("qwen2", (2, 1), head_dim=64), "float16", 3, id="idle-rank"),
    ],
)
def test_16_bit_within_rounding(tmp_path, device, config, dtype, ranks):
    folder = write_model(tmp_path, config)
    options = (*GREEDY, "--dtype", dtype, "--max-num-batched-tokens", 20, "--max-num-seqs", 2)
    answer = continue_ids(folder, random_prompt(29), 6, *options, ranks=ranks, device=device)
    tolerance = rounding_tolerance(folder, answer, getattr(torch, dtype))
    assert_greedy_parity(answer, reference_logits(folder, answer), tolerance)
    kind = "cuda" if device == "emulated" else "cpu"
    assert all(rank["device"].startswith(kind) for rank in answer["ranks"])


def test_attention_scores_past_the_range_of_float16(tmp_path, device):
    # So large a theta leaves the last RoPE pair unturned. Equal biases there add one constant to
    # every score, which softmax cancels: the right answer is that of the model without them.
    config = small_config("qwen2", (2, 1), head_dim=64, rope_theta=1e30)
    bias = 768.0
    assert bias * bias / 8 > torch.finfo(torch.float16).max
    folders = []
    for value in (0.0, bias):
        weights = random_weights(config)
        for name, weight in weights.items():
            if "q_proj" in name or "k_proj" in name:
                weight[31::32] = value if name.endswith("bias") else 0
                weight[63::64] = 0
        folders.append(write_model(tmp_path / str(value), config, weights))
    plain, large = folders

    answer = continue_ids(large, random_prompt(20), 6, *GREEDY, "--dtype", "float16", device=device)
    expected = reference_logits(plain, answer)
    # Scores this large lose digits even in float32.
    float32_loss = largest_difference(expected, reference_logits(large, answer))
    tolerance = rounding_tolerance(plain, answer, torch.float16) + 2 * float32_loss
    assert tolerance < expected.std() / 3
    assert_greedy_parity(answer, expected, tolerance)
