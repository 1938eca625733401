"""What the command prints for a given run of tokens, from models scripted to produce it."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import small_config, write_scripted_model
from tests.support.command import tandem
from tests.support.reference import GREEDY

# In the byte-level alphabet, these are the bytes F0 9F and 98 8A: the halves of U+1F60A.
SMILE = ["ðŁ", "ĺĬ"]
MERGED = [*SMILE, "ND", ".x"]
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *MERGED, "<|im_end|>", "<|endoftext|>"]
ID = {token: index for index, token in enumerate(TOKENS)}


@pytest.fixture
def say(tmp_path):
    """Runs a model that answers with `tokens`; by default, for just that many tokens."""

    def generate(tokens, *options, limit=None, ranks=1):
        config = small_config(eos_token_id=ID["<|im_end|>"])
        write_scripted_model(tmp_path, config, [ID[token] for token in ["?", *tokens]])
        tokenizer = Tokenizer(models.BPE(ID, [tuple(token) for token in MERGED]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(TOKENS[-2:])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        ends = {"eos_token_id": [ID["<|im_end|>"], ID["<|endoftext|>"]]}
        (tmp_path / "generation_config.json").write_text(json.dumps(ends))
        words = ["--raw", "-p", "?", *GREEDY, "--max-tokens", limit or len(tokens), *options]
        return tandem("generate", tmp_path, *words, ranks=ranks)

    return generate


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_character_that_spans_tokens_is_printed_whole(say, ranks):
    assert say(["a", *SMILE, "b"], ranks=ranks).output() == "a😊b\n"


@pytest.mark.parametrize(
    ("tokens", "text", "reason"),
    [
        pytest.param(["a", "E", "ND", ".x", "b"], "a", "stop", id="match"),
        pytest.param(["a", "E", "ND", "!", "b"], "aEND!b", "length", id="false-start"),
        pytest.param(["a", "E", "ND"], "aEND", "length", id="prefix-at-the-limit"),
        pytest.param(["a", "E", "ND", "<|im_end|>", "b"], "aEND", "stop", id="prefix-before-eos"),
    ],
)
def test_a_stop_string_that_spans_tokens(say, tokens, text, reason):
    stops = ["--stop", "never", "--stop", "END."]
    assert say(tokens, *stops).output() == text + "\n"
    answer = say(tokens, *stops, "--json").json()
    assert (answer["text"], answer["finish_reason"]) == (text, reason)


def test_a_stop_string_ends_every_rank(say):
    assert say(["a", "E", "ND", ".x", "b"], "--stop", "END.", limit=400, ranks=3).output() == "a\n"


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_either_end_token_stops(say, end):
    answer = say(["a", end, "b"], "--json").json()
    assert (answer["text"], answer["finish_reason"]) == ("a", "stop")


def test_ignore_eos_passes_both_end_tokens(say):
    tokens = ["a", "<|im_end|>", "b", "<|endoftext|>", "c"]
    answer = say(tokens, "--ignore-eos", "--json").json()
    assert answer["token_ids"] == [ID[token] for token in tokens]
    assert (answer["text"], answer["finish_reason"]) == ("abc", "length")


@pytest.mark.parametrize(("stop", "text"), [("<|im_end|>", "ab"), ("b<|im_end|>c", "a")])
def test_a_stop_string_sees_a_special_token(say, stop, text):
    tokens = ["a", "b", "<|im_end|>", "c", "d"]
    assert say(tokens, "--ignore-eos", "--stop", stop, ranks=2).output() == text + "\n"
    assert say(tokens, "--ignore-eos", "--stop", stop + "!").output() == "abcd\n"
