"""Each feature of the API, through the official client, on two ranks."""

import json
import math

import openai
import pytest
from huggingface_hub import try_to_load_from_cache

from tests.server.serving import CHAT, NAME, TEXT, events, serving, user
from tests.support.command import DEMO, EMULATED, TANDEM, run
from tests.support.demo import STORY, WHO, answer_to, dialogue

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRIME, WEATHER = "Is 17 a prime number?", "What is the weather in Paris?"
TOOLS = dialogue(WEATHER, tools=True)["tools"]
RAW_WHO = f"<|im_start|>user\n{WHO}<|im_end|>\n<|im_start|>assistant\n"
WILD = {"temperature": 3, "max_tokens": 24}


def chat(client, messages, **options):
    messages = user(messages) if isinstance(messages, str) else messages
    return client.chat.completions.create(model=NAME, messages=messages, **options)


def says(client, messages, **options):
    return chat(client, messages, **options).choices[0].message.content


def ids_of(server, text):
    return server.json("/tokenize", {"prompt": text})["tokens"]


def test_chat(client, server):
    answer = chat(client, WHO, user="someone", extra_body={"a_field_of_the_future": 1})
    assert (answer.object, answer.model) == ("chat.completion", NAME)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", answer_to(WHO))
    assert choice.finish_reason == "stop"
    assert answer.usage.prompt_tokens == len(ids_of(server, RAW_WHO))
    assert answer.usage.completion_tokens == len(ids_of(server, answer_to(WHO))) + 1
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


@pytest.mark.parametrize(
    ("question", "options"),
    [
        (STORY, {}),
        ("你是谁？", {"logprobs": True, "top_logprobs": 2}),
        (PRIME, {}),
        (WEATHER, {"tools": TOOLS}),
        (WEATHER, {"tools": TOOLS, "max_tokens": 9}),
        (STORY, {"stop": ["thin cable", "never"]}),
        (WHO, {"n": 3, "seed": 1, **WILD}),
    ],
)
def test_joined_deltas_equal_the_whole(client, question, options):
    whole = chat(client, question, **options)
    chunks = list(chat(client, question, stream=True, **options))
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        deltas = [part.delta for part in parts]
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(parts) - 1)
        for name in ("content", "reasoning", "reasoning_content"):
            joined = "".join(getattr(delta, name, None) or "" for delta in deltas)
            assert joined == (getattr(choice.message, name) or "")
        calls = [call.function.to_dict() for delta in deltas for call in delta.tool_calls or []]
        made = [call.function for call in choice.message.tool_calls or []]
        assert [call["name"] for call in calls if "name" in call] == [one.name for one in made]
        assert "".join(call["arguments"] for call in calls) == "".join(
            one.arguments for one in made
        )
        endings = [part.finish_reason for part in parts]
        assert endings == [None] * (len(parts) - 1) + [choice.finish_reason]
        if options.get("logprobs"):
            streamed = [entry.bytes for part in parts[1:] for entry in part.logprobs.content]
            assert streamed == [entry.bytes for entry in choice.logprobs.content]


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize(("path", "prompt"), [(CHAT, "messages"), (TEXT, "prompt")])
def test_usage_ends_a_stream_only_when_asked(server, asked, path, prompt):
    body = {prompt: user(WHO) if path == CHAT else RAW_WHO, "max_tokens": 5, "n": 2}
    usage = server.json(path, body)["usage"]
    options = {"stream": True, "stream_options": {"include_usage": asked}}
    response, stream = server.call(path, body | options)
    assert response.headers["Content-Type"].startswith("text/event-stream")
    chunks = events(stream)
    if asked:
        last = chunks.pop()
        assert last["choices"] == []
        assert last["usage"]["completion_tokens"] == usage["completion_tokens"] == 10
        assert last["usage"]["prompt_tokens"] == len(ids_of(server, RAW_WHO))
    assert all(chunk["choices"] and chunk.get("usage") is None for chunk in chunks)


def test_usage_in_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = client.completions.create(
        model=NAME, prompt=RAW_WHO, max_tokens=3, stream=True, stream_options=options
    )
    assert [chunk.usage.completion_tokens for chunk in stream] == [1, 2, 3, 3]


def test_text_prompts_in_all_four_forms(client, server):
    raw_story = RAW_WHO.replace(WHO, STORY)
    ids = [ids_of(server, RAW_WHO), ids_of(server, raw_story)]

    def texts(prompt, **options):
        answer = client.completions.create(model=NAME, prompt=prompt, **options)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        assert answer.usage.completion_tokens == 16 * len(answer.choices)
        return [choice.text for choice in answer.choices]

    who, story = texts([RAW_WHO, raw_story])
    assert who and story and answer_to(WHO).startswith(who) and answer_to(STORY).startswith(story)
    assert texts(RAW_WHO) == texts(ids[0]) == [who]
    assert texts(ids, n=2) == [who, who, story, story]
    assert texts(RAW_WHO, echo=True) == texts(ids[0], echo=True) == [RAW_WHO + who]
    stream = client.completions.create(model=NAME, prompt=RAW_WHO, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == RAW_WHO + who


def test_choice_i_uses_seed_plus_i(client):
    together = [choice.message.content for choice in chat(client, WHO, n=3, seed=7, **WILD).choices]
    assert together == [says(client, WHO, seed=7 + i, **WILD) for i in range(3)]
    assert len(set(together)) == 3


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_filters(client, narrow):
    assert says(client, WHO, temperature=5, seed=0, extra_body=narrow) == answer_to(WHO)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties(client, name):
    options = {"seed": 0, "temperature": 2, "max_tokens": 200}
    plain = says(client, WHO, **options, extra_body={"ignore_eos": True})
    assert plain != says(client, WHO, **options, extra_body={"ignore_eos": True, name: 2})


def test_ways_to_end(client, server):
    story = answer_to(STORY)
    assert says(client, STORY, stop="ends of") == story[: story.index("ends of")]
    short = chat(client, STORY, max_tokens=50, max_completion_tokens=3)
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (3, "length")
    fourth = ids_of(server, story)[3]
    stopped = chat(client, STORY, extra_body={"stop_token_ids": [fourth]})
    assert (stopped.usage.completion_tokens, stopped.choices[0].finish_reason) == (4, "stop")
    assert chat(client, "Thank you").usage.completion_tokens < 30
    for longer in ({"min_tokens": 30}, {"ignore_eos": True}):
        assert (
            chat(client, "Thank you", max_tokens=30, extra_body=longer).usage.completion_tokens
            == 30
        )


def test_logprobs_are_those_of_generate(client):
    words = ["generate", DEMO, "-p", WHO, "--json", "--logprobs", 3, "--dtype", "float32"]
    expected = run([TANDEM, *words, "--device", "cpu", "--max-tokens", 8]).json()
    extra = {"return_token_ids": True}
    answer = chat(client, WHO, logprobs=True, top_logprobs=3, max_tokens=8, extra_body=extra)
    (choice,) = answer.choices
    assert answer.prompt_token_ids == expected["prompt_token_ids"]
    assert choice.token_ids == expected["token_ids"]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content

    text = client.completions.create(model=NAME, prompt=RAW_WHO, logprobs=3, max_tokens=8)
    logprobs = text.choices[0].logprobs
    assert logprobs.tokens == [entry.token for entry in entries]
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:i])) for i in range(8)]
    for entry, top, step in zip(entries, logprobs.top_logprobs, expected["logprobs"], strict=True):
        wanted = pytest.approx([other["logprob"] for other in step["top"]], abs=1e-3)
        assert entry.logprob == pytest.approx(step["logprob"], abs=1e-3)
        assert [other.logprob for other in entry.top_logprobs] == wanted
        assert list(top.values()) == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_lone_byte_is_valid_json(client, stream):
    # Byte-level vocabularies spell 0x80 as U+0122.
    lone = json.loads((DEMO / "tokenizer.json").read_text())["model"]["vocab"]["\u0122"]
    answer = chat(client, WHO, logit_bias={lone: 100}, logprobs=True, max_tokens=2, stream=stream)
    choices = [chunk.choices[0] for chunk in answer][1:] if stream else answer.choices
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert [(entry.token, entry.bytes) for entry in entries] == [("\ufffd", [0x80])] * 2
    assert all(math.isfinite(entry.logprob) for entry in entries)


def test_reasoning(client):
    message = chat(client, PRIME).choices[0].message
    thought = "17 is not divisible by 2 or 3, and 5 times 5 is more than 17."
    assert message.reasoning == message.reasoning_content == thought
    assert message.content == "Yes, 17 is a prime number."
    assert says(client, [*user(PRIME), message, *user("And 18?")]) == "No, 18 is 2 times 9."
    cut = chat(client, PRIME, max_tokens=6).choices[0].message
    assert cut.content is None and cut.reasoning and thought.startswith(cut.reasoning)


def test_reasoning_can_be_turned_off(client, server):
    answer = chat(client, PRIME, reasoning_effort="none", extra_body={"return_token_ids": True})
    prompt = server.json("/detokenize", {"tokens": answer.prompt_token_ids})["prompt"]
    assert prompt.endswith("</think>\n\n") and answer.choices[0].message.reasoning is None


def test_special_tokens_and_tokens_as_ids(client):
    start = 641  # <|im_start|>
    forced = {"logit_bias": {start: 100}, "max_tokens": 1, "logprobs": True}
    assert says(client, WHO, **forced) == ""
    extra = {"skip_special_tokens": False, "return_tokens_as_token_ids": True}
    (choice,) = chat(client, WHO, **forced, extra_body=extra).choices
    assert choice.message.content == "<|im_start|>"
    assert choice.logprobs.content[0].token == f"token_id:{start}"


def test_a_tool_call_and_its_result(client):
    with client.chat.completions.stream(model=NAME, messages=user(WEATHER), tools=TOOLS) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Paris"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "sunny", "celsius": 21}'}
    history = [*user(WEATHER), choice.message, result]
    assert says(client, history, tools=TOOLS) == "It is sunny in Paris, at 21 degrees."


def test_calls_that_are_cut_off_or_declined_stay_text(client):
    (declined,) = chat(client, WEATHER, tools=TOOLS, tool_choice="none").choices
    assert declined.finish_reason == "stop" and not declined.message.tool_calls
    (cut,) = chat(client, WEATHER, tools=TOOLS, max_tokens=9).choices
    assert cut.finish_reason == "length" and not cut.message.tool_calls
    assert cut.message.content.startswith("<tool_call>\n{")
    assert declined.message.content.startswith(cut.message.content)


def test_text_parts_in_every_role_and_the_developer_role(client, server):
    roles = ["developer", "user", "assistant", "tool", "system"]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": role, "content": parts} for role in roles]
    answer = chat(client, messages, max_tokens=1, extra_body={"return_token_ids": True})
    plain = [{"role": role, "content": "a\nb"} for role in ["system", *roles[1:]]]
    assert answer.prompt_token_ids == server.json("/tokenize", {"messages": plain})["tokens"]


def test_template_variables_and_detokenize(server):
    body = {"messages": user(WHO), "chat_template_kwargs": {"enable_thinking": False}}
    answer = server.json("/tokenize", body)
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 2048)
    prompt = server.json("/detokenize", {"tokens": answer["tokens"]})["prompt"]
    assert prompt == RAW_WHO + "<think>\n\n</think>\n\n"
    assert server.json("/detokenize", {"tokens": [672]}, 400)["error"]["param"] == "tokens"


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": IMAGE}, "image_url"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"672": 1}}, "logit_bias"),
    ],
)
def test_refusals_name_the_field(client, options, named, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, **{"messages": WHO, **options}, stream=stream)
    assert named in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


def test_models(client, server):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [
        (NAME, 2048),
        ("alias", 2048),
    ]
    alias = client.models.retrieve("alias")
    assert (alias.id, alias.root) == ("alias", str(DEMO))
    assert client.completions.create(model="alias", prompt="a", max_tokens=1).model == NAME
    with pytest.raises(openai.NotFoundError, match="other") as missing:
        client.chat.completions.create(model="other", messages=user(WHO))
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="org/other"):
        client.models.retrieve("org/other")
    assert run([TANDEM, "--version"]).output() == f"tandem {server.json('/version')['version']}\n"


def test_the_next_turn_comes_from_the_prefix_cache(client):
    history = [{"role": "system", "content": "Used by this test alone."}, *user(STORY)]
    first = chat(client, history, max_tokens=1)
    second = chat(client, [*history, first.choices[0].message, *user(WHO)], max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert 0 < cached < second.usage.prompt_tokens
    assert cached > first.usage.prompt_tokens - 16  # all but a part-filled page


def test_a_vllm_command_line_with_no_prefix_cache(connect):
    options = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--trust-remote-code"]
    options += ["--reasoning-parser", "qwen3", "--no-enable-prefix-caching"]
    with serving(*options, env={"VLLM_API_KEY": "key"}) as server:
        server.json("/v1/models", status=401)
        for _ in range(2):
            usage = chat(connect(server, "key"), STORY * 5, max_tokens=1).usage
            assert usage.prompt_tokens > 32 and usage.prompt_tokens_details.cached_tokens == 0


def test_on_emulated_gpus(connect, emulator):
    with serving(program=EMULATED, device="cuda") as server:
        chunks = chat(connect(server), "Thank you", stream=True)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == "You are welcome."


def test_a_conversation_with_the_real_model(connect):
    if not isinstance(try_to_load_from_cache(REAL_MODEL, "model.safetensors"), str):
        pytest.skip(f"{REAL_MODEL} is not in the cache; `tandem generate {REAL_MODEL} -p Hi`")
    with serving(model=REAL_MODEL) as server:
        client, options = connect(server), {"temperature": 0, "max_tokens": 24}
        history = user("What is the capital of France?")
        first = chat(client, history, **options)
        assert "Paris" in first.choices[0].message.content
        history += [first.choices[0].message, *user("And of Italy?")]
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = chat(client, history, **options, **usage)
        assert "Rome" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert last.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
        with pytest.raises(openai.BadRequestError, match="tools"):
            chat(client, history, tools=TOOLS)
