from collections.abc import Iterator

import pytest
from text_support import Driver


@pytest.fixture
def driver() -> Iterator[Driver]:
    started = Driver()
    with started.process:
        yield started
    assert started.process.returncode == 0
