"""Checks and measures Tandem on this machine's GPU. It carries on past failures, prints one table,
and exits with 1 if any item failed.
"""

import argparse
import dataclasses
import json
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import answers, families, op_suite, speed
from benchmarks.gpu_check.session import Failed, Item, Row, Session, Skipped
from benchmarks.report import SHAPES, machine, print_table

WIDEST_DETAIL = 120
LITE = "DeepSeek-V2-Lite"
V3 = "DeepSeek-V3-FP8"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("check-gpu.json"), help="a .log is written beside it")
    add("--only", action="append", metavar="TEXT", help="run the items whose names hold this")
    add("--shape", type=Path, help="a folder with the config.json to time (default Qwen2.5-7B's)")
    add("--time-limit", type=float, default=460, metavar="SECONDS", help="for all (default 460)")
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


def all_items(session: Session, options: argparse.Namespace) -> list[Item]:
    """Those that may hang or take long come last, where they cannot starve the rest of time."""
    small = families.write_config(session, "Qwen2")
    shape = options.shape or (small if session.emulated else SHAPES / "qwen2.5-7b")
    sanitizer = options.sanitizer or (None if session.emulated else op_suite.find_sanitizer())
    against_cpu = partial(answers.against_cpu, session)
    against_eager = partial(answers.against_eager, session)
    loads = speed.loads(session.emulated)
    engine = partial(speed.engine, session, shape)
    small_lite = families.write_config(session, LITE)
    lite = partial(
        speed.v2_lite, session, small_lite if session.emulated else SHAPES / "deepseek-v2-lite"
    )

    items = [
        Item("demo model's text", 60, partial(answers.demo_text, session)),
        Item("op suite", 120, partial(op_suite.op_suite, session)),
    ]
    for family in families.FAMILIES:
        for dtype in answers.TOLERANCE:
            name = f"{family} in {dtype} against the CPU"
            items.append(Item(name, 30, partial(against_cpu, family, dtype, 1)))
    items += [
        Item("graphs against eager", 30, partial(against_eager, "Qwen2", 1)),
        Item(f"{LITE}, graphs against eager", 30, partial(against_eager, LITE, 1)),
        Item("kernels", 90, partial(speed.kernels, session)),
        *(Item(load.name, 60, partial(engine, load)) for load in loads),
        # Each run takes seconds to draw its weights, so batch 8 is left out.
        *(Item(f"{LITE} {it.name}", 60, partial(lite, it)) for it in loads if it.batch_size != 8),
        Item("NCCL on 2 ranks against the CPU", 45, partial(against_cpu, "Qwen2", "bfloat16", 2)),
        Item("NCCL on 3 ranks against the CPU", 45, partial(against_cpu, "Qwen2", "bfloat16", 3)),
        Item("graphs against eager, on 2 ranks", 45, partial(against_eager, "Qwen2", 2)),
        Item(f"{V3} on 2 ranks against the CPU", 45, partial(against_cpu, V3, "bfloat16", 2)),
        Item("transformers", 90, partial(speed.transformers, session, shape)),
        Item(f"{loads[0].name}, eager", 40, partial(engine, loads[0], eager=True)),
        Item(f"{loads[0].name}, plain kernels", 40, partial(engine, loads[0], plain=True)),
    ]
    for tool in ("memcheck", "racecheck"):
        rows = partial(op_suite.sanitized, session, sanitizer, tool)
        items.append(Item(f"op suite under {tool}", 60, rows))
    return items


def run_item(session: Session, item: Item, deadline: float) -> list[Row]:
    session.deadline = min(deadline, time.monotonic() + item.limit_s)
    if session.deadline <= time.monotonic():
        return [Row(item.name, "FAILED", "no time was left; run it alone, with --only")]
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


def check(session: Session, options: argparse.Namespace) -> bool:
    items = all_items(session, options)
    for text in options.only or []:
        if not any(text in item.name for item in items):
            names = "\n  ".join(item.name for item in items)
            raise Failed(f"no item's name holds '{text}'; give --only a part of one of:\n  {names}")
    items = [item for item in items if any(text in item.name for text in options.only or [""])]

    began = time.monotonic()
    rows: list[Row] = []
    try:
        for item in items:
            print(f"[{time.monotonic() - began:3.0f} s] {item.name}", file=sys.stderr, flush=True)
            rows += run_item(session, item, began + options.time_limit)
            # After each item, so that a run that is killed leaves what it found.
            save(options.output, session, rows, time.monotonic() - began, item is items[-1])
    except KeyboardInterrupt:
        rows.append(Row(item.name, "FAILED", "interrupted"))
    show(session, rows)
    failures = sum(row.status == "FAILED" for row in rows)
    print(f"\n{failures} failed, in {time.monotonic() - began:.0f} s. See {options.output}, and")
    print(f"{session.log.name} for every command and its output.")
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
