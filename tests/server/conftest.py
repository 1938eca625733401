import openai
import pytest

from tests.server.serving import serving


def pytest_configure(config):
    # The client's word on /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def server():
    with serving("alias", "--dtype", "float32") as running:
        yield running


@pytest.fixture
def connect():
    """Makes the official client for a server."""
    clients = []

    def make(server, key="none"):
        clients.append(openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def client(server, connect):
    return connect(server)
