"""The benchmark harness, at a size that shows only that it works."""

import json
import sys

import pytest

from tests.support.command import DEMO, ROOT, run

QUICK = ["--model", DEMO, "--rounds", 1, "--loads", "decode", "8", "--read-mib", 8]


def compare(tmp_path, *words, prefix=(), env=None):
    output = tmp_path / "out.json"
    line = [*prefix, sys.executable, "-m", "benchmarks.compare_hosts", *QUICK, *words]
    table = run([*line, "--output", output], env={"PYTHONPATH": str(ROOT), **(env or {})}).output()
    assert output.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    return table, {name: runs[0] for name, runs in json.loads(output.read_text())["rounds"].items()}


def test_on_test_hosts_a_delay_shows_as_network_time(hosts, tmp_path):
    if hosts.cpus[0] == hosts.cpus[1]:
        pytest.skip("two hosts need two cores")
    table, figures = compare(tmp_path, "--links", "2ms")
    assert list(figures) == ["1 host", "2 hosts, 2ms", "1 host, 2 threads", "2 programs apart"]
    assert "share one machine" in table and "| 2 hosts, 2ms " in table
    assert figures["1 host"]["step_network_s"] == 0
    pair = figures["2 hosts, 2ms"]
    assert pair["itl_p99_s"] >= pair["itl_p50_s"] > 0.004
    assert pair["step_network_s"] + pair["step_waiting_s"] > 0.004


def test_on_the_hosts_of_a_file_as_an_editor_saved_it(hosts, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes("\ufeff# ours\r\na slots=1\r\n\r\nb slots=1\r\n".encode())
    words = ["--hostfile", hostfile, "--layout=-tp 2"]
    _, figures = compare(tmp_path, *words, prefix=hosts.on("a"), env=hosts.env)
    assert list(figures) == ["1 host", "2 hosts"]
    assert figures["2 hosts"]["step_network_s"] > 0 == figures["1 host"]["step_network_s"]
