"""/v1/responses, through the official client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.serving import CHAT, NAME, named_events, user
from tests.support.demo import STORY, WHO, answer_to, dialogue

ROUTE = "/v1/responses"
PRIME = "Is 17 a prime number?"
WEATHER = dialogue("What is the weather in Paris?", tools=True)
TOOL = {"type": "function", "strict": False, **WEATHER["tools"][0]["function"]}


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def run(input, **fields):
        fields |= {"model": NAME, "input": input, "temperature": 0}
        if request.param == "whole":
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        response = events[-1].response
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        return response

    return run


def test_text_and_its_usage(respond, server):
    response = respond(WHO, store=True, include=["reasoning.encrypted_content"])
    assert (response.output_text, response.status) == (answer_to(WHO), "completed")
    usage = server.json(CHAT, {"messages": user(WHO), "temperature": 0})["usage"]
    assert response.usage.input_tokens == usage["prompt_tokens"]
    assert response.usage.total_tokens == usage["total_tokens"]


def test_an_answer_that_is_cut_short_is_incomplete(respond):
    response = respond(STORY, max_output_tokens=5)
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output_text and answer_to(STORY).startswith(response.output_text)


def test_reasoning_is_an_item_of_its_own(respond, server):
    response = respond(PRIME, reasoning={"effort": "high"})
    chat = server.json(CHAT, {"messages": user(PRIME), "temperature": 0})["choices"][0]["message"]
    assert response.output[0].content[0].text == chat["reasoning"]
    assert response.output_text == chat["content"]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_tool_is_called_and_its_output_read(respond):
    question, _, result, answer = WEATHER["messages"]
    tools = [TOOL, {"type": "web_search"}]
    (call,) = respond([question], tools=tools).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    output = {"type": "function_call_output", "call_id": call.call_id, "output": result["content"]}
    assert respond([question, call, output], tools=tools).output_text == answer["content"]


@pytest.mark.parametrize(
    "body", [{"input": PRIME}, {"input": WEATHER["messages"][:1], "tools": [TOOL]}]
)
def test_every_event_has_the_fields_that_the_client_declares(server, body):
    body = body | {"temperature": 0}
    Response.model_validate(server.json(ROUTE, body))
    events = named_events(server.call(ROUTE, body | {"stream": True})[1])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        assert TypeAdapter(ResponseStreamEvent).validate_python(event).type == event["type"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
        ({"max_output_tokens": 10**6}, "max_output_tokens"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": user([{"type": "input_image", "image_url": "a"}])}, "input[0].content[0].type"),
    ],
)
def test_a_refusal_names_the_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**{"model": NAME, "input": WHO} | fields)
    assert refusal.value.param == param
