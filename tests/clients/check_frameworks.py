"""Each client as its own first example uses it. scripts/check-clients runs these."""

from pathlib import Path

import agents
import instructor
import openai
import pydantic
import pydantic_ai
import pytest
from huggingface_hub import snapshot_download
from langchain_openai import ChatOpenAI

from tests.server.serving import NAME, serving, user
from tests.support.command import DEMO

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "Ada is 36 and lives in London. Give her name, her age and her city."


class Person(pydantic.BaseModel):
    name: str
    age: int
    city: str


def assert_is_a_person(found):
    """The defaults sample, so what the model makes of the question varies."""
    print(f"\n{found}")
    assert isinstance(found, Person)


def point_clients_at(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agents.set_default_openai_client(openai.AsyncOpenAI())  # else it keeps an earlier server's
    agents.set_tracing_disabled(True)  # else it reports to OpenAI


@pytest.fixture(scope="module")
def snapshot():
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=files))


@pytest.fixture(scope="module")
def smollm(snapshot):
    with serving(model=snapshot) as running:
        yield running


@pytest.fixture
def extractor(smollm, monkeypatch):
    point_clients_at(smollm, monkeypatch)


def test_pydantic_ai(extractor):
    assert_is_a_person(
        pydantic_ai.Agent(f"openai:{NAME}", output_type=Person).run_sync(QUESTION).output
    )


def test_pydantic_ai_over_chat_completions(extractor):
    agent = pydantic_ai.Agent(f"openai-chat:{NAME}", output_type=Person)
    assert_is_a_person(agent.run_sync(QUESTION).output)


def test_instructor(extractor):
    completions = instructor.from_openai(openai.OpenAI()).chat.completions
    found = completions.create(model=NAME, messages=user(QUESTION), response_model=Person)
    assert_is_a_person(found)


def test_langchain(extractor):
    assert_is_a_person(ChatOpenAI(model=NAME).with_structured_output(Person).invoke(QUESTION))


def test_the_agents_sdk_with_an_output_type(extractor):
    agent = agents.Agent(name="reader", model=NAME, output_type=Person)
    assert_is_a_person(agents.Runner.run_sync(agent, QUESTION).final_output)


@pytest.fixture
def tool_caller(snapshot, tmp_path, monkeypatch):
    """SmolLM2 under a template with tools, as its own has none. It is greedy, to call reliably."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(snapshot / name)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false}')
    form = r'To call one, answer only <tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    template = (
        (DEMO / "chat_template.jinja").read_text().replace("Tools:", f"You have tools. {form}")
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    with serving(model=tmp_path) as server:
        point_clients_at(server, monkeypatch)
        yield


def test_the_agents_sdk_with_a_tool(tool_caller):
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "sunny, 21 degrees"

    agent = agents.Agent(name="forecaster", model=NAME, tools=[get_weather])
    answer = agents.Runner.run_sync(agent, "What is the weather in Paris?").final_output
    print(f"\n{answer}")
    assert cities == ["Paris"] and "21" in answer
