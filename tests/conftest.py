import contextlib

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.command import EMULATED  # noqa: E402
from tests.support.hosts import HostsUnavailable, two_hosts  # noqa: E402


@contextlib.contextmanager
def hosts_or_skip(**options):
    try:
        with two_hosts(**options) as hosts:
            yield hosts
    except HostsUnavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def hosts():
    with hosts_or_skip() as hosts:
        yield hosts


@pytest.fixture
def docker_hosts():
    with hosts_or_skip(docker=True) as hosts:
        yield hosts


@pytest.fixture
def emulator():
    if not EMULATED.exists():
        pytest.skip("tandem-emulated is built only where the CUDA toolkit is installed")
