"""Checks the planner and the layouts on two CPU hosts. A host is a network namespace with one
core, so this needs root. Each round measures everything once, and a figure is the median of the
rounds. The parts that are run replace their figures in --output.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compare_hosts.measure import Meter, together
from benchmarks.compare_hosts.setups import across, linked_hosts, on_cores
from benchmarks.compare_hosts.table import spread
from benchmarks.report import RESULTS, SHAPES, Load, print_table, save
from tests.support.hosts import Hosts, HostsUnavailable

Json = dict[str, Any]

ONE_HOST, TP2, PP2, DP2 = "-tp 1", "-tp 2", "-tp 1 -pp 2", "-tp 1 -dp 2"
NAMES = {ONE_HOST: "1 host", TP2: "TP2", PP2: "PP2", DP2: "DP2"}
# One request goes to one replica, so for latency DP2 is one host.
LAYOUTS = {"latency": (ONE_HOST, TP2, PP2), "throughput": (ONE_HOST, TP2, PP2, DP2)}


LOADS = {"latency": Load(1, 16, 16), "throughput": Load(16, 8, 12)}
LINKS = ["10gbit", "1gbit", "100mbit", "1mbit", "1ms", "5ms"]
# At 1 Mbit/s TP2 takes most of a second for each token, whatever the batch.
BRIEF_LOADS = {"latency": Load(1, 3, 3), "throughput": Load(2, 2, 3)}
# At 1 Gbit/s: the load, and the least throughput against one host.
SCALING = {DP2: (Load(64, 8, 8), 1.85), PP2: (Load(16, 16, 32), 1.7)}
PARTS = ["scaling", *LINKS]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run compare_layouts", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--shape", type=Path, default=SHAPES / "qwen2.5-0.5b", help="a folder with a config.json")
    add("--rounds", type=int, default=11)
    add("--output", type=Path, default=RESULTS / "compare_layouts.json")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not a part; use {', '.join(PARTS)}")
    return options


class Rig(NamedTuple):
    hosts: Hosts
    meter: Meter

    def plan(self, *words: object) -> Json:
        return dict(self.meter.json(across(self.hosts, "", ""), "plan", *words))

    def measure(self, layout: str, load: Load) -> Json:
        print(f"  {NAMES[layout]}, {load}", file=sys.stderr)
        alone = on_cores("", self.hosts.cpus[0])
        setup = alone if layout == ONE_HOST else across(self.hosts, "", layout)
        return dict(self.meter.bench(setup, load))

    def apart(self, load: Load) -> float:
        """Two programs that never talk, with half the requests each: what the machine can give."""
        half = load._replace(batch_size=load.batch_size // 2)
        reports = self.meter.bench_apart(self.hosts.cpus, half)
        return together([report["output_tok_s"] for report in reports])


def measure_scaling(rig: Rig) -> Json:
    return {
        layout: {
            "one_host": rig.measure(ONE_HOST, load)["output_tok_s"],
            "two_hosts": rig.measure(layout, load)["output_tok_s"],
            "apart": rig.apart(load),
        }
        for layout, (load, _) in SCALING.items()
    }


def speeds_in(report: Json, goal: str) -> dict[str, float]:
    speeds = {"output_tok_s": report["output_tok_s"]}
    if goal == "latency":
        speeds |= {
            "first_token_per_s": 1 / report["ttft_s"],
            "decode_tok_s": report["decode_tok_s"],
        }
    return speeds


def measure_goal(rig: Rig, goal: str, link: str) -> Json:
    # The choice is the one that any command makes, knowing nothing of the load.
    result = {"choice": rig.plan("--optimize-for", goal)["choice"], "predicted": {}, "measured": {}}
    for layout in LAYOUTS[goal]:
        load = (BRIEF_LOADS if (link, layout) == ("1mbit", TP2) else LOADS)[goal]
        # Just before each measurement, as the machine's speed drifts.
        plan = rig.plan(*load.words())
        (predicted,) = (one for one in plan["layouts"] if one["flags"] == layout)
        result["predicted"][layout] = speeds_in(predicted, goal)
        result["measured"][layout] = speeds_in(rig.measure(layout, load), goal)
    return result | {"probe_s": plan["probe_s"], "cluster": plan["cluster"]}


def measure(part: str, shape: Path) -> Json:
    with linked_hosts("1gbit" if part == "scaling" else part) as hosts:
        rig = Rig(hosts, Meter(shape.resolve(), dummy=True))
        if part == "scaling":
            return measure_scaling(rig)
        return {goal: measure_goal(rig, goal, part) for goal in LAYOUTS}


def median_of(rounds: list[Json]) -> Json:
    """Of each speed, however deep it lies."""
    series = {key: [one[key] for one in rounds] for key in rounds[0]}
    return {
        key: median_of(values) if isinstance(values[0], dict) else statistics.median(values)
        for key, values in series.items()
    }


def print_scaling(rounds: list[Json]) -> None:
    rows = [["Layout", "Requests", "1 host", "2 hosts", "Ratio", "Target", "2 separate programs"]]
    for layout, (load, target) in SCALING.items():
        runs = [one[layout] for one in rounds]
        speeds = (spread([run[key] for run in runs]) for key in ("one_host", "two_hosts"))
        ratio, ceiling = (
            spread([run[key] / run["one_host"] for run in runs]) for key in ("two_hosts", "apart")
        )
        rows.append([NAMES[layout], str(load), *speeds, ratio, f"{target:.2f}", ceiling])
    print("\nOutput tokens a second at 1 Gbit/s\n")
    print_table(rows)


def row_for(rounds: list[Json]) -> list[str]:
    measured = median_of([one["measured"] for one in rounds])
    misses = {
        (layout, key): statistics.median(
            one["predicted"][layout][key] / one["measured"][layout][key] - 1 for one in rounds
        )
        for layout, speeds in measured.items()
        for key in speeds
    }
    output = {layout: speeds["output_tok_s"] for layout, speeds in measured.items()}
    choices = sorted({one["choice"] for one in rounds})
    return [
        *(f"{speed:.1f} ({misses[one, 'output_tok_s']:+.0%})" for one, speed in output.items()),
        " or ".join(NAMES[choice] for choice in choices),
        f"{min(output[choice] for choice in choices) / max(output.values()):.0%}",
        f"{max(misses.values(), key=abs):+.0%}",
    ]


def print_links(links: dict[str, list[Json]]) -> None:
    for goal, layouts in LAYOUTS.items():
        rows = [["Link", *(NAMES[one] for one in layouts), "Chosen", "Of the best", "Worst miss"]]
        rows += [[name, *row_for([one[goal] for one in rounds])] for name, rounds in links.items()]
        print(f"\nFor {goal}: output tokens a second (and the prediction's miss)\n")
        print_table(rows)
    print("\nThe longest time to measure the ranks")
    for name, rounds in links.items():
        print(f"  {name}: {max(one[goal]['probe_s'] for one in rounds for goal in LAYOUTS):.2f} s")


def main() -> None:
    options = parse_arguments()
    earlier = json.loads(options.output.read_text()) if options.output.exists() else {}
    parts = earlier["parts"] if earlier.get("shape") == options.shape.name else {}
    wanted = list(dict.fromkeys(options.parts or PARTS))
    parts |= {part: [] for part in wanted}
    for index in range(options.rounds):
        for part in wanted:
            print(f"{part}, round {index + 1} of {options.rounds}", file=sys.stderr)
            parts[part].append(measure(part, options.shape))

    if "scaling" in parts:
        print_scaling(parts["scaling"])
    if links := {name: parts[name] for name in LINKS if name in parts}:
        print_links(links)
    save(options.output, {"shape": options.shape.name, "parts": parts})


if __name__ == "__main__":
    try:
        main()
    except (HostsUnavailable, OSError, RuntimeError) as error:
        sys.exit(f"compare_layouts: {error}")
