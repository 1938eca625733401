"""Who may call the server, and what one caller can learn of another."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.server.serving import TEXT, descendants, serving
from tests.support.command import DEMO, TANDEM, assert_refused, mpirun, run, started, tandem

SHORT = {"prompt": "Hello", "max_tokens": 1}
KEYS = ("key-of-one-4711", "key-of-another-0815")


def status_with(server, key):
    return server.call(TEXT, SHORT, Authorization=f"Bearer {key}")[0].status


@pytest.mark.parametrize(("path", "body"), [(TEXT, SHORT), ("/metrics", None)])
def test_only_local_pages_and_names_by_default(server, path, body):
    for host in ("localhost", "127.0.0.1:8000", "[::1]:80", "ui.LOCALHOST"):
        assert server.call(path, body, Host=host, Origin=f"http://{host}")[0].status == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80"):
        assert server.call(path, body, Host=host)[0].status == 403
        response = server.call(path, body, Origin=f"https://{host}")[0]
        assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
    for origin in ("null", "http://10.0.0.7"):
        assert server.call(path, body, Origin=origin)[0].status == 403


@pytest.mark.parametrize("allowed", ["*", "https://ui.example"])
def test_allowed_origins_say_more(allowed):
    with serving("--allowed-origins", allowed, ranks=1) as server:
        response = server.call(TEXT, SHORT, Host="ui.example", Origin="https://ui.example")[0]
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, allowed)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_key_that_was_left_empty_stops_the_server(tmp_path, ranks):
    words = ["serve", DEMO, "--port", 0]
    for name in ("TANDEM_API_KEY", "VLLM_API_KEY"):
        assert_refused(tandem(*words, ranks=ranks, env={name: ""}), name)
    for value in ("", "[]", "no"):
        (tmp_path / "f").write_text(f"api-key: {value}")
        assert_refused(tandem(*words, "--config", tmp_path / "f", ranks=ranks), "--api-key")


def test_a_key_that_does_not_reach_rank_0_stops_the_server():
    rank = [TANDEM, "serve", DEMO, "--port", 0, "--device", "cpu"]
    result = mpirun("--oversubscribe", "-n", 1, *rank, ":", "-n", 1, "env", "VLLM_API_KEY=k", *rank)
    assert_refused(result, "-x VLLM_API_KEY", plain_mpirun=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_keys_on_the_command_line_replace_the_files_and_show_in_no_process(tmp_path, ranks):
    (tmp_path / "f").write_text("api-key: old")
    options = ["--config", tmp_path / "f", "--api-key", KEYS[0], f"--api_key={KEYS[1]}"]
    with serving(*options, ranks=ranks) as server:
        assert [status_with(server, key) for key in (*KEYS, "old")] == [200, 200, 401]
        shown = []
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                shown.append(file.read_bytes())
        ours = [line for line in shown if bytes(tmp_path) in line]
        assert len(ours) >= ranks
        assert not any(key.encode() in line for key in KEYS for line in ours)


@pytest.mark.parametrize("split", ["-tp", "-dp"])
def test_each_key_and_salt_has_a_prefix_cache_of_its_own(split):
    with serving("--api-key", *KEYS, split=split) as server:

        def cached(key, **fields):
            body = {"prompt": list(range(140)), "max_tokens": 1, **fields}
            reply = server.call(TEXT, body, Authorization=f"Bearer {key}", Host="proxy.example")[1]
            return json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

        for key in KEYS:
            for fields in ({}, {"cache_salt": "a"}, {"cache_salt": "b"}):
                assert [cached(key, **fields), cached(key, **fields)] == [0, 128]


def test_a_closed_stream_is_never_reused(tmp_path):
    line = {"custom_id": "a", "url": "/completions", "body": SHORT}
    (tmp_path / "in").write_text(json.dumps(line))
    words = [TANDEM, "batch", DEMO, "--device", "cpu", "-i", tmp_path / "in"]
    run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *words, "-o", tmp_path / "out"]).output()
    assert json.loads((tmp_path / "out").read_text())["response"]["status_code"] == 200
    assert run(["sh", "-c", '"$@" >&-', "sh", *words]).status == 1


@pytest.mark.skipif(not shutil.which("ss"), reason="needs ss; install iproute2")
def test_a_job_on_one_host_listens_on_loopback_alone():
    with serving() as server:
        job = {server.process.pid, *descendants(server.process.pid)}
        assert len(job) == 4
        listed = [line.split() for line in run(["ss", "-Hltunp"]).output().splitlines()]
        addresses = {
            words[4].rpartition(":")[0]
            for words in listed
            if any(f"pid={pid}," in words[-1] for pid in job)
        }
        assert "127.0.0.1" in addresses and addresses <= {"127.0.0.1", "[::1]"}


def test_the_server_itself_listens_where_it_is_told():
    words = ["serve", DEMO, "--host", "0.0.0.0", "--port", 0, "--api-key", "k", "-tp", 2]
    # In a network of its own, so that nothing is open to others.
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if run([*alone, "true"]).status != 0:
        pytest.skip("making network namespaces needs root and iproute2")
    with started([*alone, TANDEM, *words, "--device", "cpu"]) as process:
        port = int(process.stdout.readline().rpartition(b":")[2])
        assert f"00000000:{port:04X}" in Path(f"/proc/{process.pid}/net/tcp").read_text()
