"""`tandem plan`, and the layouts that other commands choose for themselves."""

import json
import re
import shutil

import pytest

from benchmarks.report import SHAPES
from tests.support.command import (
    DEMO,
    ROOT,
    TANDEM,
    assert_refused,
    id_list,
    mpirun,
    run,
    tandem,
)
from tests.support.demo import WHO, answer_to

CLUSTERS = ROOT / "configs" / "clusters"
ETHERNET = CLUSTERS / "2x1-ethernet.yaml"
QWEN_7B = SHAPES / "qwen2.5-7b"
DUMMY = ("--load-format", "dummy")
MIB = 1 << 20


def plan(model, cluster, *words):
    return run([TANDEM, "plan", model, "--cluster", cluster, *words])


def sizes(answer):
    return tuple(answer["layout"][name] for name in ("tp", "pp", "dp"))


def test_a_suggested_draft_model_is_then_planned_with():
    plain = plan(QWEN_7B, ETHERNET, "--json").json()
    (suggestion,) = (one for one in plain["suggestions"] if one["option"] == "--speculate MODEL")
    assert suggestion.keys() == {"option", "condition", "flags", "gain"}
    assert "--speculate MODEL would be a predicted" in plan(QWEN_7B, ETHERNET).output()

    drafted = plan(QWEN_7B, ETHERNET, "--json", "--speculate", SHAPES / "qwen2.5-0.5b").json()
    before, after = (report["layouts"][0] for report in (plain, drafted))
    assert before["drafts"] == 0 < after["drafts"]
    gain = before["request"]["total_s"] / after["request"]["total_s"]
    assert gain == pytest.approx(suggestion["gain"], rel=0.15)
    assert_refused(plan(QWEN_7B, ETHERNET, "--speculate", DEMO), "the draft model", "token ids")


def test_kimi_k2_is_planned_from_its_config(tmp_path):
    config = json.loads((SHAPES / "deepseek-v3/config.json").read_text())
    config |= {"model_type": "kimi_k2", "vocab_size": 163840, "first_k_dense_replace": 1}
    config |= {"num_attention_heads": 64, "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = plan(tmp_path, CLUSTERS / "2x8-h100-infiniband.yaml", "--json").json()
    held = sum(rank["weight_bytes"] for rank in report["layouts"][0]["ranks"])
    assert held == pytest.approx(1.03e12, rel=0.02)  # a byte for each of its parameters


@pytest.mark.parametrize(
    ("model", "cluster", "goal", "choice"),
    [
        ("qwen2.5-7b", "2x1-ethernet", "throughput", "-tp 1 -dp 2"),
        ("qwen2.5-0.5b", "2x1-ethernet", "latency", "-tp 1"),
        ("qwen2.5-7b", "4xl40s", "latency", "-tp 4"),
        ("deepseek-v3", "8xh200", "latency", "-tp 8"),
        ("deepseek-v3", "2x8-h100-infiniband", "latency", "-tp 8 -pp 2"),
    ],
)
def test_the_shipped_clusters(model, cluster, goal, choice):
    words = (SHAPES / model, CLUSTERS / f"{cluster}.yaml", "--optimize-for", goal)
    report = plan(*words, "--json").json()
    assert report["choice"] == report["layouts"][0]["flags"] == choice
    assert "prediction" in report["basis"]
    assert all(layout["ranks"] for layout in report["layouts"])
    for rank in (rank for layout in report["layouts"] for rank in layout["ranks"]):
        need = rank["weight_bytes"] + rank["workspace_bytes"] + rank["cache_bytes"]
        assert 0 < need <= rank["room_bytes"]
    table = plan(*words).output()
    assert "nothing was measured" in table and f"\n* {choice}  " in table
    assert report["reason"] in " ".join(table.split())
    assert max(map(len, table.splitlines())) <= 100


def test_both_goals_are_marked_beside_the_kv_capacity():
    report = plan(QWEN_7B, ETHERNET, "--json").json()
    assert report["choice_for_latency"] == report["choice"]
    assert report["choice_for_throughput"] == "-tp 1 -dp 2"
    tokens = {one["flags"]: one["kv_cache_tokens"] for one in report["layouts"]}
    assert tokens["-tp 1 -dp 2"] == 2 * tokens["-tp 1"]
    table = plan(QWEN_7B, ETHERNET).output()
    assert re.search(rf"\ns -tp 1 -dp 2 .* {round(tokens['-tp 1 -dp 2'], -4) // 1000}k ", table)
    assert "\ns serve would choose -tp 1 -dp 2\n" in table


@pytest.mark.parametrize(
    ("model", "cluster", "layout"),
    [("qwen2.5-7b", "2x1-ethernet", "-tp 1"), ("deepseek-v3", "8xh200", "-tp 8")],
)
def test_an_fp8_cache_holds_nearly_twice_the_tokens(model, cluster, layout):
    def tokens(*words):
        report = plan(SHAPES / model, CLUSTERS / f"{cluster}.yaml", "--json", *words).json()
        return next(one for one in report["layouts"] if one["flags"] == layout)["kv_cache_tokens"]

    assert 0.5 < tokens() / tokens("--kv-cache-dtype", "fp8_e4m3") < 0.55


def test_vllms_line_for_eight_h200s_fits():
    words = ("-tp", 1, "-dp", 8, "--enable-expert-parallel", "--json")
    report = plan(SHAPES / "deepseek-v3", CLUSTERS / "8xh200.yaml", *words).json()
    assert report["choice"] == "-tp 8 -dp 8 --enable-dp-attention --enable-expert-parallel"


def test_the_load_and_the_layout_can_be_given():
    def first(*words):
        return plan(QWEN_7B, ETHERNET, *words, "--json").json()["layouts"][0]

    short, long = (first("-pp", 2, "--input-len", length) for length in (100, 10000))
    assert short["flags"] == long["flags"] == "-tp 1 -pp 2"
    assert long["ttft_s"] > 10 * short["ttft_s"]
    assert first("--batch-size", 6)["concurrency"] == 6


def test_what_cannot_fit_is_refused_with_what_would():
    v3 = SHAPES / "deepseek-v3"
    assert_refused(plan(v3, CLUSTERS / "4xl40s.yaml"), "needs", "and has", "ranks with this much")
    assert_refused(plan(v3, CLUSTERS / "8xh200.yaml", "-dp", 2), '"-tp 8"', "would fit")
    limit = ("--prompt-ids", 1, "--memory-limit", "6G")
    result = tandem("generate", QWEN_7B, *DUMMY, *limit, ranks=2, layout="")
    assert_refused(result, "and has 6.0 GiB", "3 ranks with this much")


@pytest.mark.parametrize(
    ("words", "mention"),
    [
        (("--input-len", 0), "--input-len"),
        (("--output-len", 40000), "32768"),
        (("--max-model-len", 40000), "32768"),
        (("-tp", 3), '"-tp 2"'),
        (("--dtype", "float32"), "CPU"),
        (("-n", 2), "--cluster"),
    ],
)
def test_a_bad_flag(words, mention):
    assert_refused(plan(QWEN_7B, ETHERNET, *words), mention)


@pytest.mark.parametrize(
    ("old", "new", "mentions"),
    [
        ("memory: 23.5G", "memory: 24", ["line 6", "memory", "80G"]),
        ("memory: 23.5G", "memory: 23,5G", ["line 6", "23,5G"]),
        ("memory: 23.5G", "memory: [24G, 12G, 8G]", ["3 values", "hosts is 2"]),
        ("memory: 23.5G", "memory: 24G\nmemory: 12G", ["line 7", "twice"]),
        ("memory: 23.5G", "memroy: 24G", ["memroy", "memory"]),
        ("memory: 23.5G", "memory: [24G", ["line"]),
        ("memory: 23.5G", "", ["does not set memory"]),
        ("9 Gbit/s", "-9 Gbit/s", ["rate-between-hosts"]),
        ("9 Gbit/s", "9 gb/s", ["rate-between-hosts", "Gbit/s"]),
        ("100 us", "nan us", ["latency-between-hosts"]),
        ("hosts: 2", "hosts: 0", ["hosts", "whole number"]),
        ("ranks-per-host: 1", "ranks-per-host: 2", ["latency-within-host"]),
        ("ranks-per-host: 1", "ranks-per-host: 1000", ["1024 ranks"]),
        ("cuda", "tpu", ["tpu", "cuda or cpu"]),
    ],
)
def test_a_bad_cluster_file(tmp_path, old, new, mentions):
    (tmp_path / "mine.yaml").write_text(ETHERNET.read_text().replace(old, new))
    assert_refused(plan(QWEN_7B, tmp_path / "mine.yaml"), "mine.yaml", *mentions)


def test_a_file_from_windows_with_unequal_hosts(tmp_path):
    text = ETHERNET.read_text().replace("23.5G", "[14G, 7G]")
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    best = plan(QWEN_7B, tmp_path / "mine.yaml", "--json").json()["layouts"][0]
    larger, smaller = (rank["weight_bytes"] for rank in best["ranks"])
    assert not best["equal_shares"] and larger > 1.7 * smaller


def test_it_measures_ranks_with_only_a_config(tmp_path, device):
    shutil.copy(DEMO / "config.json", tmp_path)
    report = tandem("plan", tmp_path, "--json", ranks=2, device=device, layout="").json()
    cluster = report["cluster"]
    assert (report["basis"], cluster["between_hosts"]) == ("measured ranks", None)
    link = cluster["within_host"]
    assert min(link["latency_s"], link["bytes_s"]) > 0 and link["burst_bytes"] >= 0
    assert all(min(rank["read_bytes_s"], rank["product_flop_s"]) > 0 for rank in cluster["ranks"])
    flags = {layout["flags"] for layout in report["layouts"]}
    assert flags == {"-tp 1", "-tp 2", "-tp 1 -pp 2", "-tp 1 -dp 2"}


def test_the_planned_memory_is_enough(device):
    words = (DEMO, "--max-model-len", 2048)
    ranks = tandem("plan", *words, "--json", ranks=2, device=device).json()["layouts"][0]["ranks"]
    need = max(r["weight_bytes"] + r["workspace_bytes"] + r["cache_bytes"] for r in ranks)
    request = ("-p", WHO, "--max-tokens", 2, "--memory-limit", need)
    result = tandem("generate", *words, *request, ranks=2, device=device, layout="")
    text = result.output().strip()
    assert text and answer_to(WHO).startswith(text) and "chose -tp" in result.stderr


def test_an_idle_ranks_cores_go_to_its_neighbour():
    alone = tandem("generate", DEMO, "-p", WHO, "--json").json()
    result = tandem("generate", DEMO, "-p", WHO, "--json", ranks=2, layout="")
    working, idle = result.json()["ranks"]
    assert (result.json()["text"], idle["weight_bytes"]) == (answer_to(WHO), 0)
    assert working["threads"] == alone["ranks"][0]["threads"]
    assert "1 of 2 ranks idle" in result.stderr


def lengths_chosen_for(result):
    result.output()
    return tuple(map(int, re.search(r"for (\d+) tokens in and (\d+) out", result.stderr).groups()))


@pytest.mark.parametrize(
    ("limit", "output_len"),
    [((), 256), (("--max-tokens", 5), 5), (("--max-tokens", 300, "--ignore-eos"), 300)],
)
def test_generate_chooses_for_its_own_request(limit, output_len):
    result = tandem("generate", DEMO, "-p", WHO, *limit, "--json", ranks=2, layout="")
    assert lengths_chosen_for(result) == (len(result.json()["prompt_token_ids"]), output_len)


def test_chat_chooses_for_a_long_turn():
    result = tandem("chat", DEMO, ranks=2, layout="", stdin=b"/exit\n")
    assert lengths_chosen_for(result) == (2048 - 256, 256)  # all of this model's context


def test_shards_are_sized_to_hold_a_prompt_beyond_the_usual_context(tmp_path):
    config = json.loads((SHAPES / "qwen2.5-0.5b" / "config.json").read_text())
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = [tmp_path, *DUMMY, "-pp", 2, "--device", "cpu", "--max-num-seqs", 1, "--json"]
    planned = run([TANDEM, "plan", *words, "-n", 2, "--max-model-len", 8500]).json()
    parts = ("weight_bytes", "workspace_bytes", "cache_bytes")
    need = max(sum(rank[part] for part in parts) for rank in planned["layouts"][0]["ranks"])
    for length, unequal in ((10, False), (9000, True)):
        rank = ["-np", 1, TANDEM, "generate", *words, "--prompt-ids", id_list([1] * length)]
        rank += ["--max-tokens", 1, "--memory-limit"]
        result = mpirun("--oversubscribe", *rank, 3 * need, ":", *rank, need)
        assert len(result.json()["token_ids"]) == 1
        assert ("follow each rank's memory" in result.stderr) == unequal


@pytest.fixture(scope="module")
def model_of_28_mib(tmp_path_factory):
    config = json.loads((SHAPES / "qwen2.5-0.5b" / "config.json").read_text())
    config |= {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 15}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 331}
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("layout", ["", "-tp 2", "-pp 2"])
def test_budgets_of_24_and_12_hold_a_model_of_28(model_of_28_mib, layout):
    words = ["generate", model_of_28_mib, *DUMMY, "--prompt-ids", id_list(range(20)), "--json"]
    words += ["--max-tokens", 4, "--temperature", 0, "--dtype", "float32", "--max-model-len", 64]
    words += ["--max-num-seqs", 4, "--max-num-batched-tokens", 16, "--device", "cpu"]
    rank = ["-np", 1, TANDEM, *words, *layout.split(), "--memory-limit"]
    result = mpirun("--oversubscribe", *rank, "24M", ":", *rank, "12M")

    larger, smaller = (rank["weight_bytes"] / MIB for rank in result.json()["ranks"])
    assert larger + smaller == pytest.approx(28, abs=1)
    assert larger / smaller == pytest.approx(2, abs=0.25)
    assert "follow each rank's memory" in result.stderr
    assert result.json()["token_ids"] == run([TANDEM, *words]).json()["token_ids"]


@pytest.mark.parametrize(("rate", "delay_s"), [("1mbit", 0), ("", 0.005)])
def test_a_slow_link_leaves_the_second_machine_out_and_says_why(
    make_hosts, model_of_28_mib, rate, delay_s
):
    def across(*words):
        line = [TANDEM, *words, model_of_28_mib, *DUMMY, "--device", "cpu", "--json"]
        return run(hosts.on("a", *line, "--hosts", "a,b"), env=hosts.env)

    hosts = make_hosts(delay_s=delay_s)
    if rate:
        hosts.limit_rate(rate)
    result = across("generate", "--prompt-ids", 1, "--max-tokens", 4)
    many = across("plan", "--optimize-for", "throughput").json()

    assert sizes(result.json()) == (1, 1, 1)
    assert re.search("1 of 2 ranks idle.*second machine would not help.*bit/s", result.stderr)
    assert many["choice"] == "-tp 1 -dp 2"
    # A busy machine can only make the link seem slower.
    link = many["cluster"]["between_hosts"]
    assert 30e3 < link["bytes_s"] < 150e3 if rate else 0.004 < link["latency_s"] < 0.05
