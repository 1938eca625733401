"""Under load, while starting and stopping, and in the log."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.serving import (
    CHAT,
    TEXT,
    Server,
    events,
    free_port,
    read_all,
    serving,
    user,
    wait_until,
)
from tests.support.command import DEMO, TANDEM, run, started

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 100_000, "ignore_eos": True}
SHORT = {"prompt": [4, 5], "max_tokens": 1}
MIB = 2**20


def status(server, path):
    return server.call(path)[0].status


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize(
    "hog", [{"prompt": [7] * 100_000}, ENDLESS | {"n": 1024}], ids=["long prompt", "choices"]
)
def test_a_short_request_passes_a_large_one(roomy_model, hog):
    with serving(model=roomy_model, ranks=1) as server, server.begin(TEXT, hog):
        server.wait_for(num_requests_running=min(hog.get("n", 1), 256))
        server.json(TEXT, SHORT)
        assert server.metrics()["request_success_total:length"] == 1


def test_many_large_bodies_and_a_blocked_log():
    def send(number):
        unit = [b"1,", b"[],", b'"ab",', b"{},"][number % 4]
        body = b'{"prompt": "Hi", "max_tokens": 1, "unused": [%s1]}' % (unit * 2**19)
        return server.call(TEXT, body.ljust(16 * MIB))[0].status

    words = ["prlimit", f"--as={2048 * MIB}", TANDEM, "serve", DEMO, "--port", 0, "--device", "cpu"]
    with started([*words, "--threads", 2]) as process:
        server = Server(process, int(process.stdout.readline().rpartition(b":")[2]))
        with contextlib.closing(server.session()) as connection:
            for _ in range(2000):  # fills the pipe
                connection.request("GET", "/missing")
                connection.getresponse().read()
        with ThreadPoolExecutor(160) as pool:
            statuses = pool.map(send, range(160))
            assert status(server, "/health") == 200
            server.json(TEXT, SHORT)
            assert set(statuses) == {200, 429}
        assert peak_bytes(process.pid) < 1024 * MIB


def test_the_budget_counts_announced_and_chunked_bodies():
    head = b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    body = json.dumps(SHORT).encode().ljust(2 * MIB)
    with serving(ranks=1) as server:

        def chunked():
            with contextlib.closing(server.session()) as connection:
                connection.request("POST", TEXT, iter([body]))
                return connection.getresponse().status

        with contextlib.ExitStack() as stack:
            heads = (stack.enter_context(server.connect(head % (16 * MIB))) for _ in range(9))
            assert [one.recv(12)[9:] for one in heads] == [b"100"] * 8 + [b"429"]
            assert chunked() == 429
            server.json(TEXT, SHORT)
        wait_until(lambda: chunked() == 200, "the budget to be given back")


def test_requests_that_would_swell_are_refused():
    swelling = [
        (TEXT, {"prompt": [5] * 2000, "echo": True, "logprobs": 5, "n": 1024}, "lower n"),
        ("/tokenize", {"prompt": "7 " * (8 * MIB - 20)}, "in parts"),
        ("/tokenize", {"prompt": "e" * (16 * MIB - 20)}, "in parts"),
        ("/detokenize", {"tokens": [1] * (5 * MIB)}, "send fewer"),
    ]
    with serving(ranks=1) as server:
        for path, body, remedy in swelling:
            assert remedy in server.json(path, body, 400)["error"]["message"]
        assert peak_bytes(server.process.pid) < 1024 * MIB


def test_probes_answer_when_every_connection_is_in_use():
    files = 300
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * files
    words = ["prlimit", f"--nofile={files}", TANDEM, "serve", DEMO, "--port", 0, "--device", "cpu"]
    with started(words) as process, contextlib.ExitStack() as idle:
        server = Server(process, int(process.stdout.readline().rpartition(b":")[2]))
        for _ in range(files + 50):
            idle.enter_context(server.connect())
        assert [status(server, path) for path in ("/health", "/ready", "/ping")] == [200] * 3
        assert status(server, "/v1/models") == 429


def test_while_the_model_loads_it_is_alive_and_not_ready():
    """The hub that it asks for the model never answers."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        env |= {"no_proxy": "*"}
        port = free_port()
        with started([TANDEM, "serve", "a/b", "--port", port], env) as process, hub.accept()[0]:
            server = Server(process, port)
            assert status(server, "/ping") == 200
            for path, body in [("/ready", None), ("/health", None), (TEXT, SHORT)]:
                assert "opening the model" in server.json(path, body, 503)["error"]["message"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_running_requests_finish_after_a_signal(roomy_model, ranks):
    body = json.dumps(ENDLESS | {"max_tokens": 50, "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
    with serving(model=roomy_model, ranks=ranks) as server, server.connect(head) as late:
        with server.begin(TEXT, ENDLESS):
            steps = server.wait_for(num_requests_running=1)["engine_steps_total"]
            os.killpg(server.process.pid, signal.SIGTERM)
            wait_until(lambda: status(server, "/ready") == 503, "readiness to fail")
            assert status(server, "/health") == status(server, "/ping") == 200
            assert "shutting down" in server.json(TEXT, SHORT, 503)["error"]["message"]
            time.sleep(2)  # mpirun would have killed the ranks by now
            assert server.wait_for(num_requests_running=1)["engine_steps_total"] > steps
        late.sendall(body)
        tokens = events(read_all(late).partition(b"\r\n\r\n")[2])
        assert (len(tokens), tokens[-1]["choices"][0]["finish_reason"]) == (50, "length")
        late.close()
        assert server.process.wait(20) == 0
        assert all(" tandem: " in line and "error" not in line for line in server.log), server.log


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_interrupt_does_not_wait(roomy_model, ranks):
    launch = serving("--shutdown-timeout", 1000, model=roomy_model, ranks=ranks)
    with launch as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.json, TEXT, ENDLESS, 503)
        server.wait_for(num_requests_running=1)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: status(server, "/ready") == 503, "readiness to fail")
        server.process.send_signal(signal.SIGINT)
        assert whole.result() and server.process.wait(30) == 0


def test_a_frozen_rank_is_named_and_fails_readiness_until_it_thaws():
    with serving("--stall-timeout", 100) as server:
        frozen = server.ranks()[1]
        os.kill(frozen, signal.SIGSTOP)
        try:
            wait_until(lambda: any("warning: rank 1" in line for line in server.log), "a warning")
            assert server.json("/ready", status=503)["error"]["message"].startswith("rank 1")
            assert status(server, "/health") == 200
        finally:
            os.kill(frozen, signal.SIGCONT)
        wait_until(lambda: status(server, "/ready") == 200, "readiness")
        server.json(TEXT, SHORT)
        (warning,) = [line for line in server.log if "has not answered" in line]
        assert float(re.search(r"for ([\d.]+) s", warning)[1]) < 5


def test_each_request_is_logged_with_its_id_and_cause_but_no_prompt():
    secret = "swordfish"
    failing = [
        (CHAT, {"messages": [{"role": secret, "content": secret}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": {secret: 1}}]}, "content"),
        (CHAT, {"messages": user(secret), "guided_regex": f"({secret}"}, "regex"),
        (CHAT, {"messages": user(secret), "guided_grammar": f"root ::= {secret}"}, "grammar"),
        (CHAT, {"messages": user(secret), "guided_json": {"$ref": secret}}, "schema"),
        (CHAT, b'{"messages": %s}' % secret.encode(), "not valid JSON"),
        (TEXT, {"prompt": secret, "max_tokens": 10**6}, "maximum context length"),
    ]
    with serving("--log-format", "json") as server:
        for number, (path, body, _) in enumerate(failing):
            response = server.call(path, body, X_Request_Id=f"bad-{number}")[0]
            assert (response.status, response.headers["X-Request-Id"]) == (400, f"bad-{number}")
        body = {"prompt": secret, "max_tokens": 2, "stream": True, "ignore_eos": True}
        made = server.call(TEXT, body, X_Request_Id="a b")[0].headers["X-Request-Id"]
        with server.begin(TEXT, ENDLESS | {"max_tokens": 2000, "n": 64}):
            server.wait_for(num_requests_running=64)
        wait_until(lambda: any('"status":499' in line for line in server.log), "the last line")
    assert secret not in "".join(server.log)
    entries = [json.loads(line) for line in server.log]
    assert all(re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", entry["time"]) for entry in entries)
    by_id = {entry.get("request_id"): entry for entry in entries}
    for number, (_, _, cause) in enumerate(failing):
        assert cause in by_id[f"bad-{number}"]["cause"]
    assert (by_id[made]["level"], by_id[made]["completion_tokens"]) == ("info", 2)


def test_time_in_the_queue_is_told_from_prefill(roomy_model):
    options = ["--max-num-seqs", 1, "--metrics-prefix", "vllm"]
    with serving(*options, model=roomy_model, ranks=1) as server:

        def figure(name):
            text = server.call("/metrics")[1].decode()
            return float(re.search(rf"(?m)^vllm:{name}{{.*}} (\S+)$", text)[1])

        with server.begin(TEXT, ENDLESS):
            wait_until(lambda: figure("num_requests_running") == 1, "the first request")
            waiter = threading.Thread(target=server.json, args=[TEXT, SHORT])
            waiter.start()
            wait_until(lambda: figure("num_requests_waiting") == 1, "the second")
            time.sleep(1)
        waiter.join()
        assert figure("request_queue_time_seconds_sum") >= 1
        assert figure("request_prefill_time_seconds_sum") > 0


def test_bench_loads_a_running_server(server, tmp_path):
    words = [TANDEM, "bench", "--base-url", server.url, "--num-prompts", 6, "--max-concurrency", 3]
    words += ["--random-input-len", 9, "--random-output-len", 5, "--dataset-name", "random"]
    env = {"no_proxy": "*"}
    result = run([*words, "--json", "--result-filename", tmp_path / "out"], env=env).json()
    assert result == json.loads((tmp_path / "out").read_text())
    counts = ("completed", "failed", "total_input_tokens", "total_output_tokens")
    assert [result[name] for name in counts] == [6, 0, 54, 30]
    assert 0 < result["median_ttft_ms"] < result["median_e2el_ms"] <= result["p99_e2el_ms"]
    failed = run([*words, "--model", "other"], env=env)
    assert failed.status == 1 and "6 requests failed" in failed.errors()[0]
