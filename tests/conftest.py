import contextlib
import os

import pytest

# Each worker has one core, on which torch's threads would spin for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support")

from tests.support.command import EMULATED  # noqa: E402
from tests.support.hosts import HostsUnavailable, two_hosts  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes whole files, for their fixtures. One takes all tests that have deadlines."""
    for item in items:
        faults = "faults" in (item.path.parent.name, item.path.stem.removeprefix("test_"))
        item.add_marker(pytest.mark.xdist_group("faults" if faults else item.path.stem))


@pytest.fixture
def make_hosts():
    """Takes the options of `two_hosts`, and skips the test where they cannot be made."""

    def make(**options):
        try:
            return stack.enter_context(two_hosts(**options))
        except HostsUnavailable as reason:
            pytest.skip(str(reason))

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def hosts(make_hosts):
    return make_hosts()


@pytest.fixture
def docker_hosts(make_hosts):
    return make_hosts(docker=True)


@pytest.fixture
def emulator():
    if not EMULATED.exists():
        pytest.skip("tandem-emulated is built only where the CUDA toolkit is installed")
