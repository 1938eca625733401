"""What DeepSeek's published shapes cost in memory, and which quantised forms are refused."""

import json
import re

import pytest

from benchmarks.synthetic import write_weights
from tests.support.checkpoints import edit_json, published_tensors, write_model
from tests.support.command import assert_refused, id_list, tandem
from tests.support.families import FP8, FULL_V2_LITE, FULL_V3, QWEN3_FP8, V3_FP8
from tests.support.shapes import stored_tensors

ONE_TOKEN = ("--prompt-ids", "1,2,3", "--max-tokens", 1)
DUMMY = ("--load-format", "dummy")
V2_LITE_TOKEN_BYTES = 31_104


@pytest.fixture
def narrow_v2_lite(tmp_path):
    """All its layers, heads and context, which are what a cache could depend on."""
    widths = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    config = FULL_V2_LITE | widths | {"n_routed_experts": 8, "vocab_size": 331}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("ranks", [1, 2])
def test_v2_lite_caches_only_the_latent(narrow_v2_lite, ranks):
    request = ("--prompt-ids", id_list(range(31)), "--max-tokens", 1, "--json")
    answer = tandem("generate", narrow_v2_lite, *DUMMY, *request, ranks=ranks).json()
    assert [rank["kv_bytes"] for rank in answer["ranks"]] == [32 * V2_LITE_TOKEN_BYTES] * ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_context_shrinks_to_what_fits(narrow_v2_lite, ranks):
    def generate(*options):
        limit = ("--memory-limit", "1G")
        return tandem("generate", narrow_v2_lite, *DUMMY, *ONE_TOKEN, *limit, *options, ranks=ranks)

    result = generate()
    assert result.output()
    (context,) = re.findall(r"a context of (\d+) tokens, of the model's 163840", result.stderr)
    assert 0.5e9 < int(context) * V2_LITE_TOKEN_BYTES < 2**30
    assert_refused(generate("--max-model-len", 163840), "--max-model-len")


def test_fp8_stays_fp8_in_memory_and_the_mtp_layer_takes_none(tmp_path):
    config = V3_FP8 | {"hidden_size": 1024, "moe_intermediate_size": 256}
    write_weights(config, tmp_path)
    size = sum(t.size for t in stored_tensors(config | {"num_nextn_predict_layers": 0}).values())
    (rank,) = tandem("generate", tmp_path, *ONE_TOKEN, "--json").json()["ranks"]
    assert rank["weight_bytes"] == pytest.approx(size, rel=0.05)


def test_the_files_of_v3_open(tmp_path):
    write_weights(FULL_V3, tmp_path, files=163, hollow=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert (len(index), len(set(index.values()))) == (91_991, 163)

    # The shard's size is known only once every name and shape has been checked.
    result = tandem("generate", tmp_path, *ONE_TOKEN, "--memory-limit", "1G")
    assert_refused(result, "of weights")
    size = sum(t.size for t in stored_tensors(FULL_V3 | {"num_nextn_predict_layers": 0}).values())
    gib = re.search(r"([\d.]+) GiB of weights", result.stderr)[1]
    assert float(gib) == pytest.approx(size / 2**30, rel=0.005)


BLOCKS = FP8["quantization_config"]


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "F8_E4M3"),
        (BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        (BLOCKS | {"weight_block_size": None}, "weight_scale_inv"),
        (BLOCKS | {"weight_block_size": [96, 128]}, "weight_block_size"),
    ],
    ids=["bnb", "not-awq", "e5m2", "null-blocks", "other-blocks"],
)
def test_other_quantisation_is_refused_by_name(tmp_path, quantization, name):
    write_weights(V3_FP8, tmp_path, hollow=True)
    edit_json(tmp_path / "config.json", quantization_config=quantization)
    assert_refused(tandem("generate", tmp_path, *ONE_TOKEN), name)


@pytest.mark.parametrize("fault", ["missing", "transposed"])
def test_bad_scales_are_refused(tmp_path, fault):
    name = "model.layers.1.mlp.down_proj.weight_scale_inv"
    tensors = published_tensors(QWEN3_FP8)
    scales = tensors.pop(name)
    if fault == "transposed":
        tensors[name] = scales.T.contiguous()
    write_model(tmp_path, QWEN3_FP8, tensors, dtype=None)
    assert_refused(tandem("generate", tmp_path, *ONE_TOKEN, ranks=2), name)
