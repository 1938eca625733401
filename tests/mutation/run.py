"""Runs the op suite on the emulator against each mutant of the kernels, and lists the survivors.

It exits with 1 if a survivor is not explained in tests/mutation/harmless.toml, or if fewer than 95%
are killed.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.command import BUILD, run

PROGRAM = BUILD / "tests" / "bin" / "backend_mutants_test"
MUTANTS = BUILD / "tests" / "mutation" / "mutants.json"
HARMLESS = Path(__file__).with_name("harmless.toml")
TARGET = 0.95


def numbers_after(label, text):
    return {int(number) for number in re.findall(rf"^mutant {label}: (\d+)$", text, re.MULTILINE)}


def listing():
    """The tests, and the mutants that are compiled in."""
    text = run([PROGRAM, "--gtest_list_tests"], env={"TANDEM_LIST_MUTANTS": "1"}).output()
    tests, suite = [], ""
    for line in text.splitlines():
        name = line.partition("#")[0].strip()
        if line.startswith("  "):
            tests.append(suite + name)
        elif name.endswith("."):
            suite = name
    return tests, numbers_after("exists", text)


def baseline(test):
    """The test's time, and the mutants that would change anything in it."""
    began = time.monotonic()
    text = run([PROGRAM, f"--gtest_filter={test}"], timeout=600).output()
    return time.monotonic() - began, numbers_after("differs", text)


def is_killed(number, tests):
    """`tests` are (seconds, name), and the quickest run first. One that hangs kills too."""
    for seconds, name in sorted(tests):
        try:
            result = run(
                [PROGRAM, f"--gtest_filter={name}", "--gtest_break_on_failure"],
                env={"TANDEM_MUTANT": str(number)},
                timeout=10 + 10 * seconds,
            )
        except subprocess.TimeoutExpired:
            return True
        if result.status != 0:
            return True
    return False


def name_of(mutant):
    return f"{mutant['file']}:{mutant['line']}: {mutant['change']}"


def reason_for(mutant, harmless):
    for entry in harmless.get(mutant["file"], []):
        if entry["code"] in mutant["code"] and mutant["change"] == entry["change"]:
            return str(entry["why"])
    return None


def report(mutants, survivors, tests_of):
    harmless = tomllib.loads(HARMLESS.read_text(encoding="utf-8"))
    unexplained = 0
    for number in survivors:
        mutant = mutants[number]
        reason = reason_for(mutant, harmless)
        unexplained += reason is None
        met = f"it differs in {len(tests_of[number])} tests, which pass"
        print(f"{name_of(mutant)}\n    {mutant['code']}")
        print(f"    harmless: {reason}" if reason else f"    NOT EXPLAINED: {met}")
    print()
    for kind in sorted({mutant["kind"] for mutant in mutants.values()}):
        numbers = {number for number, mutant in mutants.items() if mutant["kind"] == kind}
        print(f"{kind}: {len(numbers.difference(survivors))} of {len(numbers)} killed")
    killed = len(mutants) - len(survivors)
    print(f"all: {killed} of {len(mutants)}, {killed / len(mutants):.1%}; ", end="")
    print(f"{unexplained} of {len(survivors)} survivors are not explained")
    return unexplained == 0, killed >= TARGET * len(mutants)


def main():
    parser = argparse.ArgumentParser(prog="scripts/mutate-kernels", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="take the mutants whose FILE:LINE: holds any of these"
    )
    only = parser.parse_args().only

    tests, compiled = listing()
    described = json.loads(MUTANTS.read_text(encoding="utf-8"))
    mutants = {
        number: described[number]
        for number in sorted(compiled)
        if any(text in name_of(described[number]) for text in only or [""])
    }
    if not mutants:
        parser.error("no mutant matches; give a file of kernels/cuda, such as norm.cu")

    tests_of = collections.defaultdict(list)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for test, (seconds, differing) in zip(tests, pool.map(baseline, tests), strict=True):
            for number in differing:
                tests_of[number].append((seconds, test))
        survivors = []
        verdicts = pool.map(is_killed, mutants, [tests_of[number] for number in mutants])
        for number, killed in zip(mutants, verdicts, strict=True):
            verdict = "killed  " if killed else "SURVIVED"
            print(verdict, name_of(mutants[number]), file=sys.stderr, flush=True)
            survivors += [] if killed else [number]
    explained, enough = report(mutants, survivors, tests_of)
    return 0 if explained and (enough or only) else 1


if __name__ == "__main__":
    sys.exit(main())
