"""scripts/run builds for the GPUs that are present, and runs the model that is asked for."""

import os
import shutil

import pytest

from tests.support.command import BUILD, DEMO, ROOT, run
from tests.support.demo import STORY, answer_to

PROJECT = """cmake_minimum_required(VERSION 3.25)
project(choice CXX)
set(TANDEM_CUDA NATIVE)
include({root}/cmake/Cuda.cmake)
"""


@pytest.mark.parametrize(
    ("cards", "env", "said"),
    [
        ("", {}, "for the CPU only, as this machine has no GPU"),
        ("7.5 8.9 8.6 8.9", {}, "(architectures 89-real;86-real)"),
        ("99.0", {}, "(architectures 80-real;90"),
        ("", {"CUDAARCHS": "90"}, "(architectures 90)"),
    ],
    ids=["none", "mixed", "newer-than-the-toolkit", "asked"],
)
def test_the_architectures(emulator, tmp_path, cards, env, said):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(root=ROOT))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {cards}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = ["env", "-u", "CUDAARCHS", *(f"{name}={value}" for name, value in env.items())]
    words += ["cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build"]
    assert said in run(words, env=path).output()


def test_a_settings_file_chooses_the_model_and_the_prompt(tmp_path):
    """In a copy that builds nothing, and has no model of its own."""
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    shutil.copy(ROOT / "scripts/run", scripts)
    for name in ("setup", "cmake"):
        (scripts / name).symlink_to(shutil.which("true"))
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "job.yaml").write_text(f"model: {DEMO}\nprompt: {STORY}\ndevice: cpu\n")
    path = {"PATH": f"{scripts}:{os.environ['PATH']}"}
    result = run([scripts / "run", "--config", tmp_path / "job.yaml"], env=path)
    assert result.output() == answer_to(STORY) + "\n"
