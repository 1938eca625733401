"""Bad input gets one message and exit status 2, on any number of ranks."""

import math
import os
import re

import pytest

from tests.support.checkpoints import edit_json, random_weights, small_config, write_model
from tests.support.command import DEMO, TANDEM, assert_refused, id_list, mpirun, run, tandem

HI = ("-p", "Hi")
on_one_and_two_ranks = pytest.mark.parametrize("ranks", [1, 2])


def cut_last_byte(file):
    os.truncate(file, file.stat().st_size - 1)


@on_one_and_two_ranks
def test_a_wrong_path(tmp_path, ranks):
    assert_refused(tandem("generate", tmp_path / "typo", *HI, ranks=ranks), tmp_path / "typo")
    assert_refused(tandem("generate", tmp_path, *HI, ranks=ranks), tmp_path, "config.json")


@on_one_and_two_ranks
def test_a_hub_model_that_is_not_cached_while_offline(tmp_path, ranks):
    result = tandem("generate", "some/model", *HI, env={"HF_HUB_CACHE": str(tmp_path)}, ranks=ranks)
    assert_refused(result, "some/model", "HF_HUB_OFFLINE")


@on_one_and_two_ranks
@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "amba"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, "sliding"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 512}, "mlp."),
        ({"num_hidden_layers": 3}, "model.layers.2."),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_unsupported_or_inconsistent_config(demo_copy, changes, mention, ranks):
    edit_json(demo_copy / "config.json", **changes)
    assert_refused(tandem("generate", demo_copy, *HI, ranks=ranks), mention)


DAMAGE = {
    "weights-cut": ("model.safetensors", cut_last_byte),
    "weights-empty": ("model.safetensors", lambda file: file.write_bytes(b"")),
    "weights-huge-header": ("model.safetensors", lambda file: file.write_bytes(b"\xff" * 64)),
    "weights-missing": ("model.safetensors", lambda file: file.unlink()),
    "config-cut": ("config.json", lambda file: os.truncate(file, 100)),
    "generation-config-cut": ("generation_config.json", lambda file: os.truncate(file, 10)),
    "tokenizer-cut": ("tokenizer.json", lambda file: os.truncate(file, 5000)),
    "template-unclosed": ("chat_template.jinja", lambda file: file.write_text("{% if x %}")),
}


@on_one_and_two_ranks
@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_file(demo_copy, case, ranks):
    name, damage = DAMAGE[case]
    damage(demo_copy / name)
    assert_refused(tandem("generate", demo_copy, *HI, ranks=ranks), name)


@pytest.mark.parametrize("case", ["weights-cut", "config-cut"])
def test_a_file_damaged_on_the_second_rank_only(demo_copy, case):
    name, damage = DAMAGE[case]
    damage(demo_copy / name)
    rank = ["-np", 1, TANDEM, "generate", *HI, "--device", "cpu", "--model"]
    result = mpirun("--oversubscribe", *rank, DEMO, ":", *rank, demo_copy)
    assert_refused(result, demo_copy / name, "rank 1", plain_mpirun=True)


@on_one_and_two_ranks
@pytest.mark.parametrize(
    ("words", "mention"),
    [
        ([*HI, "--no-such-flag"], "--no-such-flag"),
        ([*HI, "--temperature", -1], "temperature"),
        ([*HI, "--temperature", "nan"], "temperature"),
        ([*HI, "--top-p", 1.5], "top"),
        ([*HI, "--max-tokens", "many"], "max-tokens"),
        ([*HI, "--logprobs", 21], "20"),
        ([*HI, "--dtype", "int4"], "int4"),
        ([*HI, "-tp", 0], "parallel"),
        ([*HI, "--prompt-ids", 1], "--prompt-ids"),
        ([*HI, "--chat-template-kwargs", "{"], "kwargs"),
        ([], "prompt"),
        (["--prompt-ids", "1,999999"], "999999"),
        (["--prompt-file", "no-such-prompt.txt"], "no-such-prompt.txt"),
        (["--messages", DEMO / "config.json"], "array"),
        (["--raw", "-p", ""], "empty"),
    ],
    ids=lambda value: " ".join(map(str, value[-2:]))[:30] if isinstance(value, list) else "",
)
def test_a_bad_flag(words, mention, ranks):
    assert_refused(tandem("generate", DEMO, *words, ranks=ranks), mention)


def test_a_bad_flag_under_plain_mpirun_is_reported_once():
    result = mpirun("--oversubscribe", "-np", 3, TANDEM, "generate", DEMO, *HI, "--no-such-flag")
    assert_refused(result, "--no-such-flag", plain_mpirun=True)


def test_a_bad_launch(tmp_path):
    assert_refused(run([TANDEM, "genrate", DEMO]), "genrate")
    assert_refused(tandem("generate", DEMO, *HI, "-n", 0), "-n")
    assert_refused(tandem("generate", DEMO, *HI, "--hosts", "localhost:x"), "--hosts", '"x"')
    assert_refused(tandem("generate", DEMO, *HI, "-tp", 5, ranks=2), 5, 2)
    assert_refused(tandem("generate", DEMO, *HI, "--hostfile", tmp_path / "typo"), "typo")
    assert_refused(tandem("generate", DEMO, *HI, "--nnodes", 2), "--hosts")


@on_one_and_two_ranks
def test_cuda_without_a_gpu(ranks):
    line = [TANDEM, "generate", DEMO, *HI, "--device", "cuda", "-n", ranks]
    assert_refused(run(line, env={"CUDA_VISIBLE_DEVICES": ""}), "--device cuda")


@on_one_and_two_ranks
def test_an_overlong_prompt(ranks):
    words = ["--prompt-ids", id_list([7] * 65), "--max-model-len", 64]
    assert_refused(tandem("generate", DEMO, *words, ranks=ranks), 65, 64)
    text = b"Who are you? " * 100_000
    assert_refused(tandem("generate", DEMO, "--prompt-file", "-", stdin=text, ranks=ranks), 2048)


@on_one_and_two_ranks
@pytest.mark.parametrize("tensor", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_a_nan_weight_fails_the_request_with_the_reason(tmp_path, device, tensor, ranks):
    config = small_config(head_dim=64)
    weights = random_weights(config)
    weights[tensor][-1, -1] = math.nan
    words = [write_model(tmp_path, config, weights), "--prompt-ids", "1,2,3", "--max-tokens", 8]
    result = tandem("generate", *words, ranks=ranks, device=device)
    assert result.status in (1, 2), result
    assert (result.stdout.strip(), len(result.errors())) == ("", 1), result
    assert re.search("NaN|finite", result.errors()[0]), result


def test_a_message_whose_content_is_misspelt(tmp_path):
    (tmp_path / "chat").write_text('[{"role": "user", "contents": "Hi"}]')
    assert_refused(tandem("generate", DEMO, "--messages", tmp_path / "chat"), "has no content")


def test_the_launcher_of_another_mpi():
    result = tandem("generate", DEMO, *HI, env={"PMI_RANK": "1", "PMI_SIZE": "2"})
    assert_refused(result, "MPICH", "Open MPI")
