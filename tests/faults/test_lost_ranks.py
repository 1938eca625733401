"""Whatever befalls a rank, and whenever, the job ends in time and names it."""

import contextlib
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.jobs import NAMES, Job, job_on, slow
from tests.support.checkpoints import small_config, write_model
from tests.support.command import started

STALL_S = 2
LIMIT_S = STALL_S + 5
LINK_GRACE_S = 1.5  # before a link between live ranks is blamed
URL = "http://127.0.0.1:8000"
ENDLESS = {"model": "m", "prompt": [1], "max_tokens": 800_000, "ignore_eos": True, "stream": True}

FAULTS = [
    *[(fault, rank) for fault in (Job.kill, Job.freeze, Job.hang_thread) for rank in (0, 1)],
    (Job.cut_link, 1),
]
every_fault = pytest.mark.parametrize(
    ("fault", "rank"), FAULTS, ids=[f"{fault.__name__}-{rank}" for fault, rank in FAULTS]
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = small_config(head_dim=32, num_hidden_layers=4, max_position_embeddings=1_000_000)
    return write_model(tmp_path_factory.mktemp("model"), config, files=12)


def serve(model, layout="-tp 2"):
    return ["serve", model, "--served-model-name", "m", "--stall-timeout", STALL_S, *layout.split()]


def generate(model, *options):
    words = ["generate", model, "--prompt-ids", "1,2", "--ignore-eos", "--stall-timeout", STALL_S]
    return [*words, *options]


def assert_named(job, fault, rank):
    if fault is Job.hang_nccl:
        assert job.errors() and "has hung:" not in job.log and "is stuck" not in job.log, job.log
        assert all("NCCL_SOCKET_IFNAME" in error for error in job.errors()), job.log
        return
    if fault is Job.cut_link:
        assert any(all(name in error for name in NAMES) for error in job.errors()), job.log
        return
    blamed = [f"{NAMES[rank]} has not answered", f"{NAMES[rank]} is stuck"]
    blamed.append(f"the GPU of {NAMES[rank]} has hung")
    innocent = [text.replace(NAMES[rank], NAMES[1 - rank]) for text in blamed]
    # Of a death on its own host, mpirun is the only one whose words still reach the user.
    by_mpirun = fault is Job.kill and rank == 0 and re.search("rank 0 .* on node a exited", job.log)
    assert by_mpirun or any(text in error for text in blamed for error in job.errors()), job.log
    assert not any(text in job.log for text in innocent), job.log


@contextlib.contextmanager
def streaming(job):
    """A client that has had its first token."""
    job.wait_for(lambda: "serving m at" in job.log, "the server")
    words = ["curl", "-sN", "--noproxy", "*", f"{URL}/v1/completions", "-d", json.dumps(ENDLESS)]
    with started(job.hosts.on("a", *words, "-H", "Content-Type: application/json")) as client:
        assert client.stdout.readline().startswith(b"data: {")
        yield client


@every_fault
@pytest.mark.parametrize("call", ["index", "read"], ids=["start-up", "loading"])
def test_before_serving(hosts, model, tmp_path, call, fault, rank):
    with job_on(hosts, serve(model), slow(call, rank, tmp_path / "mark")) as job:
        job.wait_for((tmp_path / "mark").exists, "the slow call")
        time.sleep(0.5)  # for a heartbeat to say so
        fault(job, rank)
        job.ends_within(LIMIT_S)
        assert_named(job, fault, rank)
        assert all(
            ("starting up" if call == "index" else "loading") in line for line in job.errors()[:1]
        )


@every_fault
def test_idle(hosts, model, fault, rank):
    with job_on(hosts, serve(model)) as job:
        job.wait_for(lambda: "serving m at" in job.log, "the server")
        time.sleep(0.3)
        fault(job, rank)
        job.ends_within(LIMIT_S)
        assert_named(job, fault, rank)


def strike_mid_stream(job, fault, rank):
    with streaming(job) as client, ThreadPoolExecutor() as reader:
        rest = reader.submit(client.stdout.read)
        try:
            fault(job, rank)
            job.ends_within(LIMIT_S + (LINK_GRACE_S if fault is Job.hang_nccl else 0))
        finally:
            client.kill()
    assert_named(job, fault, rank)
    # A rank 0 that is dead or frozen can only drop the connection.
    if rank != 0 or fault in (Job.hang_thread, Job.hang_gpu):
        assert b'"error"' in rest.result()[-1000:]


@every_fault
def test_mid_stream(hosts, model, fault, rank):
    with job_on(hosts, serve(model)) as job:
        strike_mid_stream(job, fault, rank)


@pytest.mark.parametrize("fault", [Job.freeze, Job.cut_link], ids=["freeze", "cut_link"])
@pytest.mark.parametrize("layout", ["-pp 2", "-dp 2"])
def test_mid_stream_in_other_layouts(hosts, model, layout, fault):
    with job_on(hosts, serve(model, layout), launch="--hosts") as job:
        strike_mid_stream(job, fault, 1)


GPU_FAULTS = [
    *[(fault, rank, "-tp 2") for fault, rank in FAULTS],
    (Job.hang_gpu, 0, "-tp 2"),
    (Job.hang_gpu, 1, "-tp 2"),
    (Job.hang_gpu, 1, "-pp 2"),
    (Job.hang_nccl, 1, "-tp 2"),
    (Job.hang_nccl, 1, "-pp 2"),
]


@pytest.mark.parametrize(
    ("fault", "rank", "layout"), GPU_FAULTS, ids=lambda value: getattr(value, "__name__", None)
)
def test_mid_stream_on_gpus(emulator, hosts, model, fault, rank, layout):
    with job_on(hosts, serve(model, layout), gpu={}) as job:
        strike_mid_stream(job, fault, rank)


def test_loading_on_gpus(emulator, hosts, model, tmp_path):
    with job_on(hosts, serve(model), slow("read", 1, tmp_path / "mark"), gpu={}) as job:
        job.wait_for((tmp_path / "mark").exists, "the slow call")
        job.freeze(1)
        job.ends_within(LIMIT_S)
        assert_named(job, Job.freeze, 1)


def test_a_rank_that_is_blocked_in_a_launch_is_not_blamed(emulator, hosts, model):
    words = [*serve(model), "--enforce-eager"]
    with job_on(hosts, words, gpu={"TANDEM_EMULATOR_QUEUE": "4"}) as job:
        strike_mid_stream(job, Job.hang_gpu, 1)


def test_a_slow_gpu_is_no_fault_but_is_named(emulator, hosts, model):
    with job_on(hosts, serve(model), gpu={}) as job, streaming(job):
        # Only then do its kernels take far longer than the emulator's own collectives.
        job.trouble_gpu(1, "slower")
        job.wait_for(lambda: "is slow" in job.log, "the warning")
        assert f"the GPU of {NAMES[1]} is slow" in job.log
        assert job.process.poll() is None and job.errors() == []


def test_a_rank_that_never_joins(hosts, model, tmp_path):
    with job_on(hosts, serve(model), slow("init", 1, tmp_path / "mark")) as job:
        job.wait_for((tmp_path / "mark").exists, "MPI_Init")
        job.ends_within(LIMIT_S + 1)
        assert "have not all found each other" in job.errors()[0]
        assert "firewall" in job.errors()[0]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_to_the_launcher_ends_every_rank(hosts, model, sent):
    with job_on(hosts, serve(model), launch="--hosts") as job:
        job.wait_for(lambda: "serving m at" in job.log, "the server")
        os.kill(job.process.pid, sent)
        job.ends_within(LIMIT_S, fails=sent == signal.SIGKILL)
        assert job.errors() == []


def test_a_rank_that_is_lost_after_the_answer(hosts, model, tmp_path):
    words = generate(model, "--max-tokens", 2, "-tp", 2)
    with job_on(hosts, words, slow("finalize", 1, tmp_path / "mark")) as job:
        job.wait_for((tmp_path / "mark").exists, "MPI_Finalize")
        job.ends_within(LIMIT_S + 1)
        assert "its work was done" in job.errors()[0]


def test_a_stopped_server_blames_no_rank_if_mpi_does_not_shut_down(hosts, model, tmp_path):
    with job_on(hosts, serve(model), slow("finalize", 1, tmp_path / "mark")) as job:
        job.wait_for(lambda: "serving m at" in job.log, "the server")
        os.kill(job.pid_of(0), signal.SIGTERM)
        job.wait_for((tmp_path / "mark").exists, "MPI_Finalize")
        job.ends_within(LIMIT_S + 1)
        assert job.errors() == [] and "MPI has not shut down" in job.log, job.log


def test_a_reader_that_leaves_ends_every_rank(hosts, model):
    with job_on(hosts, generate(model, "-tp", 2), launch="--hosts") as job:
        job.process.stdin.close()
        assert job.process.stdout.read(1)
        job.process.stdout.close()
        job.ends_within(LIMIT_S)


def test_a_host_that_cannot_connect_back(hosts, model):
    Job(hosts, None, []).cut_link(1)
    with job_on(hosts, serve(model), launch="--hosts") as job:
        job.ends_within(30)
        # Open MPI 5 may give up first, and says so on stdout.
        assert "started no rank" in job.log or b"daemon" in job.process.stdout.read(), job.log


def assert_succeeds(job):
    assert job.process.wait(100) == 0, job.log


def test_a_slow_load_is_no_fault_and_shows_its_rate(hosts, model, tmp_path):
    words = generate(model, "--max-tokens", 1, "-tp", 2)
    with job_on(hosts, words, slow("read", 1, tmp_path / "mark")) as job:
        assert_succeeds(job)
        (line,) = [line for line in job.log.splitlines() if line.endswith(" s left")][:1]
        assert f"{NAMES[1]}: loading weights" in line and "/s" in line


@pytest.fixture
def wide_model(tmp_path):
    config = small_config(heads=(16, 2), hidden_size=1024, intermediate_size=4096)
    config |= {"num_hidden_layers": 12, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return ["bench", tmp_path, "--load-format", "dummy", "--repeat", 1, "--stall-timeout", 1]


def test_a_stage_may_take_longer_than_the_time_out(hosts, wide_model):
    load = ["--input-len", 1024, "--output-len", 1, "--max-num-batched-tokens", 8192]
    with job_on(hosts, [*wide_model, *load, "-pp", 2]) as job:
        assert_succeeds(job)
        assert "warning" not in job.log


def test_a_rank_on_a_busy_core_is_no_fault_but_is_named(hosts, wide_model):
    load = ["--input-len", 4000, "--output-len", 1, "-tp", 2]
    with job_on(hosts, [*wide_model, *load]) as job, contextlib.ExitStack() as stack:
        job.wait_for(lambda: "over all 2 ranks" in job.log, "the layout")
        # All else on the machine moves to the other rank's core, which must still be the emptier.
        for _ in range(12):
            stack.enter_context(started(hosts.on("b", "sh", "-c", "while :; do :; done")))
        job.wait_for(lambda: f"{NAMES[1]} is slow" in job.log, "the warning")
        assert job.process.poll() is None and job.errors() == []
