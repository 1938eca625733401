"""scripts/check-gpu, from the package and on the emulator."""

import json
import math
import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.answers import largest_error
from benchmarks.gpu_check.work import prefill_flops
from benchmarks.report import SHAPES, read_config
from tests.support.command import BUILD, run


@pytest.fixture
def check(emulator, package, tmp_path):
    """Returns the result, and the report's rows by name."""

    def run_check(*options, env=None):
        output = tmp_path / "report.json"
        words = [package / "scripts" / "check-gpu", "--output", output, *options]
        result = run(words, env={"PYTHONPATH": ""} | (env or {}), timeout=480)
        report = json.loads(output.read_text())
        assert report["finished"] and report["passed"] == (result.status == 0), result
        return result, {row["name"]: row for row in report["items"]}

    return run_check


@pytest.fixture
def emulate(check):
    def run_check(*options, env=None):
        return check("--emulated", *options, env={"TANDEM_BUILD_DIR": str(BUILD)} | (env or {}))

    return run_check


def statuses(rows):
    return [row["status"] for row in rows.values()]


def script(path: Path, body: str) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_every_item_passes_and_is_called_emulated(emulate):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # this Python has transformers
    result, rows = emulate(env={"PATH": path, "TANDEM_EMULATOR_DEVICES": "2"})
    assert result.status == 0, result
    skipped = [name for name, row in rows.items() if row["status"] == "skipped"]
    assert skipped == ["op suite under memcheck", "op suite under racecheck"]
    for name in ("op suite", "Llama in float16 against the CPU", "NCCL on 3 ranks against the CPU"):
        assert rows[name]["status"] == "ok"
    assert rows["NCCL on 3 ranks against the CPU"]["figures"]["gpus"] == 2
    assert rows["graphs against eager, on 2 ranks"]["figures"]["replays"] > 0
    assert rows["drafted steps against eager, on 2 ranks"]["figures"]["replays"] > 0
    assert rows["drafted step"]["figures"]["seconds"] > 0
    for name in ("decode, batch 1", "decode, batch 8", "decode, batch 64", "prefill, 24 tokens"):
        assert rows[name]["figures"]["tok_s"] > 0 and "share" in rows[name]["figures"]
        assert rows[f"transformers: {name}"]["figures"]["tok_s"] > 0
    for name in ("decode, batch 1", "prefill, 24 tokens"):
        assert rows[f"DeepSeek-V2-Lite {name}"]["figures"]["share"] > 0
    for family in ("Qwen3-MoE", "DeepSeek-V2-Lite", "DeepSeek-V3-FP8"):
        assert rows[f"{family} in bfloat16 against the CPU"]["status"] == "ok"
    for name in ("gated GEMM", "FP8 gated GEMM", "expert GEMMs", "FP8 expert GEMMs"):
        assert math.isfinite(rows[f"{name}, 1 row"]["figures"]["share"])
    assert "latent decode, 2 heads over 160, 1 row" in rows
    assert "latent prefill, 2 heads over 24, 24 rows" in rows
    for count in (4, 64):
        assert f"prefill attention over 160, {count} rows" in rows
        assert f"latent prefill, 2 heads over 160, {count} rows" in rows
    for kind in ("FP8", "int4"):
        assert all(f"{kind} gated GEMM, {count} rows" in rows for count in (33, 64, 128, 256))
    assert math.isfinite(rows["cost of timing"]["figures"]["share"])

    def layout(name):
        return rows[f"{name} against the CPU"]["figures"]["layout"]

    assert layout("-pp 2")["pp"] == 2
    assert layout("expert parallelism")["expert_parallel"]
    assert layout("DP attention")["dp_attention"]
    assert rows["server on 2 ranks, many batch sizes"]["status"] == "ok"

    assert all(row["emulated"] for row in rows.values())
    assert result.stdout.startswith("EMULATED")
    table = [line for line in result.stdout.splitlines() if line.startswith("|")][2:]
    assert len(table) == len(rows) and all("| emulated: " in line for line in table)


def test_items_that_never_start_are_skipped_and_the_next_stage_has_its_own_time(emulate, tmp_path):
    script(tmp_path / "bin" / "tandem-emulated", "exec sleep 600")
    options = ["--stage", "nccl", "--stage", "correctness", "--only", "graphs", "--time-limit", 0.5]
    result, rows = emulate(*options, env={"TANDEM_BUILD_DIR": str(tmp_path)})
    assert (result.status, statuses(rows)) == (1, ["FAILED", "skipped", "skipped", "FAILED"])
    assert "2 failed and 2 were skipped" in result.stdout


@pytest.mark.parametrize(
    ("env", "detail"),
    [
        ({"TANDEM_EMULATOR_BROKEN": "rotate_kernel"}, "FAILED"),
        ({"TANDEM_EMULATOR_MISSING": "libcublas"}, "cannot load libcublas"),
    ],
    ids=["wrong", "does-not-start"],
)
def test_a_broken_server_fails(emulate, env, detail):
    result, rows = emulate("--only", "server, many", env=env)
    assert (result.status, statuses(rows)) == (1, ["FAILED"])
    assert detail in result.stdout


def test_it_carries_on_past_a_failure(emulate):
    only = ["--only", "NCCL on 2", "--only", "batch 1, eager"]
    result, rows = emulate(*only, env={"TANDEM_EMULATOR_MISSING": "libnccl"})
    assert (result.status, statuses(rows)) == (1, ["FAILED", "measured"])
    assert "FAILED" in result.stdout and "libnccl.so.2" in result.stdout


@pytest.mark.parametrize("kernel", ["rotate_latent_kernel", "route_kernel"])
def test_a_broken_kernel_fails_its_family(emulate, kernel):
    result, rows = emulate("--only", "V2-Lite in bfloat16", env={"TANDEM_EMULATOR_BROKEN": kernel})
    assert (result.status, statuses(rows)) == (1, ["FAILED"])


def test_the_packaged_programs_fail_where_they_see_no_gpu(check):
    only = ["--only", "demo", "--only", "op suite", "--only", "kernels"]
    result, rows = check(*only, env={"TANDEM_BUILD_DIR": "", "CUDA_VISIBLE_DEVICES": ""})
    assert result.status == 1 and set(statuses(rows)) <= {"FAILED", "skipped"}, result
    assert rows["op suite"]["detail"].startswith("no test ran")
    assert "NVIDIA driver" in rows["kernels"]["detail"] or "GPU" in rows["kernels"]["detail"]


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ("""echo '{"text": "Who?"}'""", "Who?"),
        ("""echo 'NCCL version 2'; echo '{"text": "Who?"}'""", "unexpected output"),
        ("kill -SEGV $$", "signal 11"),
        ("exec sleep 600", "ran out of time"),
        ("echo 'tandem: warning: so the slower plain one is used' >&2", "plain one is used"),
    ],
    ids=["wrong", "noise", "crash", "hang", "fallback"],
)
def test_a_misbehaving_program_fails(emulate, tmp_path, body, detail):
    script(tmp_path / "bin" / "tandem-emulated", body)
    limit = 0.5 if "sleep" in body else 60
    env = {"TANDEM_BUILD_DIR": str(tmp_path)}
    result, rows = emulate("--only", "demo", "--time-limit", limit, env=env)
    assert (result.status, statuses(rows)) == (1, ["FAILED"])
    assert detail in result.stdout


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('while [ "${1#/}" = "$1" ]; do shift; done; exec "$@"', "ok"),
        ("echo '========= Invalid __global__ write of size 4 bytes'; exit 99", "FAILED"),
        ("echo '========= Error: Device not supported.'; exit 99", "skipped"),
        ("echo '[  FAILED  ] Cuda/Ops.GathersRows/bfloat16'; exit 1", "FAILED"),
        ("exit 0", "FAILED"),
    ],
    ids=["clean", "finding", "unsupported", "test-fails", "runs-nothing"],
)
def test_a_stand_in_sanitizers_report_is_read(emulate, tmp_path, body, status):
    sanitizer = script(tmp_path / "sanitizer", body)
    _, rows = emulate("--only", "memcheck", "--sanitizer", sanitizer)
    assert statuses(rows) == [status]


def step(logprobs):
    top = [{"id": id, "logprob": value} for id, value in logprobs.items()]
    return top[0] | {"top": top}


def test_a_near_tie_costs_only_its_gap():
    # The reference prefers 2, after which it would say something else.
    after = {(0,): step({2: -1.0, 1: -1.01}), (0, 2): step({7: -0.1, 8: -5})}
    after[0, 1] = step({3: -0.5, 4: -2})

    def reference(prompt, count):
        first = after[tuple(prompt)]
        return [first, *(reference([*prompt, first["id"]], count - 1) if count > 1 else [])]

    def error(last):
        return largest_error([0], [step({1: -1.0, 2: -1.01}), step(last)], reference)

    assert error({3: -0.5, 5: -1.995}) == pytest.approx(0.01)
    assert error({3: -0.5, 4: -2.3}) == pytest.approx(0.3)
    assert error({4: -0.5, 3: -2}) == pytest.approx(1.5)
    assert error({9: -0.5, 4: -2}) == pytest.approx(1.5)


# The weights that a token meets in the layers. With its LM head, V2-Lite has 2.45 billion.
@pytest.mark.parametrize(
    ("shape", "weights"), [("qwen2.5-7b", 6.53e9), ("deepseek-v2-lite", 2.45e9 - 102400 * 2048)]
)
def test_a_token_costs_two_operations_for_each_active_weight(shape, weights):
    assert prefill_flops(read_config(SHAPES / shape), 1) == pytest.approx(2 * weights, rel=0.01)
