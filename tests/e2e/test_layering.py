"""Each folder includes only what docs/architecture.md allows it."""

import re

import pytest

from tests.support.command import ROOT

PUBLIC = r"tandem/.*"
PUBLIC_VALUES = r"tandem/(error|events|export|options|request)\.hpp"
BASE = rf"(core|util)/.*|health/(device_)?progress\.hpp|{PUBLIC_VALUES}"
KERNEL_COMMON = r"kernels/common/.*"
BACKEND = r"backend/[^/]*"
COMM = r"comm/[^/]*"
MODEL = [BASE, BACKEND, COMM, "(models|layers|parallel)/.*", r"scheduler/step\.hpp"]

# Besides its own headers. A file follows the rule of its innermost folder here.
ALLOWED = {
    "include/tandem": [],
    "kernels/common": [BASE],
    "kernels/cpu": [BASE, KERNEL_COMMON],
    "kernels/cuda": [BASE, KERNEL_COMMON],
    "src/util": [r"core/error\.hpp"],
    "src/core": ["util/.*", PUBLIC_VALUES],
    "src/checkpoint": [BASE],
    "src/text": [BASE],
    "src/grammar": [BASE],
    "src/parallel": [BASE],
    "src/scheduler": [BASE],
    "src/backend": [BASE, KERNEL_COMMON],
    "src/backend/cpu": [BASE, BACKEND, KERNEL_COMMON, "kernels/cpu/.*"],
    "src/backend/cuda": [BASE, BACKEND, KERNEL_COMMON, "kernels/cuda/.*"],
    "src/comm": [BASE, BACKEND],
    "src/comm/mpi": [BASE, BACKEND, COMM, r"tandem/mpi\.hpp"],
    "src/comm/nccl": [
        BASE,
        BACKEND,
        COMM,
        r"backend/cuda/(cuda_error|queue|shared_library)\.hpp",
        r"kernels/cuda/wire\.hpp",
    ],
    "src/health": [BASE, COMM],
    "src/layers": [BASE, BACKEND, COMM, "parallel/.*", "checkpoint/.*"],
    "src/models": [BASE, BACKEND, "layers/.*", "parallel/.*", r"checkpoint/config\.hpp"],
    "src/worker": MODEL,
    "src/planner": [*MODEL, "worker/.*", r"backend/(cpu/cpu_backend|cuda/reserved_bytes)\.hpp"],
    "src/runtime": [r"(?!engine/|kernels/|launcher/|server/|tests/).*"],
    "src/engine": [PUBLIC, BASE, COMM, "(checkpoint|grammar|health|runtime|scheduler|text)/.*"],
    "src/server": [PUBLIC, BASE],
    "launcher": [
        PUBLIC,
        BASE,
        "(checkpoint|parallel|planner|server|text)/.*",
        r"comm/(control|nccl_settings)\.hpp",
        r"health/monitor\.hpp",
        r"runtime/(checkup|plan_report|survey)\.hpp",
    ],
    "examples": [PUBLIC],
}

# Where each vendor's headers may appear.
VENDORS = {
    r"cuda.*\.h|cublas.*\.h": ("kernels/cuda/", "src/backend/cuda/", "src/comm/nccl/"),
    r"xgrammar/.*": ("src/grammar/",),
    r"nccl\.h": ("src/comm/nccl/",),
    r"mpi\.h": ("src/comm/mpi/", "include/tandem/mpi.hpp", "launcher/", "examples/"),
}

SOURCES = sorted(
    file.relative_to(ROOT).as_posix()
    for top in ("include", "kernels", "src", "launcher", "examples")
    for file in (ROOT / top).rglob("*")
    if file.suffix in (".cpp", ".hpp", ".h", ".cu", ".cuh") and "CMakeFiles" not in file.parts
)


def folder_of(file: str) -> str | None:
    return max((name for name in ALLOWED if file.startswith(name + "/")), key=len, default=None)


def may_include(file: str, header: str) -> bool:
    for pattern, places in VENDORS.items():
        if re.fullmatch(pattern, header):
            return file.startswith(places)
    for root in ("include/", "src/", "", file.rpartition("/")[0] + "/"):
        if (ROOT / (root + header)).is_file():
            path = (ROOT / (root + header)).resolve().relative_to(ROOT).as_posix()
            name = path.removeprefix("include/").removeprefix("src/")
            return folder_of(path) == folder_of(file) or any(
                re.fullmatch(pattern, name) for pattern in ALLOWED[folder_of(file)]
            )
    # Not the project's. Public headers take only the standard library, whose names are bare.
    return folder_of(file) != "include/tandem" or header.isidentifier()


def test_every_source_has_a_rule():
    assert {folder_of(file) for file in SOURCES} == set(ALLOWED)


def test_includes_follow_the_rules():
    include = re.compile(r'^\s*#\s*include\s*["<](.*?)[">]', re.MULTILINE)
    broken = [
        f"{file} includes {header}"
        for file in SOURCES
        for header in include.findall((ROOT / file).read_text(encoding="utf-8"))
        if not may_include(file, header)
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("src/scheduler/new.cpp", "backend/backend.hpp"),
        ("src/scheduler/new.cpp", "../backend/backend.hpp"),
        ("src/layers/new.cpp", "backend/cpu/cpu_backend.hpp"),
        ("src/backend/new.hpp", "backend/cpu/cpu_backend.hpp"),
        ("kernels/cpu/new.cpp", "backend/backend.hpp"),
        ("src/engine/new.cpp", "cuda_runtime.h"),
        ("src/server/new.cpp", "engine/input_processor.hpp"),
        ("launcher/new.cpp", "engine/replica.hpp"),
        ("include/tandem/new.hpp", "fmt/format.h"),
    ],
)
def test_the_rules_catch_a_breach(file, header):
    assert not may_include(file, header)
