"""A job of several ranks treats its streams, signals and exit status as one process does."""

import contextlib
import json
import os
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.server.serving import descendants, wait_until
from tests.support.checkpoints import small_config, write_model
from tests.support.command import DEMO, MPIRUN_AS_ROOT, TANDEM, TIMEOUT_S, run, started
from tests.support.demo import WHO, answer_to

LAUNCHES = {
    "one rank": lambda words: words,
    "two ranks": lambda words: [*words, "-tp", 2],
    "mpirun": lambda words: ["mpirun", "-n", 2, "--oversubscribe", *words, "-tp", 2],
}
GENERATE = [TANDEM, "generate", DEMO, "-p", "Hi", "--json", "--device", "cpu"]


def batch(folder, lines=1, padding=0):
    body = {"prompt": [1], "max_tokens": 1}
    line = {"custom_id": "x" * padding, "url": "/v1/completions", "body": body}
    (folder / "in").write_text((json.dumps(line) + "\n") * lines)
    return [TANDEM, "batch", DEMO, "-i", folder / "in", "--device", "cpu"]


def in_shell(script, words):
    return ["bash", "-o", "pipefail", "-c", script, "bash", *words]


def shell(script, words):
    return run(in_shell(script, words), env=MPIRUN_AS_ROOT)


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("command", ["generate", "batch"])
def test_a_full_disk_is_an_error(tmp_path, launch, command):
    words = GENERATE if command == "generate" else batch(tmp_path)
    result = shell('"$@" >/dev/full', LAUNCHES[launch](words))
    (error,) = result.errors()
    assert result.status == 1 and "No space left" in error


@pytest.mark.parametrize("launch", LAUNCHES)
def test_output_keeps_its_place_in_a_file_that_others_write_to(tmp_path, launch):
    file = tmp_path / "out"
    script = f'{{ echo before; "$@"; echo after; }} >{shlex.quote(str(file))}'
    shell(script, LAUNCHES[launch](GENERATE)).output()
    before, answer, after = file.read_text().splitlines()
    assert (before, after) == ("before", "after") and json.loads(answer)["text"]


def test_a_script_between_mpirun_and_the_rank_keeps_its_output():
    result = run(LAUNCHES["mpirun"](in_shell('"$@" | wc -l', GENERATE)), env=MPIRUN_AS_ROOT)
    assert sorted(result.output().split()) == ["0", "1"]


@pytest.mark.parametrize("launch", ["one rank", "two ranks"])
def test_a_reader_that_leaves_ends_the_job_quietly(tmp_path, launch):
    words = [*batch(tmp_path, 2000, 2000), "--log-level", "warning"]
    result = shell('"$@" | head -1', LAUNCHES[launch](words))
    assert (result.status, result.stderr) == (128 + signal.SIGPIPE, "")
    assert json.loads(result.stdout)["error"] is None


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_slow_reader_holds_the_job_back_and_loses_nothing(tmp_path, launch):
    words = [*batch(tmp_path, 500, 20_000), "--max-num-seqs", 4, "--stall-timeout", 2]
    with started(LAUNCHES[launch](words), MPIRUN_AS_ROOT) as process:
        first = process.stdout.readline()
        time.sleep(3)
        assert position_in(tmp_path / "in", process.pid) < 2_000_000
        assert len([first, *process.stdout]) == 500 and process.wait(TIMEOUT_S) == 0


def position_in(file, job):
    for pid in [job, *descendants(job)]:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if descriptor.readlink() == file:
                    return int(Path(f"/proc/{pid}/fdinfo/{descriptor.name}").read_text().split()[1])
    raise LookupError("the job has read all its input")


def test_rank_0_on_another_host_loses_no_result_unseen(hosts, tmp_path):
    env = hosts.env | MPIRUN_AS_ROOT
    words = [*batch(tmp_path), "-tp", 2]
    ours = run(hosts.on("a", *in_shell('"$@" >/dev/full', [*words, "--hosts", "b:2"])), env=env)
    assert ours.status == 1 and "No space left" in ours.errors()[0], ours
    theirs = run(hosts.on("a", "mpirun", "-H", "b:2", "--bind-to", "none", *words), env=env)
    assert theirs.status == 2 and "name a file with -o" in theirs.errors()[0], theirs


@pytest.mark.parametrize("rank_0_on", ["a", "b"])
def test_streams_that_share_a_full_pipe_keep_their_order(hosts, rank_0_on):
    words = [TANDEM, "chat", DEMO, "--device", "cpu", "-tp", 2, "--hosts", f"{rank_0_on}:2"]
    script = '{ head -c 64K /dev/zero; "$@"; } 2>&1 | { sleep 3; cat; }'
    turns = f"{WHO}\n/clear\n".encode() * 5
    shown = run(hosts.on("a", *in_shell(script, words)), stdin=turns, env=hosts.env).output()
    assert shown.count(f"\n{answer_to(WHO)}\ntandem: prompt") == 5, shown.lstrip("\0")


@pytest.mark.parametrize(
    ("sent", "send"), [(signal.SIGINT, os.kill), (signal.SIGTERM, os.killpg), (9, os.kill)]
)
def test_a_signal_ends_every_rank_and_shows_in_the_status(tmp_path, sent, send):
    model = write_model(tmp_path, small_config(max_position_embeddings=131072))
    words = [TANDEM, "generate", model, "--prompt-ids", 1, "--ignore-eos", "--device", "cpu"]
    # As a script's background job, which inherits an ignored SIGINT.
    with started(in_shell('trap "" INT; exec "$@"', [*words, "-tp", 2])) as process:
        assert process.stdout.read(1)
        job = descendants(process.pid)
        send(process.pid, sent)
        process.communicate(timeout=TIMEOUT_S)
        assert process.returncode == -sent
        wait_until(lambda: not any(map(is_running, job)), "the ranks to end")


def is_running(pid):
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


def test_a_host_that_never_connects_back_is_not_waited_for(tmp_path):
    agent = tmp_path / "agent"
    agent.write_text(f"#!/bin/sh\necho $$ >{shlex.quote(str(tmp_path))}/pid\nexec sleep 600\n")
    agent.chmod(0o755)
    env = {"OMPI_MCA_plm_rsh_agent": str(agent), "PRTE_MCA_plm_ssh_agent": str(agent)}
    env |= {"OMPI_MCA_if_base_do_not_resolve": "1"}
    result = run([*GENERATE, "--hosts", "silent", "--stall-timeout", 5], env=env)
    assert result.status == 1 and "no rank in 5 s" in result.errors()[0], result
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), "ssh to end")


def test_the_hubs_settings_reach_other_hosts(hosts):
    names = ["HUGGING_FACE_HUB_TOKEN", "REQUESTS_CA_BUNDLE", "all_proxy", "VLLM_API_KEY"]
    words = [TANDEM, "chat", DEMO, "--device", "cpu", "--hosts", "b"]
    with started(hosts.on("a", *words), hosts.env | dict.fromkeys(names, "a b")) as process:
        assert b"on cpu" in process.stderr.readline() + process.stderr.readline()
        ranks = run(["ip", "netns", "pids", f"{hosts.prefix}-b"]).output().split()
        seen = b"".join(Path(f"/proc/{pid}/environ").read_bytes() for pid in ranks).split(b"\0")
        assert {f"{name}=a b".encode() for name in names} <= set(seen)
