"""What the benchmarks share: a load, and the printing and saving of figures."""

import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.command import ROOT

SHAPES = ROOT / "configs" / "models"
RESULTS = ROOT / "benchmarks" / "results"


class Load(NamedTuple):
    batch_size: int
    input_len: int
    output_len: int

    def words(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in self._asdict().items()]

    def __str__(self) -> str:
        return f"{self.batch_size} x ({self.input_len} in, {self.output_len} out)"


def read_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_text(encoding="utf-8-sig")))


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """As Markdown, with the first row as the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |")


def save(path: Path, figures: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine(), **figures}, indent=2) + "\n")
    print(f"\n{machine()}. The figures are in {path}.")
