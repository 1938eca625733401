"""Checkpoints as training tools leave them give the trained model's answer, or are refused."""

import pytest
import torch

from tests.support.checkpoints import (
    edit_json,
    published_tensors,
    random_weights,
    small_config,
    write_model,
)
from tests.support.command import assert_refused, tandem
from tests.support.families import QWEN3_FP8, QWEN3_MOE, QWEN3_MOE_FP8, V2_LITE
from tests.support.reference import FLOAT32, GREEDY, continue_ids, random_prompt, reference_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def logprobs(folder, **launch):
    return continue_ids(folder, random_prompt(20), 6, *GREEDY, *FLOAT32, **launch)["logprobs"]


def generate(folder, *options):
    return tandem("generate", folder, "--prompt-ids", 1, "--max-tokens", 1, *options)


@pytest.mark.parametrize("layout", ["-tp 2", "-pp 2"])
def test_a_trained_head_is_used_though_the_config_ties_it(tmp_path, layout):
    weights = random_weights(small_config())
    # Only its last row was trained.
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] *= -9
    write_model(tmp_path, small_config(), weights)
    expected = logprobs(tmp_path, ranks=2, layout=layout)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert logprobs(tmp_path, ranks=2, layout=layout) == expected


def test_a_stored_copy_of_a_tied_head_is_not_loaded(tmp_path):
    config = small_config(tie_word_embeddings=True)
    weights = random_weights(config)
    copied = weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    loaded = [
        generate(write_model(tmp_path / name, config, tensors), "--json").json()["ranks"][0]
        for name, tensors in [("without", weights), ("with", copied)]
    ]
    assert loaded[0]["weight_bytes"] == loaded[1]["weight_bytes"]


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        ({"architectures": ["FSDPQwen2ForCausalLM"]}, {}),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN},
            {"rope_theta": 1e6, "rope_scaling": YARN},
        ),
    ],
    ids=["fsdp", "dynamic", "theta"],
)
def test_a_config_means_what_its_plain_form_does(tmp_path, saved, meant):
    expected = logprobs(write_model(tmp_path / "meant", small_config(**meant)))
    assert logprobs(write_model(tmp_path / "saved", small_config(**saved))) == expected


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"num_hidden_layers": 1}, "more layers"),
        ({"use_sliding_window": True, "max_window_layers": 0}, "4096"),
        ({"dual_chunk_attention_config": {"chunk_size": 300, "local_size": 44}}, "256"),
    ],
    ids=["layers", "window", "dual-chunk"],
)
def test_what_would_change_the_answer_is_not_passed_over(tmp_path, changes, mention):
    write_model(tmp_path, small_config(max_position_embeddings=8192))
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(generate(tmp_path, "--max-model-len", 5000), mention)


def test_an_adapter_is_not_passed_over(tmp_path):
    write_model(tmp_path, small_config())
    (tmp_path / "adapter_model.safetensors").touch()
    assert_refused(generate(tmp_path), "does not apply", "merge_and_unload")
    (tmp_path / "model.safetensors").unlink()
    assert_refused(generate(tmp_path), "does not apply", "merge_and_unload")


def fused(tensors, experts):
    """As transformers 5 holds experts, and saves them without `save_original_format`."""
    kept = {name: value for name, value in tensors.items() if ".experts." not in name}
    for name in tensors:
        module, found, suffix = name.partition(".0.down_proj.weight")
        if not found:
            continue
        for joined, parts in [("down", ["down"]), ("gate_up", ["gate", "up"])]:
            each = [
                torch.cat([tensors[f"{module}.{expert}.{p}_proj.weight{suffix}"] for p in parts])
                for expert in range(experts)
            ]
            kept[f"{module}.{joined}_proj{suffix}"] = torch.stack(each)
    return kept


@pytest.mark.parametrize("layout", ["-tp 2", "-tp 2 --enable-expert-parallel"])
def test_fused_fp8_experts_run_as_separate_ones_do(tmp_path, layout):
    tensors = published_tensors(QWEN3_MOE_FP8)
    answers = [
        logprobs(
            write_model(tmp_path / name, QWEN3_MOE_FP8, saved, dtype=None), ranks=2, layout=layout
        )
        for name, saved in [("separate", tensors), ("fused", fused(tensors, 16))]
    ]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("config", [QWEN3_MOE, V2_LITE], ids=["qwen", "deepseek"])
def test_experts_as_transformers_saves_them(tmp_path, config):
    published = write_model(tmp_path / "published", config, dtype=torch.float32)
    reference_model(published).save_pretrained(tmp_path / "saved", save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "saved/model.safetensors").read_bytes()
    assert logprobs(tmp_path / "saved", ranks=2) == logprobs(published, ranks=2)


def test_a_base_model_with_a_tied_head_runs(tmp_path):
    config = small_config(tie_word_embeddings=True)
    base = {name.removeprefix("model."): value for name, value in random_weights(config).items()}
    expected = logprobs(write_model(tmp_path / "whole", config))
    assert logprobs(write_model(tmp_path / "base", config, base)) == expected


@pytest.mark.parametrize(("code", "ranks"), [(0x7F, 1), (0xFF, 2)])
def test_an_fp8_nan_is_refused_while_loading(tmp_path, code, ranks):
    name = "model.layers.1.mlp.down_proj.weight"
    tensors = published_tensors(QWEN3_FP8)
    tensors[name].view(torch.uint8)[-1, -1] = code
    write_model(tmp_path, QWEN3_FP8, tensors, dtype=None)
    assert_refused(tandem("generate", tmp_path, "--prompt-ids", 1, ranks=ranks), name, "NaN")


@pytest.mark.parametrize("ranks", [2, 3])
def test_activations_beyond_float16_answer_on_any_rank_count(tmp_path, ranks):
    weights = random_weights(small_config())
    for name in ("up_proj", "down_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 3000
    write_model(tmp_path, small_config(), weights, dtype=torch.float16)
    alone, split = (
        continue_ids(tmp_path, random_prompt(20), 6, *GREEDY, ranks=n) for n in (1, ranks)
    )
    assert split["token_ids"] == alone["token_ids"]
