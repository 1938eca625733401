"""The op suite on the card, alone and under compute-sanitizer."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.gpu_check.session import TIMED_OUT, Failed, Row, Session, Skipped, require_success
from tests.support.command import BUILD, Environment, Result, Words

SANITIZER_FOUND_ERRORS = 99


@dataclass(frozen=True)
class Part:
    """Filters for GoogleTest, where {} stands for the subject."""

    on_gpu: str
    on_emulator: str  # a sample: the tests run the whole suite there


OPS = Part("Cuda/*/{}-Cuda/TileEdges.*:Cuda/FarOffsets.*", "Emulated/Ops.AddsTheBias*/{}")
TILE_EDGES = Part("Cuda/TileEdges.*/{}", "Cuda/TileEdges.Sampling*/{}")
FAR_OFFSETS = Part("Cuda/FarOffsets.*/{}", "Cuda/FarOffsets.InThePenalty*/{}")


def suite(session: Session, part: Part, subjects: str) -> Words:
    program = "backend_emulated_test" if session.emulated else "backend_test"
    tests = (part.on_emulator if session.emulated else part.on_gpu).format(subjects)
    return [BUILD / "tests" / "bin" / program, f"--gtest_filter={tests}", "--gtest_color=no"]


def tests_marked(mark: str, result: Result) -> list[str]:
    names = re.findall(rf"^\[ *{mark} *\] \w+/\w+\.([\w/]+)", result.stdout, re.MULTILINE)
    return list(dict.fromkeys(names))


def require_no_failure(result: Result) -> None:
    if failed := tests_marked("FAILED", result):
        thrown = re.search(r'exception with description "(.*)" thrown', result.stdout)
        cause = f": {thrown[1]}" if thrown else ""
        raise Failed(f"{len(failed)} tests failed, first {failed[0]}{cause}")


def verdict(name: str, result: Result) -> Row:
    require_no_failure(result)
    passed = len(tests_marked("OK", result))
    try:
        require_success(result)
    except Failed as failure:
        last = tests_marked("RUN", result)[-1:]
        raise Failed(", in ".join([str(failure), *last])) from None
    if not passed:
        reason = re.search(r"Skipped\n(.+)", result.stdout)
        if reason and "of GPU memory" in reason[1]:
            raise Skipped(reason[1])
        raise Failed(f"no test ran: {reason[1]}" if reason else "no test ran")
    skipped = len(tests_marked("SKIPPED", result))
    detail = f"{passed} tests passed" + (f", {skipped} skipped" if skipped else "")
    return Row(name, "ok", detail, {"passed": passed, "skipped": skipped})


def op_suite(
    session: Session, part: Part, name: str, *, env: Environment | None = None
) -> Iterator[Row]:
    yield verdict(name, session.run(suite(session, part, "*"), env))


def find_sanitizer() -> str | None:
    toolkits = (os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def sanitized(session: Session, sanitizer: str | None, tool: str, name: str) -> Iterator[Row]:
    if sanitizer is None:
        raise Skipped("needs a real GPU" if session.emulated else "compute-sanitizer is absent")
    options = ["--tool", tool, "--error-exitcode", SANITIZER_FOUND_ERRORS, "--print-limit", 20]
    # The backend checks every call's status itself, and races in cuBLAS are not ours to find.
    options += (
        ["--report-api-errors", "no"] if tool == "memcheck" else ["--kernel-name", "kns=tandem"]
    )
    # Shuffled, so that a run whose time ends early has still met all kinds of kernel.
    order = ["--gtest_shuffle", "--gtest_random_seed=1"]
    result = session.run([sanitizer, *options, *suite(session, OPS, "bfloat16*"), *order])

    if "Device not supported" in result.stdout + result.stderr:
        raise Skipped("compute-sanitizer does not support this device or sandbox")
    finding = re.search(r"^=+ ((?:Invalid|Error|Barrier error|Uninit).*)", result.stdout, re.M)
    if finding or result.status == SANITIZER_FOUND_ERRORS:
        raise Failed(finding[1] if finding else "the sanitizer found errors")
    passed = len(tests_marked("OK", result))
    if result.status == TIMED_OUT and tests_marked("RUN", result):
        require_no_failure(result)
        yield Row(name, "partial", f"{passed} tests clean when time ran out", {"passed": passed})
    else:
        yield verdict(name, result)
