"""Runs clang-tidy for scripts/lint, once a source file, and remembers what passed.

Usage: tidy.py CLANG_TIDY FILE...

A header is checked through the sources that include it.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem" / "clang-tidy"
JOBS = 2
SOURCE_SUFFIXES = (".cpp", ".cu")


@dataclass(frozen=True)
class Unit:
    source: Path
    compiler: str
    flags: tuple[str, ...]


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=BUILD, check=True, stdout=subprocess.PIPE, text=True).stdout


def compiled_units() -> dict[Path, Unit]:
    """Leaves out nvcc's entries: kernels are checked as the emulator compiles them, as host C++."""
    units: dict[Path, Unit] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8")):
        compiler, *words = shlex.split(entry["command"])
        source = Path(entry["file"]).resolve()
        # A generated source may not exist yet.
        if Path(compiler).name != "nvcc" and not source.is_relative_to(BUILD):
            units.setdefault(source, Unit(source, compiler, tuple(words[: words.index("-o")])))
    return units


def example_units() -> dict[Path, Unit]:
    """examples/ is a project of its own, which sees only the public headers and MPI."""
    mpi = [f"-isystem{folder}" for folder in output_of("mpicxx", "--showme:incdirs").split()]
    flags = ("-std=c++20", f"-I{ROOT / 'include'}", "-DOMPI_SKIP_MPICXX", *mpi)
    return {source: Unit(source, "c++", flags) for source in (ROOT / "examples").glob("*.cpp")}


def inputs_of(unit: Unit) -> list[Path]:
    """The source and every header that the preprocessor reads for it."""
    rule = output_of(unit.compiler, *unit.flags, "-M", str(unit.source))
    return [(BUILD / name).resolve() for name in shlex.split(rule.replace("\\\n", " "))[1:]]


@functools.cache
def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def fingerprint(version: str, unit: Unit, inputs: list[Path]) -> str:
    """Covers whole files, as comments such as NOLINT matter, but not where the checkout is."""
    configs = [folder / ".clang-tidy" for folder in unit.source.parents]
    files = [Path(__file__).resolve(), *filter(Path.exists, configs), *inputs]
    text = "\n".join([version, *unit.flags, *(f"{file} {digest(file)}" for file in files)])
    return hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()


def check(clang_tidy: str, unit: Unit, stamp: Path) -> bool:
    # The flags are GCC's, and Clang does not know all of its warnings.
    flags = [*unit.flags, "-Wno-unknown-warning-option"]
    result = subprocess.run(
        [clang_tidy, "--quiet", str(unit.source), "--", *flags],
        cwd=BUILD,
        capture_output=True,
        text=True,
    )
    name = os.path.relpath(unit.source, ROOT)
    if result.returncode != 0:
        print(f"FAILED {name}\n{result.stdout}{result.stderr}", flush=True)
        return False
    print(f"ok {name}", flush=True)
    stamp.touch()
    return True


def main() -> int:
    clang_tidy, *names = sys.argv[1:]
    wanted = {Path(name).resolve() for name in names}
    known = example_units() | compiled_units()
    only_compiled_sources = wanted <= known.keys()
    units = [unit for unit in known.values() if unit.source in wanted or not only_compiled_sources]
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
