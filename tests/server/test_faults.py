"""Cancelling, running out of room, stopping and failing."""

import contextlib
import json
import math
import os
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.serving import CHAT, NAME, TEXT, events, serving, user, wait_until
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, tandem

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def one_at_a_time(roomy_model):
    options = ["--max-num-seqs", 1, "--max-queued-requests", 1]
    with serving(*options, model=roomy_model) as running:
        yield running


@pytest.fixture(scope="module")
def cramped():
    """Its whole cache holds 128 tokens."""
    options = ["--dtype", "float32", "--max-num-seqs", 8, "--max-num-batched-tokens", 64]
    options += ["--threads", 1, "--memory-limit"]

    def context(server):
        return server.json("/v1/models")["data"][0]["max_model_len"]

    # The context shrinks to the cache that the limit leaves room for, at 1 KiB a token and rank.
    (refusal,) = tandem("serve", DEMO, "--port", 0, *options, 1, ranks=2).errors()
    limit = int((float(re.search(r"needs ([\d.]+) MiB", refusal)[1]) + 0.5) * 2**20)
    with serving(*options, limit) as larger:
        limit -= (context(larger) - 128) * 1024
    with serving(*options, limit) as running:
        assert context(running) == 128
        yield running


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_forgotten(one_at_a_time, stream):
    server, body = one_at_a_time, ENDLESS | {"stream": stream}
    aborted = server.wait_for_idle()["request_success_total:abort"]
    with server.begin(TEXT, body):
        server.wait_for(num_requests_running=1)
        with server.begin(TEXT, body):
            server.wait_for(num_requests_waiting=1)
        seen = server.wait_for(num_requests_waiting=0)
        assert seen["num_requests_running"] == 1 and seen["kv_cache_usage_perc"] > 0
    # From when the server has seen the connection close.
    steps = server.wait_for(**{"request_success_total:abort": aborted + 2})["engine_steps_total"]
    assert server.wait_for_idle()["engine_steps_total"] <= steps + 2


def test_a_full_queue_answers_429(one_at_a_time):
    server = one_at_a_time
    with server.begin(TEXT, ENDLESS), server.begin(TEXT, ENDLESS):
        server.wait_for(num_requests_running=1, num_requests_waiting=1)
        response, body = server.call(TEXT, ENDLESS | {"stream": True})
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert json.loads(body)["error"]["type"] == "rate_limit_error"
    server.wait_for_idle()
    assert len(server.json(TEXT, ENDLESS | {"max_tokens": 2, "n": 3})["choices"]) == 3


def test_the_edge_of_the_context():
    with serving("--max-model-len", 64) as server:
        for most in ({}, {"max_tokens": 1}):
            assert server.json(TEXT, {"prompt": [5] * 63} | most)["usage"]["total_tokens"] == 64
        for length, most in [(63, 2), (64, 1), (65, 1), (64, None), (65, None)]:
            for stream in (False, True):
                body = {"prompt": [5] * length, "max_tokens": most, "stream": stream}
                error = server.json(TEXT, body, 400)["error"]
                assert error["code"] == "context_length_exceeded"
                assert f"is 64 tokens, but the prompt has {length} tokens" in error["message"]
        for digits, count in [(128, "128"), (1_000_000, "over 128")]:
            error = server.json(TEXT, {"prompt": "7" * digits}, 400)["error"]
            assert error["code"] == "context_length_exceeded"
            assert f"is 64 tokens, but the prompt has {count} tokens" in error["message"]


def seeded(server, seed, prompt_length=40, total=100):
    prompt = random.Random(seed).choices(range(600), k=prompt_length)
    body = {"prompt": prompt, "max_tokens": total - prompt_length, "ignore_eos": True}
    answer = server.json(TEXT, body | {"seed": seed, "temperature": 1.5})
    assert answer["usage"]["total_tokens"] == total
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_seeded_text_is_the_same_alone_cached_crowded_and_preempted(server, cramped):
    alone, cached = zip(*[seeded(server, seed) for seed in range(8)], strict=True)
    assert len(set(alone)) == 8 and not any(cached)
    again, cached = zip(*[seeded(server, seed) for seed in range(8)], strict=True)
    assert again == alone and all(cached)

    with contextlib.ExitStack() as others:
        for seed in range(64):
            body = ENDLESS | {"max_tokens": 2000, "seed": seed, "temperature": 1}
            others.enter_context(server.begin(TEXT, body))
        server.wait_for(num_requests_running=64)
        assert seeded(server, 0)[0] == alone[0]
        assert server.metrics()["num_requests_running"] >= 64

    with ThreadPoolExecutor(8) as pool:
        assert tuple(text for text, _ in pool.map(seeded, [cramped] * 8, range(8))) == alone
    assert cramped.wait_for_idle()["num_preemptions_total"] > 0


def test_a_small_cache_refuses_what_can_never_fit(cramped):
    message = cramped.json(TEXT, {"prompt": [5] * 200}, 400)["error"]["message"]
    assert "128" in message and "200" in message
    body = {"prompt": [[token] * 10 for token in range(8)], "max_tokens": 90, "ignore_eos": True}
    assert cramped.json(TEXT, body)["usage"]["total_tokens"] == 8 * 100
    cramped.wait_for_idle()


def test_three_ranks_stay_in_step_through_cancellations(roomy_model):
    def one(number):
        chance = random.Random(number)
        prompt = chance.choices(range(4), k=chance.randint(1, 40))
        body = ENDLESS | {"prompt": prompt, "stream": number % 2 == 0}
        if number % 3 == 0:
            with server.begin(TEXT, body):
                time.sleep(chance.uniform(0, 0.05))
            return
        response, data = server.call(TEXT, body | {"max_tokens": 8})
        last = events(data)[-1] if body["stream"] else json.loads(data)
        assert (response.status, last["choices"][0]["finish_reason"]) == (200, "length")

    probe = ENDLESS | {"max_tokens": 20, "seed": 1, "temperature": 1, "return_token_ids": True}
    with serving("--dtype", "float32", model=roomy_model, ranks=3) as server:
        before = server.json(TEXT, probe)["choices"]
        with ThreadPoolExecutor(48) as pool:
            list(pool.map(one, range(1000)))
        assert server.wait_for_idle()["request_success_total:length"] == 1 + 666
        assert server.json(TEXT, probe)["choices"] == before


def test_idle_ranks_sleep(server):
    server.json(CHAT, {"messages": user("Hi")})
    server.wait_for_idle()
    time.sleep(1)
    # A busy machine only ever adds to a window.
    shares = min((server.cpu_shares(1.5) for _ in range(3)), key=max)
    assert len(shares) == 2 and max(shares) < 0.01, shares


@pytest.mark.parametrize(
    ("ranks", "sent", "target"),
    [(1, signal.SIGINT, "command"), (2, signal.SIGTERM, "command"), (2, signal.SIGTERM, "ranks")],
)
def test_requests_that_outlast_the_shutdown_timeout_end_properly(roomy_model, ranks, sent, target):
    launch = serving("--shutdown-timeout", 0.5, model=roomy_model, ranks=ranks)
    with launch as server, ThreadPoolExecutor() as pool:
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        stream = pool.submit(server.call, TEXT, ENDLESS | usage)
        whole = pool.submit(server.json, TEXT, ENDLESS, 503)
        server.wait_for(num_requests_running=2)
        with server.connect() as idle:
            for pid in server.ranks() if target == "ranks" else [server.process.pid]:
                os.kill(pid, sent)
            *_, last, totals = events(stream.result()[1])
            with contextlib.suppress(ConnectionResetError):
                assert idle.recv(1) == b""
        assert last["choices"][0]["finish_reason"] == "abort" and totals["usage"]
        assert "shutting down" in whole.result()["error"]["message"]
        assert server.process.wait(30) == 0
        assert not [line for line in server.log if "error" in line]


def test_a_signal_that_reaches_another_rank_late_is_still_a_clean_stop():
    with serving(ranks=2) as server:
        leader, follower = server.ranks()
        os.kill(leader, signal.SIGTERM)
        with contextlib.suppress(ProcessLookupError):
            while server.process.poll() is None:
                os.kill(follower, signal.SIGTERM)
                time.sleep(0.002)
        assert server.process.wait(30) == 0, server.log


@pytest.mark.parametrize(("ranks", "split"), [(1, "-tp"), (2, "-tp"), (2, "-pp"), (2, "-dp")])
def test_a_signal_in_the_midst_of_a_mixed_load(ranks, split):
    """Every thread of the server is at work here, for scripts/check-threads to watch."""
    endings = []

    def visit(chance):
        body = {"messages": user("Hi " * chance.randint(1, 30)), "ignore_eos": True}
        body |= {"stream": chance.random() < 0.6, "n": chance.randint(1, 3), "stop": "ank"}
        body |= {"logprobs": True, "temperature": 1, "max_tokens": chance.randint(1, 20)}
        if chance.random() < 0.3:
            with server.begin(CHAT, body):
                time.sleep(chance.uniform(0, 0.02))
            return
        path = chance.choice([CHAT, CHAT, CHAT, "/tokenize", "/metrics"])
        response, data = server.call(path, None if path == "/metrics" else body)
        assert response.status in (200, 503), data
        if path == CHAT and response.status == 200:
            parts = events(data) if body["stream"] else [json.loads(data)]
            reasons = [choice["finish_reason"] for part in parts for choice in part["choices"]]
            assert sum(reason is not None for reason in reasons) == body["n"]
            endings.append(reasons[-1])

    def keep_visiting(chance):
        # A request that the server never took finds the port closed. One cut short is an error.
        with contextlib.suppress(ConnectionError):
            while True:
                visit(chance)

    launch = serving("--threads", 3 - ranks, ranks=ranks, split=split)
    with ThreadPoolExecutor(16) as pool, launch as server:
        visitors = [pool.submit(keep_visiting, random.Random(seed)) for seed in range(16)]
        wait_until(lambda: len(endings) >= 100, "100 answers")
        os.kill(server.ranks()[0], signal.SIGTERM)
        for visitor in visitors:
            visitor.result()
        assert server.process.wait(60) == 0, server.log


def test_a_nan_fails_its_own_request_alone(tmp_path):
    config = small_config()
    weights = random_weights(config)
    weights["model.embed_tokens.weight"][7] = math.nan
    with serving(model=write_model(tmp_path, config, weights)) as server:
        body = {"prompt": [7], "max_tokens": 1}
        assert "NaN" in server.json(TEXT, body, 500)["error"]["message"]
        (event,) = events(server.call(TEXT, body | {"stream": True})[1])
        assert event["error"]["type"] == "server_error"
        assert server.json(TEXT, body | {"prompt": [8]})["usage"]["completion_tokens"] == 1


def test_a_stalled_rank_fails_requests_and_health_then_the_server(roomy_model, connect):
    with serving("--stall-timeout", 1, model=roomy_model) as server:
        options = {"max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}
        follower = server.ranks()[1]
        stream = connect(server).completions.create(model=NAME, prompt=[1], **options)
        next(stream)
        os.kill(follower, signal.SIGSTOP)
        # The port stays open for two seconds, which reading the stream could use up.
        wait_until(lambda: server.call("/health")[0].status == 503, "health to fail")
        cause = server.json("/health", status=503)["error"]["message"]
        assert cause.startswith("rank 1")
        server.json(TEXT, ENDLESS, 503)
        with pytest.raises(openai.APIError, match="rank 1"):
            list(stream)
        assert server.process.wait(30) == 1
        assert "".join(server.log).count(f" tandem: error: {cause}\n") == 1


def test_a_busy_port_is_reported_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = tandem("serve", tmp_path / "no-model", "--port", port, ranks=2)
    (error,) = result.errors()
    assert result.status == 2 and f"port {port}" in error and "--port" in error
