"""generate, chat, tokenize and bench, on the demo model."""

import json
import os
import re
import select
import shutil
import statistics
import subprocess

import pytest
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import edit_json
from tests.support.command import DEMO, MPIRUN_AS_ROOT, TANDEM, TIMEOUT_S, id_list, run, tandem
from tests.support.demo import STORY, WHO, answer_to, dialogue

WEIGHT_BYTES = (DEMO / "model.safetensors").stat().st_size


def as_notepad_saves(text: str) -> bytes:
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def json_file(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")
    return path


def tokenize(model, *options):
    return run([TANDEM, "tokenize", model, *options, "--json"]).json()


@pytest.mark.parametrize("question", [WHO, "你是谁？", "Smile for me.", "Is 17 a prime number?"])
def test_stdout_holds_only_the_answer(question):
    result = tandem("generate", DEMO, "-p", question, ranks=2)
    assert result.output() == answer_to(question) + "\n"
    assert len(re.findall(r".*tok(?:ens)?/s.*", result.stderr)) == 1, "one line of statistics"


def test_the_emulated_gpus_give_the_same_answer(emulator):
    result = tandem("generate", DEMO, "-p", "Smile for me.", ranks=2, device="emulated")
    assert result.output() == answer_to("Smile for me.") + "\n"


def test_the_device_is_chosen_and_printed():
    result = run([TANDEM, "generate", DEMO, "-p", WHO], env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.output() == answer_to(WHO) + "\n"
    assert "cpu" in result.stderr.lower()


def test_json_describes_the_run(demo_tokenizer):
    answer = tandem("generate", DEMO, "-p", WHO, "--json", ranks=2).json()
    assert (answer["text"], answer["finish_reason"]) == (answer_to(WHO), "stop")
    assert demo_tokenizer.decode(answer["token_ids"], skip_special_tokens=True) == answer["text"]
    assert answer["layout"] == {"tp": 2, "pp": 1, "dp": 1}
    for key in ("load_s", "ttft_s", "prefill_tok_s", "decode_tok_s"):
        assert answer["timings"][key] > 0
    assert [rank["rank"] for rank in answer["ranks"]] == [0, 1]
    for rank in answer["ranks"]:
        assert rank["weight_bytes"] == pytest.approx(WEIGHT_BYTES / 2, rel=0.1)
        assert rank["peak_rss_bytes"] > rank["weight_bytes"] > rank["kv_bytes"] > 0


def test_a_system_prompt():
    expected = dialogue("You are a pirate.")["messages"][-1]["content"]
    result = tandem("generate", DEMO, "--system", "You are a pirate.", "-p", WHO)
    assert result.output() == expected + "\n"


def test_aliases_of_other_engines():
    result = tandem("generate", "--model-path", DEMO, "-p", WHO, "--trust-remote-code", "--tp", 1)
    assert result.output() == answer_to(WHO) + "\n"
    result = tandem("generate", "--model", DEMO, "-p", WHO, "-tp", 2, ranks=2)
    assert result.output() == answer_to(WHO) + "\n"


def test_a_tool_call_and_the_turn_after_it(tmp_path):
    taught = dialogue("What is the weather in Tokyo?", tools=True)
    question, call, result, conclusion = taught["messages"]
    options = ["--tools", json_file(tmp_path / "tools.json", taught["tools"])]

    text = tandem("generate", DEMO, "-p", question["content"], *options).output()
    body = text.removeprefix("<tool_call>").removesuffix("</tool_call>\n")
    assert json.loads(body) == call["tool_calls"][0]["function"]
    options += ["--messages", json_file(tmp_path / "messages.json", [question, call, result])]
    assert tandem("generate", DEMO, *options).output() == conclusion["content"] + "\n"


def test_without_a_tokenizer_ids_are_printed(demo_copy):
    expected = tandem("generate", DEMO, "-p", WHO, "--max-tokens", 5, "--json").json()
    for file in demo_copy.glob("tokenizer*"):
        file.unlink()
    prompt = id_list(expected["prompt_token_ids"])
    text = tandem("generate", demo_copy, "--prompt-ids", prompt, "--max-tokens", 5).output()
    assert list(map(int, re.split(r"[\s,]+", text.strip()))) == expected["token_ids"]


def test_an_answer_ends_where_the_context_does():
    answer = tandem("generate", DEMO, "-p", STORY, "--max-model-len", 32, "--json").json()
    assert len(answer["prompt_token_ids"]) + len(answer["token_ids"]) == 32
    assert answer["finish_reason"] == "length"
    assert answer["text"] and answer_to(STORY).startswith(answer["text"])


@pytest.mark.parametrize("words", [[], ["--prompt-file", "-"]])
def test_a_prompt_on_stdin_reaches_rank_zero(words):
    result = tandem("generate", DEMO, *words, stdin=WHO.encode(), ranks=2)
    assert result.output() == answer_to(WHO) + "\n"


@pytest.mark.parametrize("ranks", [1, 2])
def test_chat_remembers_earlier_turns(ranks):
    lines = as_notepad_saves("My name is Chen.\n\nWhat is my name?")
    output = tandem("chat", DEMO, stdin=lines, ranks=ranks).output()
    answers = [line for line in output.splitlines() if line]
    assert answers == ["Nice to meet you, Chen.", "Your name is Chen."]


@pytest.mark.parametrize(
    ("taught", "variables"),
    [
        pytest.param(dialogue("Is 17 a prime number?"), {}, id="history-with-think"),
        pytest.param(dialogue("What is the weather in Paris?", tools=True), {}, id="null-content"),
        pytest.param(dialogue("你是谁？"), {"enable_thinking": False}, id="variables"),
    ],
)
def test_tokenize_renders_as_transformers_does(
    tmp_path, demo_copy, demo_tokenizer, taught, variables
):
    (demo_copy / "model.safetensors").unlink()
    messages, tools = taught["messages"][:-1], taught.get("tools")
    options = ["--messages", json_file(tmp_path / "messages.json", messages)]
    options += ["--chat-template-kwargs", json.dumps(variables)]
    if tools:
        options += ["--tools", json_file(tmp_path / "tools.json", tools)]
    text = demo_tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, tokenize=False, **variables
    )
    assert tokenize(demo_copy, *options) == {"text": text, "token_ids": demo_tokenizer.encode(text)}


def test_tokenize_prints_the_text_and_its_ids(demo_tokenizer):
    output = run([TANDEM, "tokenize", DEMO, "--raw", "-p", "Hello 😊"]).output()
    assert "Hello 😊" in output
    assert id_list(demo_tokenizer.encode("Hello 😊")) in re.sub(r"[\s,]+", ",", output)


def test_a_template_that_prints_bos_gets_no_second_one(demo_copy, demo_tokenizer):
    bos = "<|endoftext|>"
    bos_id = demo_tokenizer.convert_tokens_to_ids(bos)
    edit_json(demo_copy / "tokenizer_config.json", bos_token=bos, add_bos_token=True)
    tokenizer = Tokenizer.from_file(str(demo_copy / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, bos_id)]
    )
    tokenizer.save(str(demo_copy / "tokenizer.json"))
    (demo_copy / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")

    expected = [bos_id, *demo_tokenizer.encode(WHO)]
    assert tokenize(demo_copy, "-p", WHO)["token_ids"] == expected
    assert tokenize(demo_copy, "-p", WHO, "--raw")["token_ids"] == expected


@pytest.mark.parametrize(
    ("flag", "clean", "untidy"),
    [
        ("--prompt-file", "Two\nlines\n", "Two\nlines\n"),
        ("--prompt-file", "Two\nlines\n", "Two\nlines"),
        (
            "--messages",
            '[{"role":"user","content":"Hi"}]',
            '\n[\n\n{"role":"user","content":"Hi"}]',
        ),
    ],
    ids=["prompt", "prompt-without-last-newline", "messages"],
)
def test_an_untidy_file_reads_as_the_clean_one(tmp_path, flag, clean, untidy):
    (tmp_path / "clean").write_text(clean)
    (tmp_path / "untidy").write_bytes(as_notepad_saves(untidy))
    assert tokenize(DEMO, flag, tmp_path / "untidy") == tokenize(DEMO, flag, tmp_path / "clean")


def test_a_raw_prompt_keeps_its_last_line_end(tmp_path):
    (tmp_path / "code").write_bytes(as_notepad_saves("def f():\n"))
    assert tokenize(DEMO, "--raw", "--prompt-file", tmp_path / "code")["text"] == "def f():\n"


def test_control_codes_are_escaped_on_a_terminal_alone():
    words = [TANDEM, "tokenize", DEMO, "--raw", "-p", "a\x1b[2J\x9b\tb"]
    assert run(words).output().startswith("a\x1b[2J\x9b\tb\n")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        subprocess.run(words, stdout=stdout, check=True, timeout=TIMEOUT_S)
        assert shown.read(15) == b"a\\x1b[2J\\x9b\tb\r"
    assert "\x1b" not in run([TANDEM, "tokenize", "/no/\x1b[2J", "-p", "a"]).stderr


def test_an_untidy_hostfile(tmp_path):
    (tmp_path / "hosts").write_bytes(as_notepad_saves("\n# here\n\nlocalhost slots=2"))
    answer = tandem("generate", DEMO, "-p", WHO, "--json", "--hostfile", tmp_path / "hosts").json()
    assert (answer["text"], len(answer["ranks"])) == (answer_to(WHO), 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bench_needs_only_a_config(tmp_path, ranks):
    shutil.copy(DEMO / "config.json", tmp_path)
    options = ["--input-len", 20, "--output-len", 6, "--batch-size", 3, "--repeat", 3, "--json"]
    report = tandem("bench", tmp_path, "--load-format", "dummy", *options, ranks=ranks).json()
    assert [report[key] for key in ("input_len", "output_len", "batch_size")] == [20, 6, 3]
    assert (report["layout"]["tp"], len(report["runs"])) == (ranks, 3)
    for key in ("ttft_s", "prefill_tok_s", "decode_tok_s"):
        assert report[key] == statistics.median(each[key] for each in report["runs"]) > 0
    # The head is tied, so a step reads every weight once.
    read = sum(rank["decode_bytes"] for rank in report["ranks"])
    assert read == pytest.approx(WEIGHT_BYTES, rel=0.02)


def test_in_a_terminal_the_statistics_follow_the_answer():
    screen, terminal = os.openpty()
    words = ["mpirun", "--oversubscribe", "-np", 2, TANDEM, "chat", DEMO, "--device", "cpu"]
    subprocess.run(
        list(map(str, words)),
        input=f"{WHO}\n/clear\n".encode() * 5,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | MPIRUN_AS_ROOT,
        timeout=TIMEOUT_S,
        check=True,
    )
    shown = b""
    while select.select([screen], [], [], 0.2)[0]:
        shown += os.read(screen, 1 << 16)
    os.close(terminal)
    os.close(screen)
    assert shown.decode().count(f"\n{answer_to(WHO)}\r\ntandem: prompt") == 5, shown
