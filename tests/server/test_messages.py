"""/v1/messages, through Anthropic's client."""

import anthropic
import pytest

from tests.server.serving import CHAT, NAME, serving, user
from tests.support.demo import STORY, WHO, answer_to, dialogue

PRIME = "Is 17 a prime number?"
WEATHER = dialogue("What is the weather in Paris?", tools=True)
FUNCTION = WEATHER["tools"][0]["function"]
TOOL = {
    "name": FUNCTION["name"],
    "description": FUNCTION["description"],
    "input_schema": FUNCTION["parameters"],
}


def client_of(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


@pytest.fixture
def messages(server):
    with client_of(server) as client:
        yield client.messages


@pytest.fixture(params=["whole", "streamed"])
def ask(request, messages):
    def run(turns, **fields):
        fields = {"model": NAME, "max_tokens": 200, "messages": turns} | fields
        fields["extra_body"] = {"temperature": 0}
        if request.param == "whole":
            return messages.create(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    return run


def test_text_and_its_usage(ask, messages):
    billing = [{"type": "text", "text": "x-anthropic-billing-header: cch=1f3"}]
    message = ask(user(WHO), system=billing, metadata={"user_id": "a"})
    assert [block.text for block in message.content] == [answer_to(WHO)]
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    counted = messages.count_tokens(model=NAME, messages=user(WHO)).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted


def test_why_it_stopped(ask):
    assert ask(user(STORY), max_tokens=3).stop_reason == "max_tokens"
    word = answer_to(STORY).split()[8]
    message = ask(user(STORY), stop_sequences=["never said", word])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", word)
    assert message.content[0].text == answer_to(STORY).partition(word)[0]


def test_thinking_is_a_block_of_its_own_and_can_be_turned_off(ask, server):
    thinking, text = ask(user(PRIME)).content
    chat = server.json(CHAT, {"messages": user(PRIME), "temperature": 0})["choices"][0]["message"]
    assert (thinking.thinking, text.text) == (chat["reasoning"], chat["content"])
    assert thinking.signature
    plain = ask(user(PRIME), thinking={"type": "disabled"}, max_tokens=5)
    assert [block.type for block in plain.content] == ["text"]


def test_a_tool_is_called_and_its_result_read(ask):
    question, _, result, answer = WEATHER["messages"]
    message = ask([question], tools=[TOOL])
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Paris"},
    )
    block = {"type": "tool_result", "tool_use_id": call.id, "content": result["content"]}
    turns = [question, {"role": "assistant", "content": message.content}, *user([block])]
    assert ask(turns, tools=[TOOL]).content[0].text == answer["content"]


@pytest.mark.parametrize(
    ("turns", "mention"),
    [
        (user([{"type": "image", "source": {}}]), "messages[0].content[0].type"),
        ([{"role": "robot", "content": "a"}], "messages[0].role"),
    ],
)
def test_a_refusal_is_in_anthropics_form(ask, turns, mention):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(turns)
    assert refusal.value.body["type"] == "error"
    assert mention in refusal.value.body["error"]["message"]


def test_the_key_is_needed_and_may_come_in_anthropics_header():
    with serving("--api-key", "secret", ranks=1) as server:
        with client_of(server, "secret") as client:
            assert client.messages.count_tokens(model=NAME, messages=user(WHO)).input_tokens > 0
        for route in ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses"):
            assert server.call(route, {"messages": user(WHO)}, x_api_key="wrong")[0].status == 401
