import shutil

import pytest

from tests.support.command import DEMO, EMULATED, TANDEM


@pytest.fixture(scope="session", autouse=True)
def built_command():
    if not TANDEM.exists():
        pytest.fail(f"{TANDEM} is missing; run scripts/test, or set TANDEM_BUILD_DIR", False)


@pytest.fixture
def emulator():
    if not EMULATED.exists():
        pytest.skip("tandem-emulated is built only where the CUDA toolkit is installed")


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
