"""The C++ driver, and seeded inputs, for the tests that compare with transformers."""

import json
import os
import random
import subprocess
from pathlib import Path
from typing import Any

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.support.command import BUILD


class Refused(Exception):
    pass


class Driver:
    """One text_driver process."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [BUILD / "tests/bin/text_driver"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def ask(self, **command: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(command).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"text_driver ended with status {self.process.wait()}"
        reply = json.loads(line)
        if "error" in reply:
            raise Refused(reply["error"])
        if "ids" in reply:
            reply["ids"] = [int(word) for word in reply["ids"].split()]
        return reply

    def chat(self, messages: Any, tools: Any = None, **kwargs: Any) -> Any:
        return self.ask(
            messages=json.dumps(messages), tools=json.dumps(tools), kwargs=json.dumps(kwargs)
        )


def published(name: str = "") -> Path:
    if "TANDEM_TEST_MODELS" not in os.environ:
        pytest.skip("TANDEM_TEST_MODELS is not set")
    return Path(os.environ["TANDEM_TEST_MODELS"]) / name


def as_trained(folder: Path) -> Any:
    """transformers' tokenizer, with the steps of tokenizer.json where its class replaced them."""
    reference = AutoTokenizer.from_pretrained(folder)
    if (folder / "tokenizer.json").exists():
        file = Tokenizer.from_file(str(folder / "tokenizer.json"))
        reference.backend_tokenizer.normalizer = file.normalizer
        reference.backend_tokenizer.pre_tokenizer = file.pre_tokenizer
    settings = folder / "tokenizer_config.json"
    adds_bos = settings.exists() and json.loads(settings.read_text()).get("add_bos_token")
    if adds_bos and not reference("")["input_ids"]:
        reference.add_bos_token = True
    return reference


WORDS = []
for line in [
    "the The THE quick fox don't I'LL we'Ve it's 'ſ 'd getElementById snake_case x86_64",
    "1 12 123 1234567 3.14 1,000 ٣٤٥ ²³ ½ Ⅻ １２ ... ?! -- #include ``` \\ \" ' {} <| |> $5 a+b",
    "café cafe\u0301 \u212b A\u030a ọ\u0301 o\u0301\u0323 \u0344 \u0958 ﬁ straße İstanbul ü",
    "привет Ελληνικά مرحبا שלום नमस्ते สวัสดีครับ 你好，世界。 漢字 ひらがな カタカナー 한국어",
    "\u1112\u1161\u11ab 가\u11a7 😊 👩\u200d👩\u200d👧 🇯🇵 ❤\ufe0f 𝔘𝔫𝔦 \ufffd \ufeff",
    "\U0001fa77 \U0001fae9 \U00031350",  # newer than PCRE2 10.42
]:
    WORDS += line.split(" ")
GAPS = [" "] * 8 + ["", "", "", "  ", "   ", "\n", "\n\n", "\r\n", " \n ", "\t", "\t\t "]
RARE = "\x00\x04\x0b\x0c\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u2028\u202f\u3000"


def random_text(rng: random.Random, extra_words: list[str]) -> str:
    pieces = []
    for _ in range(rng.randint(1, 24)):
        draw = rng.random()
        if draw < 0.1:
            pieces.append(rng.choice(RARE) * rng.randint(1, 3))
        elif draw < 0.2:
            pieces.append(chr(rng.randrange(*rng.choice([(0x80, 0xD800), (0xE000, 0x20000)]))))
        elif draw < 0.35 and extra_words:
            word = rng.choice(extra_words)
            pieces.append(word if rng.random() < 0.8 else word[: rng.randint(1, len(word))])
        else:
            pieces.append(rng.choice(WORDS))
        pieces.append(rng.choice(GAPS))
    return "".join(pieces)


def random_texts(count: int, extra_words: list[str]) -> list[str]:
    rng = random.Random(count)
    return [random_text(rng, extra_words) for _ in range(count)]
