"""A chat with Qwen3.8's template, on a model with recurrent state."""

import shutil

import pytest

from tests.server.serving import CHAT, NAME, serving, user
from tests.support.checkpoints import published_tensors, write_published
from tests.support.command import DEMO
from tests.support.families import QWEN3_5
from tests.text.text_support import published

CONFIG = QWEN3_5 | {"vocab_size": 672}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = write_published(
        tmp_path_factory.mktemp("qwen"), CONFIG, published_tensors(CONFIG, mtp=True)
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, path)
    return path


def test_the_next_turn_hits_though_the_template_drops_the_reasoning(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    shutil.copy(published("../newer-models/Qwen3.8-27B/chat_template.jinja"), model)
    with serving(model=model) as server:

        def ask(messages, **fields):
            return server.json(
                CHAT,
                {
                    "model": NAME,
                    "messages": messages,
                    "max_tokens": 90,
                    **fields,
                },
            )

        system = [{"role": "system", "content": "Be brief. " * 30}]
        messages = system + user("Who are you? " * 20)
        first = ask(messages, reasoning_effort="high")["usage"]
        messages += [{"role": "assistant", "content": "Tandem."}, *system, *user("Why?")]
        second = ask(messages)["usage"]
        assert second["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"] - 32
        assert (
            ask(system + user("Another"))["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
        )

        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]
        refusal = server.json(CHAT, {"model": NAME, "messages": image}, 400)
        assert "send only text" in refusal["error"]["message"]
