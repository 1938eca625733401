"""The speeds as bars."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.compare_hosts.setups import APART
from benchmarks.compare_hosts.table import SPEEDS, Rounds, series

SHOWN = ("decode_tok_s", "prefill_tok_s", "16_tok_s")
COLOURS = {"llama.cpp": "#d9903d", "transformers": "#8d72b5", APART: "#c4c9cf"}
TANDEM_COLOUR = "#2a6fb0"


def draw(path: Path, title: str, rounds: Rounds) -> None:
    first = next(iter(rounds.values()))
    measured = [row for row in SPEEDS if series(first, row.key)]
    rows = [row for row in measured if row.key in SHOWN] or measured
    figure = Figure(figsize=(2.5 + 2.8 * len(rows), 1.3 + 0.3 * len(rounds)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    for panel, row in zip(panels, rows, strict=True):
        for place, (name, runs) in enumerate(rounds.items()):
            if not (values := series(runs, row.key)):
                continue
            median = statistics.median(values)
            colour = COLOURS.get(name.partition(":")[0], TANDEM_COLOUR)
            reach = [[median - min(values)], [max(values) - median]]
            panel.barh(place, median, xerr=reach, color=colour, error_kw={"elinewidth": 0.8})
            label = f" {median:.{0 if median >= 100 else 1}f}"
            panel.text(max(values), place, label, va="center", fontsize=8)
        panel.set_title(f"{row.label}, tokens a second", fontsize=9, loc="left")
        panel.margins(x=0.15)
        panel.tick_params(labelsize=8, left=False)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rounds)), list(rounds))
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)
