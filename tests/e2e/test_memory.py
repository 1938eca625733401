"""A CPU rank holds its own shard, and little else."""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.peak_memory import limit_bytes
from benchmarks.report import SHAPES
from benchmarks.synthetic import write_checkpoint
from tests.support.command import TANDEM, id_list, run

# Runs a command, then prints the kernel's figure for the largest process that it started.
PEAK_RSS = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.fixture(scope="module")
def checkpoint():
    """About 1 GB, so that keeping the files mapped, or another rank's share, breaks the limit."""
    with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
        yield folder, write_checkpoint(SHAPES / "qwen2.5-0.5b", Path(folder))


@pytest.mark.parametrize("ranks", [1, 2])
def test_peak_rss(checkpoint, ranks):
    folder, size = checkpoint
    words = [TANDEM, "generate", folder, "--prompt-ids", id_list(range(40)), "--max-tokens", 2]
    words += ["--device", "cpu", "--json", "-tp", ranks]
    *answer, measured = run([sys.executable, "-c", PEAK_RSS, *words]).output().splitlines()
    reports = json.loads("".join(answer))["ranks"]

    for rank in reports:
        assert rank["weight_bytes"] == pytest.approx(size / ranks, rel=0.02)
        assert rank["kv_bytes"] < 8 << 20
        assert int(measured) <= limit_bytes(rank)
    assert max(rank["peak_rss_bytes"] for rank in reports) == pytest.approx(int(measured), rel=0.05)
