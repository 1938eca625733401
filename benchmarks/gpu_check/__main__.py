"""Checks and measures Tandem on this machine's GPU, in stages of under 8 minutes each. It carries
on past failures, prints one table, and exits with 1 if any item failed.
"""

import argparse
import dataclasses
import json
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.gpu_check import stages
from benchmarks.gpu_check.session import Failed, Item, Row, Session, Skipped
from benchmarks.report import machine, print_table

WIDEST_DETAIL = 120


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("check-gpu.json"), help="a .log is written beside it")
    add("--stage", action="append", choices=stages.NAMES, help="by default all, in this order")
    add("--only", action="append", metavar="TEXT", help="run the items whose names hold this")
    add("--shape", type=Path, help="a folder with the config.json to time (default Qwen2.5-7B's)")
    add(
        "--time-limit", type=float, default=460, metavar="SECONDS", help="for a stage (default 460)"
    )
    add("--sanitizer", metavar="PROGRAM", help="compute-sanitizer, if it is in no usual place")
    add("--emulated", action="store_true", help="try the check itself, on the CUDA emulator")
    options = parser.parse_args()
    if options.shape and not (options.shape / "config.json").is_file():
        parser.error(f"{options.shape} has no config.json; give --shape a model's folder")
    if not 0 < options.time_limit < 1e6:
        parser.error("--time-limit must be a positive number of seconds")
    if options.output.suffix == ".log":
        parser.error("--output is for the JSON; give it a name that ends in .json")
    return options


def run_item(session: Session, item: Item, deadline: float) -> list[Row]:
    session.deadline = min(deadline, time.monotonic() + item.limit_s)
    if session.deadline <= time.monotonic():
        return [Row(item.name, "skipped", "its stage had no time left; run it with --only")]
    rows = []
    try:
        for row in item.rows(item.name):
            rows.append(row)
    except Skipped as reason:
        rows.append(Row(item.name, "skipped", str(reason)))
    except (Failed, OSError) as reason:
        rows.append(Row(item.name, "FAILED", str(reason)))
    except Exception as error:  # such as output that is not JSON: the other items must still run
        traceback.print_exc(file=session.log)
        rows.append(Row(item.name, "FAILED", f"unexpected output: {error!r}"))
    return rows


def heading(session: Session) -> str:
    if session.emulated:
        return "EMULATED on a CPU, at small sizes. No figure here is a GPU's."
    return f"{session.card.get('card', 'GPU not measured')}; {machine()}."


def save(path: Path, session: Session, rows: list[Row], seconds: float, finished: bool) -> None:
    report = {
        "emulated": session.emulated,
        "passed": finished and all(row.status != "FAILED" for row in rows),
        "finished": finished,
        "card": session.card.get("card"),
        "machine": machine(),
        "seconds": round(seconds, 1),
        "items": [dataclasses.asdict(row) | {"emulated": session.emulated} for row in rows],
    }
    path.write_text(json.dumps(report, indent=2) + "\n")


def show(session: Session, rows: list[Row]) -> None:
    def detail(row: Row) -> str:
        text = " ".join(row.detail.split())
        text = text if len(text) <= WIDEST_DETAIL else text[: WIDEST_DETAIL - 3] + "..."
        return f"emulated: {text}" if session.emulated else text

    print(f"{heading(session)}\n")
    print_table([["Item", "Result", "Detail"], *([r.name, r.status, detail(r)] for r in rows)])


def chosen_stages(session: Session, options: argparse.Namespace) -> list[list[Item]]:
    chosen = [
        stage.items
        for stage in stages.all_stages(session, options.shape, options.sanitizer)
        if stage.name in (options.stage or stages.NAMES)
    ]
    names = [item.name for items in chosen for item in items]
    for text in options.only or []:
        if not any(text in name for name in names):
            listed = "\n  ".join(names)
            raise Failed(
                f"no item's name holds '{text}'; give --only a part of one of:\n  {listed}"
            )
    texts = options.only or [""]
    return [
        [item for item in items if any(text in item.name for text in texts)] for items in chosen
    ]


def check(session: Session, options: argparse.Namespace) -> bool:
    chosen = chosen_stages(session, options)
    left = sum(map(len, chosen))
    began = time.monotonic()
    rows: list[Row] = []
    try:
        for items in chosen:
            deadline = time.monotonic() + options.time_limit
            for item in items:
                print(
                    f"[{time.monotonic() - began:4.0f} s] {item.name}", file=sys.stderr, flush=True
                )
                rows += run_item(session, item, deadline)
                left -= 1
                # After each item, so that a run that is killed leaves what it found.
                save(options.output, session, rows, time.monotonic() - began, left == 0)
    except KeyboardInterrupt:
        rows.append(Row(item.name, "FAILED", "interrupted"))
    show(session, rows)
    failures = sum(row.status == "FAILED" for row in rows)
    skipped = sum(row.status == "skipped" for row in rows)
    print(f"\n{failures} failed and {skipped} were skipped, in {time.monotonic() - began:.0f} s.")
    print(f"See {options.output}, and {session.log.name} for every command and its output.")
    return failures == 0


def main() -> int:
    options = parse_arguments()
    # So that the running command is ended too, and the table is still printed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="tandem-") as scratch,
            options.output.with_suffix(".log").open("w", encoding="utf-8") as log,
        ):
            session = Session(options.emulated, Path(scratch), log)
            if not (program := session.program("tandem")).exists():
                raise Failed(f"{program} is missing; build it, or set TANDEM_BUILD_DIR")
            return 0 if check(session, options) else 1
    except (Failed, OSError) as error:
        print(f"scripts/check-gpu: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
