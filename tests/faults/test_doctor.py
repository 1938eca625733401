"""`tandem doctor` describes the ranks and links, and puts a remedy beside each problem."""

import json
import shutil

from tests.support.command import DEMO, EMULATED, MPIRUN_AS_ROOT, TANDEM, run


def problems_in(report, severity):
    found = [one for one in report["problems"] if one["severity"] == severity]
    assert all(one["remedy"] for one in found)
    return " | ".join(one["problem"] for one in found)


def test_one_rank_needs_no_model():
    table = run([TANDEM, "doctor"]).output()
    assert all(word in table for word in ("host", "device", "CPUs", "memory", "Tandem 0."))


def test_two_hosts_and_their_slow_link(hosts):
    hosts.limit_rate("20mbit")
    words = hosts.on("a", TANDEM, "doctor", DEMO, "--hosts", "a,b", "--json")
    report = run(words, env=hosts.env).json()
    assert [(rank["host"], rank["cpus"], rank["interface"]) for rank in report["ranks"]] == [
        (host, str(cpu), "eth0") for host, cpu in zip("ab", hosts.cpus, strict=True)
    ]
    assert all("Open MPI" in rank["versions"] for rank in report["ranks"])
    (link,) = report["links"]
    assert link["hosts"] == ["a", "b"] and link["bytes_s"] < 2 * 20e6 / 8
    warnings = problems_in(report, "warning")
    assert "the link from a to b is slow" in warnings
    assert "rank 1 on b may use 1 of its host's" in warnings
    assert any("the model fits" in note for note in report["notes"])


def test_it_carries_on_past_each_error(hosts, tmp_path):
    damaged = shutil.copytree(DEMO, tmp_path / "model")
    (damaged / "model.safetensors").write_bytes(b"")
    each = [
        [TANDEM, "doctor", model, "--json", "--memory-limit", "1M"] for model in (DEMO, damaged)
    ]
    words = ["mpirun", "-H", "a", "-n", 1, *each[0], ":", "-H", "b", "-n", 1, *each[1]]
    result = run(hosts.on("a", *words), env=hosts.env | MPIRUN_AS_ROOT)
    assert result.status == 1
    report = json.loads(result.stdout)
    errors = problems_in(report, "error")
    assert "rank 1 on b" in errors and "model.safetensors is empty" in errors
    assert "the model needs" in errors
    assert len(report["links"]) == 1


def test_gpus_are_described_with_their_libraries(emulator):
    report = run([EMULATED, "doctor", "-n", 2, "--device", "cuda", "--json"]).json()
    assert all(
        "CUDA" in rank["versions"] and "mulated" in rank["device"] for rank in report["ranks"]
    )
    assert len(report["links"]) == 1
