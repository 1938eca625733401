"""Our tokenizer against transformers, and against the tokenizers library beneath it."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from text_support import as_trained, published, random_texts
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES_ONLY = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
EVERY_CHARACTER = "".join(chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000)


def assert_same_tokenizer(driver, folder, count=300):
    reference = as_trained(folder)
    assert driver.ask(load=str(folder))["eos_token"] == reference.eos_token_id
    added = list(reference.get_added_vocab())
    for text in random_texts(count, added[:30] + added[-30:] + ["<think>"]):
        assert driver.ask(prompt=text)["ids"] == reference(text)["input_ids"], repr(text)

    rng = random.Random(0)
    size = len(reference)
    for _ in range(100):
        ids = [
            rng.randrange(*rng.choice([(0, size), (0, 260), (size - 30, size)])) for _ in range(9)
        ]
        assert driver.ask(ids=ids)["text"] == reference.decode(ids)
        assert driver.ask(answer=ids)["text"] == reference.decode(ids, skip_special_tokens=True)
    return reference


@pytest.mark.parametrize(
    "name", ["Qwen3-8B", "Qwen2.5-7B-Instruct", "DeepSeek-V3", "SmolLM2-135M-Instruct"]
)
def test_published_tokenizer(driver, name):
    reference = assert_same_tokenizer(driver, published(name), count=2000)
    for text in ["ab" * 50_000, " " * 50_000 + "x", "\n " * 20_000, "世" * 30_000, "7" * 20_000]:
        assert driver.ask(prompt=text)["ids"] == reference(text)["input_ids"], repr(text[:4])


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [
        ("DeepSeek-V3", "Hello", [0, 19923]),
        ("SmolLM2-135M-Instruct", "Steps:\n\n1", [21831, 42, 1116, 33]),
    ],
)
def test_the_publishers_files_win_over_transformers(driver, name, text, ids):
    driver.ask(load=str(published(name)))
    assert driver.ask(prompt=text)["ids"] == ids


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen2.5-7B-Instruct"])
def test_llama_cpp_vectors(driver, name):
    vectors = published("tokenizer-vectors")
    texts = (vectors / "ggml-vocab-qwen2.gguf.inp").read_bytes().decode()
    lines = (vectors / "ggml-vocab-qwen2.gguf.out").read_text().splitlines()
    driver.ask(load=str(published(name)))
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True):
        if text:
            assert driver.ask(prompt=text)["ids"] == [int(word) for word in line.split()]


def test_smollm2_from_the_hub_cache(driver):
    file = try_to_load_from_cache(SMOLLM2, "tokenizer.json")
    if not isinstance(file, str):
        pytest.skip(f"{SMOLLM2} is not in the Hugging Face cache")
    assert_same_tokenizer(driver, Path(file).parent, count=2000)


def trained(pre_tokenizer=None, all_bytes=True, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if all_bytes else [],
        show_progress=False,
        **({} if all_bytes else {"limit_alphabet": 120}),
    )
    tokenizer.train_from_iterator(random_texts(200, []), trainer)
    return tokenizer


def save(tokenizer, folder, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_llama3_style(driver, tmp_path):
    split = pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")
    tokenizer = trained(pre_tokenizers.Sequence([split, BYTES_ONLY]), ignore_merges=True)
    template = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    file = save(tokenizer, tmp_path) / "tokenizer.json"
    # With merges missing, some tokens can be reached only by taking the word whole.
    contents = json.loads(file.read_text())
    contents["model"]["merges"] = [" ".join(pair) for pair in contents["model"]["merges"][::2]]
    file.write_text(json.dumps(contents))
    assert_same_tokenizer(driver, tmp_path)


@pytest.mark.parametrize(
    "options", [{}, {"unk_token": "<unk>"}, {"unk_token": "<unk>", "fuse_unk": True}], ids=str
)
def test_bytes_with_no_token(driver, tmp_path, options):
    tokenizer = trained(all_bytes=False, **options)
    assert_same_tokenizer(driver, save(tokenizer, tmp_path, bos_token="<s>", add_bos_token=True))


@pytest.mark.parametrize("split_special_tokens", [False, True])
def test_added_token_flags(driver, tmp_path, split_special_tokens):
    tokenizer = trained(pre_tokenizers.ByteLevel(add_prefix_space=True))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, special=True),
            AddedToken("fox", single_word=True),
            AddedToken("한국", normalized=True),
            AddedToken("한", normalized=True),
            AddedToken("<a>", normalized=False),
            AddedToken("<a><a>", normalized=False),
            AddedToken("x<a>", normalized=True),
            AddedToken("   ", normalized=True),
        ]
    )
    save(tokenizer, tmp_path, split_special_tokens=split_special_tokens)
    assert_same_tokenizer(driver, tmp_path, count=1000)


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
@pytest.mark.parametrize("lists_added_tokens", [False, True])
def test_tokens_and_splits_from_the_config(driver, tmp_path, name, lists_added_tokens):
    digits = pre_tokenizers.Digits(individual_digits=True)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = trained(pre_tokenizers.Sequence([digits, byte_level]))
    tokenizer.add_tokens(["<think>"])
    config = {"pad_token": {"__type": "AddedToken", "content": "<pad>"}, "image_token": "<img>"}
    if lists_added_tokens:
        config["added_tokens_decoder"] = {
            "2": {"content": "</s>", "special": True},
            "1000": {"content": "<late>", "special": False},
            "701": {"content": "<early>", "rstrip": True, "special": True},
        }
    save(tokenizer, tmp_path, tokenizer_class=name, additional_special_tokens=["<x>"], **config)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<end>"}))
    assert_same_tokenizer(driver, tmp_path)


@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_vocab_and_merges_alone(driver, tmp_path, name):
    trained().model.save(str(tmp_path))
    config = {"tokenizer_class": name, "bos_token": "<s>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<think>": 701, "<|endoftext|>": 700}))
    assert_same_tokenizer(driver, tmp_path)


def assert_same_words(driver, step, texts):
    holder = Tokenizer(models.BPE())
    holder.pre_tokenizer = pre_tokenizers.Sequence([step, BYTES_ONLY])
    description = json.loads(holder.to_str())["pre_tokenizer"]
    for text in texts:
        expected = [word for word, _ in step.pre_tokenize_str(text)]
        assert driver.ask(words=text, pre_tokenizer=description)["words"] == expected


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"]
)
def test_split_behaviours(driver, behavior, invert):
    for pattern in [" ", ".", Regex(r"\s"), Regex(r"\p{L}*"), Regex(r"\s+$|^\d{,2}|[\u0400-я\v]")]:
        step = pre_tokenizers.Split(pattern, behavior, invert)
        assert_same_words(driver, step, random_texts(60, []))


@pytest.mark.parametrize("singly", [False, True])
def test_digits(driver, singly):
    assert_same_words(driver, pre_tokenizers.Digits(singly), random_texts(100, []))


def test_every_character_is_in_the_same_class(driver):
    classes = r"\s+|\p{Lu}+|\p{Ll}+|\p{L}+|\d+|\p{N}+|\p{P}+|\p{S}+|\p{M}+"
    assert_same_words(driver, pre_tokenizers.Split(Regex(classes), "isolated"), [EVERY_CHARACTER])


def test_every_character_has_the_same_normal_form(driver):
    characters = EVERY_CHARACTER[:0x30000]
    decomposed = "".join(unicodedata.normalize("NFD", c) for c in characters)
    between_marks = "".join(f"가{c}\u0345{c}\u0334" for c in characters[:0x1F000])
    for text in [characters, decomposed, between_marks]:
        ours = driver.ask(nfc=text)["text"]
        assert ours.split("가") == normalizers.NFC().normalize_str(text).split("가")
