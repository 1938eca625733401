import openai
import pytest

from tests.server.serving import serving
from tests.support.checkpoints import small_config, write_model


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


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """Random, with no tokenizer, and with a context that no test has time to fill."""
    config = small_config(max_position_embeddings=131072)
    return write_model(tmp_path_factory.mktemp("roomy"), config)
