"""HTTP itself, the guards, and what is counted and logged."""

import contextlib
import http.client
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.serving import (
    CHAT,
    NAME,
    TEXT,
    Server,
    events,
    read_all,
    serving,
    user,
    wait_until,
)
from tests.support.command import DEMO, TANDEM, started
from tests.support.demo import WHO

SHORT = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
PAGE = "http://page.test"
KEY = {"Authorization": "Bearer second"}


@pytest.fixture(scope="module")
def guarded():
    options = ["--api-key", "first", "second", "--client-timeout", 0.5, "--log-level", "debug"]
    with serving(*options, "--allowed-origins", json.dumps([PAGE, "http://b.test"])) as running:
        yield running


def test_one_connection_carries_many_requests(server):
    with contextlib.closing(server.session()) as connection:
        sockets = set()
        for body, status in [(SHORT, 200), (SHORT | {"stream": True}, 200), ({}, 400)] * 2:
            connection.request("POST", TEXT + "?ignored=1", iter([json.dumps(body).encode()]))
            response = connection.getresponse()
            assert response.status == status and response.read()
            sockets.add(connection.sock)
        assert len(sockets) == 1 and None not in sockets


def test_pipelined_requests_are_answered_in_order(server):
    with server.begin(TEXT, SHORT) as connection:
        connection.sendall(b"GET /version HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert re.search(rb'(?s)"text_completion".*HTTP/1.1 200.*"version"', read_all(connection))


def test_expect_100_continue_and_http_1_0(server):
    body = json.dumps(SHORT | {"stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.%d\r\nContent-Length: %d\r\n"
    with server.connect(head % (1, len(body)) + b"Expect: 100-continue\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert connection.recv(15) == b"HTTP/1.1 200 OK"
    with server.connect(head % (0, len(body)) + b"\r\n" + body) as connection:
        assert len(events(read_all(connection).partition(b"\r\n\r\n")[2])) == 4


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embeddings", b"{}", 404, "no route"),
        (CHAT, None, 405, "use POST"),
        (CHAT, b"", 400, "not valid JSON"),
        (CHAT, b'{"messages": "\xff"}', 400, "not valid JSON"),
        (CHAT, b"[" * 100_000, 400, "64 deep"),
        (CHAT, b" " * (2**24 + 1), 413, "16777216"),
    ],
    ids=range(6),
)
def test_bad_requests(server, path, body, status, words):
    assert words in server.json(path, body, status)["error"]["message"]
    assert server.call("/health")[0].status == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nX: " + b"x" * 40_000 + b"\r\n\r\n", 431),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1000001\r\nx", 413),
    ],
    ids=range(3),
)
def test_bad_http(server, sent, status):
    with server.connect(sent) as connection:
        assert read_all(connection).startswith(b"HTTP/1.1 %d " % status)


def test_a_long_prompt_holds_up_nobody(server):
    with server.begin(TEXT, {"prompt": "Some words, 123. " * 400_000}) as long:
        server.json(TEXT, SHORT)
        assert server.call("/health")[0].status == 200
        long.setblocking(False)
        with pytest.raises(BlockingIOError):
            long.recv(1)
        long.setblocking(True)
        assert long.recv(12) == b"HTTP/1.1 400"


def test_256_streams_cost_no_threads(server):
    def threads():
        with open(f"/proc/{server.ranks()[0]}/status") as status:
            return re.search(r"Threads:\s+(\d+)", status.read())[1]

    before = threads()
    with contextlib.ExitStack() as stack:
        body = SHORT | {"stream": True, "max_tokens": 2000}
        for _ in range(256):
            stack.enter_context(server.begin(TEXT, body))
        server.wait_for(num_requests_running=256)
        assert threads() == before
    server.wait_for_idle()


def test_cors(server, guarded):
    asks = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-a, x-b"}
    preflight = guarded.call(CHAT, method="OPTIONS", Origin=PAGE, **asks)[0]
    assert preflight.status == 200
    assert preflight.headers["Access-Control-Allow-Origin"] == PAGE
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-a, x-b"
    stranger = guarded.call(TEXT, SHORT, Origin="http://other.test", **KEY)[0]
    assert stranger.status == 403 and "Access-Control-Allow-Origin" not in stranger.headers
    for body in (SHORT, SHORT | {"stream": True}, {}):
        headers = server.call(TEXT, body, Origin="http://localhost:3000")[0].headers
        assert headers["Access-Control-Allow-Origin"] == "http://localhost:3000"


def test_api_keys(guarded, connect):
    for key in ("first", "second"):
        assert connect(guarded, key).completions.create(model=NAME, prompt="a", max_tokens=1).usage
    for key in ("firs", "firstt", "none"):
        with pytest.raises(openai.AuthenticationError):
            connect(guarded, key).chat.completions.create(model=NAME, messages=user(WHO))
    for path, body in [("/v1/models", None), ("/tokenize", {}), ("/detokenize", {}), (TEXT, {})]:
        assert guarded.json(path, body, 401)["error"]["code"] == "invalid_api_key"
    for path in ("/health", "/metrics", "/version"):
        assert guarded.call(path)[0].status == 200
    assert "second" not in "".join(guarded.log)


def test_slow_senders_are_dropped(guarded):
    head = b"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer first\r\nContent-Length: 9\r\n\r\n"
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        slow = [stack.enter_context(guarded.connect(sent)) for sent in (b"", head[:9], head + b"{")]
        answers = [answer[:12] for answer in pool.map(read_all, slow)]
    assert answers == [b"", b"HTTP/1.1 408", b"HTTP/1.1 408"]


def test_a_client_that_stops_reading_is_dropped(guarded):
    aborted = guarded.metrics()["request_success_total:abort"]
    body = {"messages": user(WHO), "n": 16, "logprobs": True, "top_logprobs": 20}
    with contextlib.closing(guarded.session()) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        body |= {"stream": True, "ignore_eos": True}
        connection.request("POST", CHAT, json.dumps(body), KEY)
        guarded.wait_for(**{"request_success_total:abort": aborted + 16})
        with pytest.raises(http.client.IncompleteRead):
            connection.getresponse().read()
    guarded.wait_for_idle()


def test_a_clients_text_stays_text_in_logs_and_labels(guarded):
    with guarded.connect(b'GET /odd"}\xc2\x9b2J\xff HTTP/1.0\r\n\r\n') as connection:
        assert json.loads(read_all(connection).partition(b"\r\n\r\n")[2].decode())["error"]
    assert guarded.call(TEXT, {"model": "odd\ntandem: error:"}, **KEY)[0].status == 404
    wait_until(lambda: any("the model ..." in line for line in guarded.log), "the access log")
    (line,) = [line for line in guarded.log if "odd" in line]
    assert ' "GET /odd\\"}\\u009b2J\\ufffd" 404 in ' in line
    assert b"odd" not in guarded.call("/metrics")[1]


def test_metrics(server):
    before = server.wait_for_idle()
    server.json(TEXT, SHORT | {"prompt": [5, 6, 7], "n": 2})
    after = server.wait_for_idle()
    expected = {
        "prompt_tokens_total": 6,
        "generation_tokens_total": 8,
        "request_success_total:length": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 6,
        "e2e_request_latency_seconds_bucket:+Inf": 2,
        "request_generation_tokens_sum": 8,
        f"http_requests_total:{TEXT}:200": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    families = text_string_to_metric_families(server.call("/metrics")[1].decode())
    kinds = {(family.type, s.labels["model_name"]) for family in families for s in family.samples}
    assert kinds == {("gauge", NAME), ("counter", NAME), ("histogram", NAME)}


def test_the_status_line(server):
    server.json(TEXT, SHORT)
    line = re.compile(r"generation [\d.]+ tok/s; \d+ running.*KV cache.*compute \d+%, network \d+%")
    wait_until(lambda: any(map(line.search, server.log)), "a status line")


@pytest.mark.parametrize(("reads_again", "ranks"), [(False, 1), (True, 1), (False, 2)])
def test_a_log_that_nobody_reads_holds_nothing_up(reads_again, ranks):
    words = [TANDEM, "serve", DEMO, "--port", 0, "--device", "cpu", "-tp", ranks]
    with started(words) as process:
        server = Server(process, int(process.stdout.readline().rpartition(b":")[2]))
        with contextlib.closing(server.session()) as connection:
            for _ in range(4000):  # more lines than the pipe and the queue hold
                connection.request("GET", "/" + "x" * 40)
                assert connection.getresponse().read()
        assert server.json(TEXT, {"prompt": "Hi", "max_tokens": 1})["usage"]
        process.terminate()
        if reads_again:
            assert b"lines were dropped" in process.stderr.read()
        assert process.wait(20) == 0
