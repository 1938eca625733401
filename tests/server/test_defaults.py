"""What a request means when it says little, or asks for what is not there."""

import json

import pytest

from tests.server.serving import TEXT, serving
from tests.support.checkpoints import small_config, write_model


@pytest.mark.parametrize(
    ("generation", "answers"),
    [({}, 3), ({"temperature": 0.8}, 3), ({"temperature": 0}, 1), ({"do_sample": False}, 1)],
    ids=str,
)
def test_the_server_samples_unless_the_model_says_not_to(tmp_path, generation, answers):
    write_model(tmp_path, small_config())
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    with serving(model=tmp_path, ranks=1) as server:
        body = {"prompt": [1], "n": 3, "seed": 1, "ignore_eos": True, "return_token_ids": True}
        choices = server.json(TEXT, body)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == answers


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("stop_regex", "a+"),
        ("repetition_detection", {"min_count": 3}),
        ("logprob_token_ids", [1]),
        ("cache_salt", "x" * 1025),
    ],
    ids=range(4),
)
def test_a_field_that_cannot_be_honoured_is_named(server, field, value):
    assert server.json(TEXT, {"prompt": "a", field: value}, 400)["error"]["param"] == field
