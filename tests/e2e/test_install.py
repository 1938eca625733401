"""The installed command, and programs built against the installed CMake package."""

import pytest

from tests.support.command import BUILD, DEMO, ROOT, mpirun, run
from tests.support.demo import WHO, answer_to


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run(["cmake", "--install", BUILD, "--prefix", folder / "staged"]).output()
    # Packagers and cluster admins install in one place and use it from another.
    return (folder / "staged").rename(folder / "moved")


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    source = ["-S", ROOT / "examples", "-B", folder, "-G", "Ninja"]
    run(["cmake", *source, f"-DCMAKE_PREFIX_PATH={prefix}"]).output()
    run(["cmake", "--build", folder], timeout=300).output()
    return folder


def test_the_installed_command(prefix):
    command = prefix / "bin" / "tandem"
    result = run([command, "generate", DEMO, "-p", WHO, "--device", "cpu", "-tp", 2])
    assert result.output() == answer_to(WHO) + "\n"
    assert str(BUILD) not in run(["ldd", command]).output()
    assert list((prefix / "bin").iterdir()) == [command], "test equipment is not installed"


def test_the_plain_example_needs_no_mpi(examples):
    assert run([examples / "stream", DEMO, "你好"]).output() == answer_to("你好") + "\n"
    assert "libmpi" not in run(["ldd", examples / "stream"]).output()


def test_the_example_that_owns_mpi(examples):
    words = ["env", "CUDA_VISIBLE_DEVICES=", examples / "mpi_host", DEMO, WHO]
    assert mpirun("--oversubscribe", "-np", 2, *words).output() == answer_to(WHO) + "\n"
