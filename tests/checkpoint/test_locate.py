"""locate_model on paths, and against a mock hub."""

import fcntl
import json
import math
import random
import shutil
import socket
import ssl
import subprocess
import threading
import time

import pytest

from tests.checkpoint.mock_hub import COMMIT, MODEL, WEIGHTS, Hub, Outcome, Server, etag_of

DATA = random.Random(1).randbytes(300_000)
DESCRIPTION = {
    "config.json": b'{"model_type": "qwen2"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"chat_template": "hi"}',
}
WANTED = DESCRIPTION | {WEIGHTS: DATA}
UNWANTED = {"pytorch_model.bin": b"bin", "onnx/model.onnx": b"onnx", "extra.safetensors": b"x"}
INDEX = "model.safetensors.index.json"
BLOB = etag_of(WEIGHTS, DATA)
INPUT, SYSTEM = 2, 1  # exit statuses


@pytest.fixture
def hub(tmp_path):
    mock = Hub(tmp_path, WANTED | UNWANTED)
    yield mock
    mock.front.stop()
    mock.storage.stop()


@pytest.fixture
def dead_endpoint():
    """An address that refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def write(path, data=b"{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def shard(hub, shards):
    del hub.files[WEIGHTS]
    index = {INDEX: json.dumps({"weight_map": {name: name for name in shards}}).encode()}
    hub.files.update(index | shards)
    return index


def status(code, headers=None):
    return lambda handler: handler.reply(code, headers, b"an error page")


def described(etag=BLOB, size=None, commit=COMMIT):
    size = str(size or len(DATA))
    return status(200, {"ETag": etag, "X-Repo-Commit": commit, "Content-Length": size})


def cut_after(count):
    return lambda handler: handler.send_file(DATA, {}, limit=count)


def ranges(hub):
    return [request.headers.get("Range") for request in hub.transfers(WEIGHTS)]


def assert_one_question(hub):
    """Whether the branch has moved. The hub redirects it once."""
    assert [(r.method, r.name) for r in hub.requests] == [("HEAD", "config.json")] * 2
    hub.requests.clear()


def move_main(hub):
    newer = hub.commits["d1" * 20] = WANTED | {"config.json": b"{ }", WEIGHTS: b"newer"}
    hub.refs["main"] = "d1" * 20
    return newer


class TestPaths:
    @pytest.mark.parametrize("argument", [MODEL, f"./{MODEL}/", f"~/{MODEL}"])
    def test_a_folder_wins_over_the_hub(self, hub, argument):
        config = write(hub.home / MODEL / "config.json")
        assert (hub.home / hub.locate(argument).folder()).samefile(config.parent)
        assert not hub.requests

    @pytest.mark.parametrize(
        ("existing", "argument", "advice"),
        [
            ("m/config.json", "m/config.json", "give the model's folder, m"),
            ("m/q4.gguf", "m/q4.gguf", "GGUF"),
            ("notes.txt", "notes.txt", "is a file"),
            ("m/notes.txt", "m", "has no config.json"),
            ("m/adapter_config.json", "m", "merge the adapter"),
            ("m/inner/config.json", "m", "such as m/inner"),
            ("m/snapshots/abc/config.json", "m", "such as m/snapshots/abc"),
            ("m/config.json/x", "m", "not a regular file"),
            ("x", "./absent", "./absent: No such file"),
            ("x", "~/absent", "No such file"),
            ("x", "a/b/c", "No such file"),
            ("x", "a/b/", "No such file"),
            ("x", "a/b.gguf", "No such file"),
            ("x", "my model", "No such file"),
            ("x", "", "no model was named"),
            ("x", "https://hub.invalid/a/b", "OWNER/NAME"),
        ],
    )
    def test_a_wrong_path_is_refused_without_the_network(self, hub, existing, argument, advice):
        write(hub.home / existing)
        hub.locate(argument).assert_fails(INPUT, advice)
        assert not hub.requests

    def test_neither_a_folder_nor_a_model_says_both(self, hub):
        hub.locate("models/qwen").assert_fails(INPUT, "not a folder", "has no such model")
        assert not hub.cache.exists()


class TestCache:
    def test_downloads_only_what_is_read_and_only_once(self, hub):
        assert hub.locate(MODEL, "description").files() == DESCRIPTION
        outcome = hub.locate()
        assert outcome.files() == WANTED
        assert outcome.stdout == f"{hub.snapshot}\n{COMMIT}\n"
        assert f"progress: downloading {WEIGHTS} 300000/300000" in outcome.stderr
        assert str((hub.snapshot / WEIGHTS).readlink()) == f"../../blobs/{BLOB}"
        hub.requests.clear()
        assert hub.locate().files() == WANTED
        assert_one_question(hub)
        assert hub.locate(MODEL, "everything", COMMIT).files() == WANTED
        assert not hub.requests

    def test_a_model_without_a_tokenizer_is_warm_too(self, hub):
        del hub.files["tokenizer.json"], hub.files["tokenizer_config.json"]
        hub.locate().folder()
        hub.requests.clear()
        assert hub.locate().folder() == hub.snapshot
        assert_one_question(hub)

    def test_an_older_tokenizer_is_fetched_only_if_there_is_no_other(self, hub):
        older = {"vocab.json": b"[]", "merges.txt": b"a b"}
        hub.files.update(older)
        assert hub.locate().files() == WANTED
        del hub.files["tokenizer.json"]
        assert older.items() <= hub.locate(HF_HOME="~/other").files().items()

    def test_takes_the_shards_that_the_index_names(self, hub):
        shards = {"m-1-of-000002.safetensors": b"one", "sub/odd #2.safetensors": b"two"}
        extras = shard(hub, shards) | {"chat_template.jinja": b""}
        extras["additional_chat_templates/tool_use.jinja"] = b"tools"
        hub.files.update(extras)
        assert hub.locate().files() == DESCRIPTION | shards | extras
        (hub.snapshot / "sub/odd #2.safetensors").resolve().unlink()
        hub.locate(HF_HUB_OFFLINE="1").assert_fails(INPUT, "lacks sub/odd #2", "HF_HUB_OFFLINE")
        assert hub.locate().files() == DESCRIPTION | shards | extras

    def test_python_reads_our_cache(self, hub):
        hub.locate().folder()
        report = hub.python(
            "info = hf.scan_cache_dir(); (repo,) = info.repos;"
            f"print(info.warnings, list(repo.refs), hf.hf_hub_download(MODEL, {WEIGHTS!r}),"
            "hf.try_to_load_from_cache(MODEL, 'chat_template.jinja') is hf._CACHED_NO_EXIST)",
            HF_HUB_OFFLINE="1",
        )
        assert report == f"[] ['main'] {hub.snapshot / WEIGHTS} True"

    def test_we_read_pythons_cache(self, hub):
        folder = hub.python("print(hf.snapshot_download(MODEL))")
        assert not (hub.repo / ".no_exist").exists()
        hub.requests.clear()
        assert str(hub.locate().folder()) == folder
        assert_one_question(hub)

    def test_a_bare_snapshot_works_offline_and_is_completed_online(self, hub, dead_endpoint):
        hub.python(f"[hf.hf_hub_download(MODEL, name) for name in ('config.json', {WEIGHTS!r})]")
        hub.requests.clear()
        assert hub.locate(TRANSFORMERS_OFFLINE="Yes").folder() == hub.snapshot
        assert not hub.requests
        unplugged = hub.locate(HF_ENDPOINT=dead_endpoint)
        assert unplugged.folder() == hub.snapshot
        assert "using the cached acme/tiny as it is" in unplugged.stderr
        assert hub.locate().files() == WANTED
        assert not hub.transfers(WEIGHTS)

    def test_revisions_share_blobs(self, hub):
        hub.commits["d1" * 20] = WANTED | {"config.json": b"{ }"}
        hub.refs["refs/pr/1"] = "d1" * 20
        assert hub.locate(MODEL, "everything", COMMIT).files() == WANTED
        hub.locate(HF_HUB_OFFLINE="1").assert_fails(INPUT, 'no revision "main"', COMMIT)
        assert hub.locate(MODEL, "everything", "refs/pr/1").files() == hub.commits["d1" * 20]
        assert (hub.repo / "refs/refs/pr/1").read_text() == "d1" * 20
        assert len(hub.transfers(WEIGHTS)) == 1
        hub.locate(MODEL, "everything", "v9").assert_fails(INPUT, 'no revision "v9"')
        hub.locate(MODEL, "everything", "../x").assert_fails(INPUT, "not a valid revision")

    @pytest.mark.parametrize("cached", ["description", "everything"])
    def test_a_branch_that_moves_is_followed_whole(self, hub, cached):
        hub.locate(MODEL, cached).folder()
        newer = move_main(hub)
        assert hub.locate().files() == newer
        assert hub.locate(HF_HUB_OFFLINE="1").files() == newer

    def test_the_cached_commit_runs_until_the_new_one_is_whole(self, hub, dead_endpoint):
        hub.locate().folder()
        move_main(hub)
        assert hub.locate(MODEL, "description").folder().name == "d1" * 20
        assert hub.locate(HF_ENDPOINT=dead_endpoint).files() == WANTED
        hub.faults["GET", WEIGHTS] = [status(410)]
        failed = hub.locate()
        assert failed.files() == WANTED and "its update failed" in failed.stderr

    def test_a_bare_404_is_not_recorded(self, hub):
        hub.faults["HEAD", "generation_config.json"] = [status(404)]
        hub.locate().folder()
        assert not list(hub.repo.glob(".no_exist/*/generation_config.json"))
        assert hub.locate().files() == WANTED

    def test_the_variables_that_place_the_cache_in_order_of_rank(self, hub):
        variables = {}
        for name, below in [
            ("XDG_CACHE_HOME", "huggingface/hub"),
            ("HF_HOME", "hub"),
            ("HUGGINGFACE_HUB_CACHE", ""),
            ("HF_HUB_CACHE", ""),
        ]:
            variables[name] = f"~/{name}"
            assert hub.locate(**variables).folder().parents[2] == hub.home / name / below

    def test_links_and_progress_can_be_switched_off(self, hub):
        outcome = hub.locate(HF_HUB_DISABLE_SYMLINKS="1", HF_HUB_DISABLE_PROGRESS_BARS="true")
        assert outcome.files() == WANTED
        assert not (hub.snapshot / WEIGHTS).is_symlink()
        assert "progress:" not in outcome.stderr


class TestRefusals:
    def test_offline_with_nothing_cached(self, hub):
        hub.locate(HF_HUB_OFFLINE="ON").assert_fails(INPUT, "not a folder", "HF_HUB_OFFLINE")
        assert not hub.requests

    def test_an_unreachable_hub(self, hub, dead_endpoint):
        outcome = hub.locate(HF_ENDPOINT=dead_endpoint.replace("//", "//me:secret@"))
        outcome.assert_fails(INPUT, "not a folder", "cannot be reached")
        assert "secret" not in outcome.stderr

    def test_a_hub_that_never_answers(self, hub):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
            outcome = hub.locate(HF_ENDPOINT=endpoint, HF_HUB_ETAG_TIMEOUT="0.5")
        outcome.assert_fails(INPUT, "not a folder", "nothing arrived for 0.5 s")

    @pytest.mark.parametrize(
        ("answer", "cause"),
        [
            (status(401), "HTTP 401"),
            (status(403), "HTTP 403"),
            (status(404), "has no config.json"),
            (status(200), "did not answer as a hub does"),
            (described(etag="../escape"), "did not answer as a hub does"),
            (described(commit="../escape"), "did not answer as a hub does"),
            (status(302, {"Location": f"/{MODEL}/resolve/main/config.json"}), "many redirects"),
        ],
    )
    def test_what_a_mirror_or_proxy_may_answer(self, hub, answer, cause):
        hub.faults["HEAD", "config.json"] = [answer] * 20
        hub.locate().assert_fails(INPUT, "not a folder", cause)
        assert not hub.cache.exists()

    def test_a_model_without_safetensors(self, hub):
        del hub.files[WEIGHTS]
        hub.locate().assert_fails(INPUT, "has neither model.safetensors nor")

    @pytest.mark.parametrize(
        ("name", "cause"), [("lost", "lacks lost"), ("../out", "not a file inside")]
    )
    def test_a_bad_index(self, hub, name, cause):
        shard(hub, {name: b""})
        del hub.files[name]
        hub.locate().assert_fails(INPUT, cause)

    @pytest.mark.parametrize("name", ["HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_TOKEN"])
    def test_a_malformed_variable(self, hub, name):
        hub.locate(**{name: "two words"}).assert_fails(INPUT, name)


class TestAccess:
    def test_the_token_goes_to_the_hub_and_not_to_storage(self, hub):
        hub.token = "hf_right"
        hub.locate().assert_fails(INPUT, "gated", "set HF_TOKEN")
        hub.locate(HF_TOKEN="hf_wrong").assert_fails(INPUT, "gated", "your HF_TOKEN")
        assert hub.locate(HF_TOKEN="hf_right").files() == WANTED
        assert [r.headers.get("Authorization") for r in hub.transfers(WEIGHTS)] == [None]

    def test_token_files(self, hub):
        hub.token = "hf_right"
        saved = write(hub.cache.parent / "token", b"\xef\xbb\xbfhf_right\r\n")
        hub.locate(HF_HUB_DISABLE_IMPLICIT_TOKEN="1").assert_fails(INPUT, "gated")
        assert hub.locate(MODEL, "description").files() == DESCRIPTION
        assert hub.locate(HF_TOKEN_PATH=str(saved.rename(hub.home / "moved"))).files() == WANTED

    @pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
    def test_a_private_certificate_authority(self, hub):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key"
            " -out cert -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(command.split(), cwd=hub.home, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(hub.home / "cert", hub.home / "key")
        hub.front.stop()
        hub.front = Server(hub, tls)
        hub.locate().assert_fails(INPUT, "certificate", "CURL_CA_BUNDLE")
        assert hub.locate(MODEL, "description", CURL_CA_BUNDLE="cert").files() == DESCRIPTION
        assert hub.locate(SSL_CERT_FILE="cert").files() == WANTED


class TestTransfers:
    def test_resumes_for_as_long_as_it_gains(self, hub):
        hub.faults["GET", WEIGHTS] = [cut_after(40_000)] * 6
        assert hub.locate().files() == WANTED
        assert ranges(hub) == [None] + [f"bytes={40_000 * i}-" for i in range(1, 7)]

    def test_outlasts_passing_faults(self, hub):
        def hang_up(handler):
            handler.close_connection = True

        hub.faults["HEAD", "config.json"] = [hang_up, status(429, {"Retry-After": "0"})]
        hub.faults["GET", WEIGHTS] = [cut_after(1000), status(503)]
        assert hub.locate().files() == WANTED

    def test_waits_for_the_rate_limit_to_reset(self, hub):
        reset = time.monotonic() + 6

        def limited(handler):
            if (left := reset - time.monotonic()) <= 0:
                hub.faults.clear()
                return handler.do_HEAD()
            return handler.reply(429, {"RateLimit": f'"resolvers";r=0;t={math.ceil(left)}'})

        hub.faults["HEAD", WEIGHTS] = [limited] * 9
        outcome = hub.locate()
        assert outcome.files() == WANTED and "rate of requests; waiting" in outcome.stderr

    def test_a_long_rate_limit_is_not_waited_for(self, hub):
        hub.faults["HEAD", WEIGHTS] = [status(429, {"RateLimit": '"resolvers";r=0;t=4000'})]
        hub.locate().assert_fails(SYSTEM, "4000 s", "HF_TOKEN")

    def test_resumes_after_a_stall(self, hub):
        def stall(handler):
            handler.send_file(DATA, {}, limit=1000)
            handler.rfile.read(1)  # until the client gives up

        hub.faults["GET", WEIGHTS] = [stall]
        assert hub.locate(HF_HUB_DOWNLOAD_TIMEOUT="1").files() == WANTED
        assert ranges(hub)[-1] == "bytes=1000-"

    def test_a_server_that_ignores_ranges(self, hub):
        hub.faults["GET", WEIGHTS] = [cut_after(1000), lambda h: h.reply(200, body=DATA)]
        assert hub.locate().files() == WANTED
        assert len(ranges(hub)) == 2

    def test_a_failing_transfer_is_resumed_by_the_next_run(self, hub):
        hub.faults["GET", WEIGHTS] = [cut_after(1000)] + [status(500)] * 5
        hub.locate().assert_fails(SYSTEM, WEIGHTS, "HTTP 500", "resume")
        assert not (hub.snapshot / WEIGHTS).exists()
        assert hub.locate().files() == WANTED
        assert ranges(hub)[-1] == "bytes=1000-"

    @pytest.mark.parametrize(
        ("name", "leftover", "transfers"),
        [
            (f"{BLOB}.incomplete", DATA, 0),
            (f"{BLOB}.incomplete", b"junk", 2),
            (f"{BLOB}.incomplete", DATA + b"x", 1),
            (BLOB, DATA[:-1], 1),
        ],
        ids=["whole", "junk", "too long", "cut blob"],
    )
    def test_whatever_an_earlier_run_left(self, hub, name, leftover, transfers):
        write(hub.repo / "blobs" / name, leftover)
        assert hub.locate().files() == WANTED
        assert len(hub.transfers(WEIGHTS)) == transfers

    @pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
    def test_a_corrupt_file_never_enters_the_cache(self, hub, name):
        hub.faults["GET", name] = [lambda h: h.reply(200, body=WANTED[name][::-1])] * 2
        hub.locate().assert_fails(SYSTEM, name, "checksum")
        assert not list((hub.repo / "blobs").glob(etag_of(name, WANTED[name]) + "*"))
        assert hub.locate().files() == WANTED

    def test_a_mirror_whose_etags_are_not_checksums(self, hub):
        hub.faults["HEAD", WEIGHTS] = [described(etag='"5f3a-1"')]
        assert hub.locate().files() == WANTED

    def test_more_bytes_than_announced(self, hub):
        hub.faults["HEAD", WEIGHTS] = [described(size=10)]
        hub.locate().assert_fails(SYSTEM, "more than the size")

    def test_a_model_larger_than_the_disk_is_not_begun(self, hub):
        hub.faults["HEAD", WEIGHTS] = [described(size=2**60)]
        hub.locate().assert_fails(SYSTEM, "needs 1.0 EiB", "HF_HUB_CACHE")
        assert not hub.transfers(WEIGHTS)

    def test_a_disk_that_fills_up(self, hub):
        (hub.repo / "blobs").mkdir(parents=True)
        (hub.repo / "blobs" / f"{BLOB}.incomplete").symlink_to("/dev/full")
        hub.locate().assert_fails(SYSTEM, "No space left", "free some space")

    def test_a_cache_that_cannot_be_written(self, hub):
        write(hub.home / "file")
        hub.locate(HF_HUB_CACHE="file/cache").assert_fails(SYSTEM, "cannot write", "HF_HUB_CACHE")


class TestLocks:
    def test_ranks_that_start_together_download_once(self, hub):
        release = threading.Event()
        hub.faults["GET", WEIGHTS] = [lambda h: release.wait(60) and h.send_file(DATA, {})]
        ranks = [hub.start(HF_HUB_DOWNLOAD_TIMEOUT="60") for _ in range(4)]
        waiting = threading.Semaphore(0)

        def watch(rank):
            for line in rank.stderr:
                if f"waiting for another process to download {WEIGHTS}" in line:
                    waiting.release()

        watchers = [threading.Thread(target=watch, args=(rank,)) for rank in ranks]
        for watcher in watchers:
            watcher.start()
        three_waited = all(waiting.acquire(timeout=30) for _ in range(3))
        release.set()
        for watcher in watchers:
            watcher.join()
        assert three_waited
        assert [Outcome.of(rank).files() for rank in ranks] == [WANTED] * 4
        assert len(hub.transfers(WEIGHTS)) == 1

    def test_a_stuck_holder_is_not_waited_for_without_end(self, hub):
        hub.locate(MODEL, "description").folder()
        path = write(hub.cache / ".locks" / hub.repo.name / f"{BLOB}.lock", b"")
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            hub.locate(HF_HUB_DOWNLOAD_TIMEOUT="0.1").assert_fails(SYSTEM, str(path))
        assert hub.locate().files() == WANTED
