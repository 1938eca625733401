import os
import shutil

import pytest

from tests.support.command import BUILD, DEMO, EMULATED, ROOT, TANDEM, run

SYSTEM = ("/usr/bin", "/bin")


@pytest.fixture(scope="session", autouse=True)
def built_command():
    if not TANDEM.exists():
        pytest.fail(f"{TANDEM} is missing; run scripts/test, or set TANDEM_BUILD_DIR", False)


@pytest.fixture(params=["cpu", "emulated"])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return request.param


@pytest.fixture
def demo_copy(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "model")


@pytest.fixture(scope="session")
def demo_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(DEMO)


@pytest.fixture(scope="session")
def tarball(tmp_path_factory):
    if not shutil.which("dpkg-query") or os.path.dirname(shutil.which("mpirun")) not in SYSTEM:
        pytest.skip("scripts/package needs Debian or Ubuntu, and its Open MPI")
    file = tmp_path_factory.mktemp("tarball") / "tandem.tar.gz"
    checks = ["--with-checks"] if EMULATED.exists() else []
    words = [ROOT / "scripts" / "package", *checks, "--from", BUILD, "--output", file]
    run(words, timeout=600).output()
    return file


@pytest.fixture(scope="session")
def package(tarball, tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run(["tar", "-xf", tarball, "-C", folder, "--strip-components", 1]).output()
    return folder
