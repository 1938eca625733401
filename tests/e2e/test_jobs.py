"""The jobs of docs/jobs.md, with the shipped settings, on small models."""

import contextlib
import json
import re
import shutil

import pytest

from tests.server.serving import CHAT, user
from tests.support.checkpoints import published_tensors, write_model
from tests.support.command import DEMO, ROOT, TANDEM, run, started, tandem
from tests.support.demo import STORY, WHO, answer_to
from tests.support.families import V2_LITE, V3

JOBS = ROOT / "configs" / "jobs"
QUESTION = {"messages": user(WHO), "max_tokens": 6, "temperature": 0, "return_token_ids": True}


def job(command, settings, model, *words):
    return [TANDEM, command, model, "--config", JOBS / settings, "--device", "cpu", *words]


def with_demo_tokenizer(folder, config):
    demo = json.loads((DEMO / "config.json").read_text())
    config = config | {key: demo[key] for key in ("vocab_size", "eos_token_id")}
    write_model(folder, config, published_tensors(config), dtype=None)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(DEMO / name, folder)
    return folder


def answer_on_one_rank(model, dtype):
    words = ["-p", WHO, "--max-tokens", 6, "--temperature", 0, "--dtype", dtype, "--json"]
    return tandem("generate", model, *words).json()["token_ids"]


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return with_demo_tokenizer(tmp_path_factory.mktemp("v3"), V3)


@contextlib.contextmanager
def served(words, env=None, log_level="error"):
    with started([*words, "--port", 0, "--log-level", log_level], env) as process:
        url = process.stdout.readline().decode().strip()
        assert url, process.stderr.read().decode()
        yield url, process


def curl(url, body=None):
    data = ["-H", "Content-Type: application/json", "-d", json.dumps(body)] if body else []
    return ["curl", "--silent", "--fail-with-body", "--noproxy", "*", url, *data]


def test_qwen_is_sampled_on_two_hosts(hosts):
    words = job("generate", "qwen2.5-two-hosts.yaml", DEMO, "-p", STORY, "--seed", 1)
    words += ["--dtype", "float32"]
    text = run(hosts.on("a", *words, "--hosts", "a,b", "-tp", 2), env=hosts.env).output()
    assert len(text) > 50
    assert text == run(words).output()


@pytest.mark.parametrize("layout", ["tp16", "dp-attention", "tp8-pp2"])
def test_deepseek_v3_answers_curl_from_two_hosts(hosts, v3, layout):
    words = job("serve", f"deepseek-v3-{layout}.yaml", v3, "--hosts", "a:8,b:8")
    with served(hosts.on("a", *words, "--dtype", "float32"), hosts.env) as (url, _):
        reply = run(hosts.on("a", *curl(url + CHAT, QUESTION | {"model": "deepseek-v3"}))).json()
    assert reply["choices"][0]["token_ids"] == answer_on_one_rank(v3, "float32")


def test_a_batch_file_on_two_replicas_of_two_ranks(hosts, tmp_path):
    questions = [WHO, STORY, WHO, WHO, STORY]
    with (tmp_path / "in.jsonl").open("w") as requests:
        for number, question in enumerate(questions):
            body = {"model": "qwen", "messages": user(question), "temperature": 0}
            line = {"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}
            print(json.dumps(line), file=requests)
    words = job("batch", "batch-dp2-tp2.yaml", DEMO, "--hosts", "a:2,b:2", "-i", requests.name)
    results = run(hosts.on("a", *words), env=hosts.env).output().splitlines()
    choices = [json.loads(result)["response"]["body"]["choices"][0] for result in results]
    assert [choice["message"]["content"] for choice in choices] == list(map(answer_to, questions))


def test_v2_lite_on_four_ranks_at_its_full_context(tmp_path):
    model = with_demo_tokenizer(tmp_path, V2_LITE)
    words = job("serve", "deepseek-coder-v2-lite-tp4.yaml", model)
    with served(words, log_level="debug") as (url, server):
        (card,) = run(curl(url + "/v1/models")).json()["data"]
        reply = run(curl(url + CHAT, QUESTION | {"model": card["id"]})).json()
        server.terminate()
        log = server.communicate(timeout=60)[1].decode()
    # Only a rank that works loads a shard, and the answer is right only with all four.
    assert "-tp 4 over all 4 ranks" in log
    assert len(re.findall(r"[1-9][\d.]* .iB of weights", log)) == 4
    assert (card["id"], card["max_model_len"]) == ("deepseek-coder", 163840)
    assert reply["choices"][0]["token_ids"] == answer_on_one_rank(model, "float16")
