"""Runs clang-tidy for scripts/lint on each batch of the unity build, and remembers what passed.

Usage: tidy.py CLANG_TIDY FILE...

A header is checked through the sources that include it.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem" / "clang-tidy"
JOBS = len(os.sched_getaffinity(0))
SOURCE_SUFFIXES = (".cpp", ".cu")


@dataclass(frozen=True)
class Unit:
    sources: tuple[Path, ...]
    compiler: str
    flags: tuple[str, ...]


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=BUILD, check=True, stdout=subprocess.PIPE, text=True).stdout


def sources_in(file: Path) -> list[Path]:
    if file.parent.name != "Unity":
        return [file]
    names = re.findall(r'^#include "(.*)"', file.read_text(encoding="utf-8"), re.MULTILINE)
    return [Path(name).resolve() for name in names]


def compiled_units() -> list[Unit]:
    """Leaves out nvcc's entries: kernels are checked as the emulator compiles them, as host C++."""
    units = []
    seen: set[Path] = set()
    for entry in json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8")):
        compiler, *words = shlex.split(entry["command"])
        # A generated source may not exist yet.
        sources = [
            source
            for source in sources_in(Path(entry["file"]).resolve())
            if source not in seen and not source.is_relative_to(BUILD)
        ]
        if sources and Path(compiler).name != "nvcc":
            seen.update(sources)
            units.append(Unit(tuple(sources), compiler, tuple(words[: words.index("-o")])))
    return units


def example_units() -> list[Unit]:
    """examples/ is a project of its own, which sees only the public headers and MPI."""
    mpi = [f"-isystem{folder}" for folder in output_of("mpicxx", "--showme:incdirs").split()]
    flags = ("-std=c++20", f"-I{ROOT / 'include'}", "-DOMPI_SKIP_MPICXX", *mpi)
    return [Unit((source,), "c++", flags) for source in (ROOT / "examples").glob("*.cpp")]


@contextlib.contextmanager
def joined(unit: Unit) -> Iterator[Path]:
    """The sources end to end, and not included, as some checks look at the main file alone."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        file = Path(folder) / "joined.cpp"
        file.write_bytes(b"".join(source.read_bytes() for source in unit.sources))
        yield file


def with_own_names(text: str, file: Path, unit: Unit) -> str:
    """Turns places in the joined `file` into places in its sources."""
    places = [
        f"{source}:{line + 1}:"
        for source in unit.sources
        for line in range(source.read_bytes().count(b"\n"))
    ]
    return re.sub(rf"{re.escape(str(file))}:(\d+):", lambda at: places[int(at[1]) - 1], text)


def inputs_of(unit: Unit) -> list[Path]:
    """The sources and every header that the preprocessor reads for them."""
    with joined(unit) as file:
        rule = output_of(unit.compiler, *unit.flags, "-M", str(file))
    headers = shlex.split(rule.replace("\\\n", " "))[2:]
    return [*unit.sources, *((BUILD / name).resolve() for name in headers)]


@functools.cache
def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def fingerprint(version: str, unit: Unit, inputs: list[Path]) -> str:
    """Covers whole files, as comments such as NOLINT matter, but not where the checkout is."""
    files = [Path(__file__).resolve(), ROOT / ".clang-tidy", *inputs]
    text = "\n".join([version, *unit.flags, *(f"{file} {digest(file)}" for file in files)])
    return hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()


def check(clang_tidy: str, unit: Unit, stamp: Path) -> bool:
    with joined(unit) as file:
        result = subprocess.run(
            [
                clang_tidy,
                "--quiet",
                f"--config-file={ROOT / '.clang-tidy'}",
                str(file),
                "--",
                *unit.flags,
            ],
            cwd=BUILD,
            capture_output=True,
            text=True,
        )
    name = " ".join(os.path.relpath(source, ROOT) for source in unit.sources)
    if result.returncode != 0:
        print(f"FAILED\n{with_own_names(result.stdout + result.stderr, file, unit)}", flush=True)
        return False
    print(f"ok {name}", flush=True)
    stamp.touch()
    return True


def main() -> int:
    clang_tidy, *names = sys.argv[1:]
    wanted = {Path(name).resolve() for name in names}
    units = example_units() + compiled_units()
    if wanted <= {source for unit in units for source in unit.sources}:
        units = [unit for unit in units if wanted.intersection(unit.sources)]
    version = output_of(clang_tidy, "--version").strip().splitlines()[0]
    PASSED.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(JOBS) as pool:
        inputs = dict(zip(units, pool.map(inputs_of, units), strict=True))
        stamps = {
            unit: PASSED / fingerprint(version, unit, files)
            for unit, files in inputs.items()
            if wanted.intersection(files)
        }
        due = [unit for unit, stamp in stamps.items() if not stamp.exists()]
        results = list(pool.map(lambda unit: check(clang_tidy, unit, stamps[unit]), due))

    for file in sorted(wanted.difference(*inputs.values())):
        if file.suffix in SOURCE_SUFFIXES:
            print(f"skipped {os.path.relpath(file, ROOT)}, which this build does not compile")
    print(f"{sum(results)} of {len(due)} passed; {len(stamps) - len(due)} had passed unchanged")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
