"""Two hosts, as network namespaces on this machine."""

import re
import shutil

import pytest

from tests.support.command import (
    DEMO,
    EMULATED,
    MPIRUN_AS_ROOT,
    TANDEM,
    id_list,
    open_mpi_version,
    run,
    started,
)
from tests.support.demo import STORY, WHO, answer_to
from tests.support.hosts import LINK
from tests.support.streaming import arrivals

either_launch = pytest.mark.parametrize("launch", ["mpirun", "--hosts"])


def generate(hosts, launch, *words, env=None):
    """The command line and the environment, for `run` or `started`."""
    words = [TANDEM, "generate", *words, "--device", "cpu", "-tp", 2]
    env = hosts.env | (env or {})
    if launch == "mpirun":
        return {"words": hosts.on("a", "mpirun", "-H", "a,b", *words), "env": env | MPIRUN_AS_ROOT}
    return {"words": hosts.on("a", *words, "--hosts", "a,b"), "env": env}


def interfaces(result):
    return re.findall(r"network interface: (\S+)", result.stderr)


@either_launch
def test_tokens_reach_a_pipe_one_by_one(hosts, launch, demo_tokenizer):
    tokens = [demo_tokenizer.decode(id) for id in demo_tokenizer.encode(answer_to(STORY))[:50]]
    assert len(tokens) == 50 and "\n" not in "".join(tokens)
    # On this link a token takes tens of milliseconds, however fast the machine is.
    hosts.limit_rate("500kbit")
    with started(**generate(hosts, launch, DEMO, "-p", STORY, "--max-tokens", 50)) as process:
        reads = [data.decode() for data in arrivals(process)]
    assert "".join(reads) == "".join(tokens) + "\n"
    # A busy reader may find two tokens waiting now and then. Any buffering gives very few reads.
    assert len(reads) >= 40, reads


@either_launch
def test_the_real_link_is_used_beside_docker0(docker_hosts, launch):
    options = ["-p", WHO, "--json", "--log-level", "debug"]
    result = run(**generate(docker_hosts, launch, DEMO, *options))
    assert result.json()["text"] == answer_to(WHO)
    assert [rank["host"] for rank in result.json()["ranks"]] == ["a", "b"]
    assert interfaces(result) == [LINK, LINK]


@pytest.mark.parametrize(
    ("launch", "variable"),
    [
        ("mpirun", "OMPI_MCA_btl_tcp_if_include"),
        ("--hosts", "OMPI_MCA_btl_tcp_if_include"),
        ("--hosts", "NCCL_SOCKET_IFNAME"),
    ],
)
def test_the_users_choice_of_interface_wins(docker_hosts, launch, variable):
    docker_hosts.connect("fast0", {"a": "10.78.0.1", "b": "10.78.0.2"})
    options = ["-p", STORY, "--log-level", "debug"]
    result = run(**generate(docker_hosts, launch, DEMO, *options, env={variable: "fast0"}))
    assert result.output() == answer_to(STORY) + "\n"
    assert interfaces(result) == ["fast0", "fast0"]
    assert docker_hosts.bytes_sent("b", "fast0") > 5 * docker_hosts.bytes_sent("b", LINK)


def test_int8_nearly_halves_the_bytes_between_hosts(hosts):
    sent = []
    for wire in ("auto", "int8"):
        before = hosts.bytes_sent("b", LINK)
        options = ["-p", STORY * 20, "--max-tokens", 1, "--wire-dtype", wire]
        run(**generate(hosts, "--hosts", DEMO, *options)).output()
        sent.append(hosts.bytes_sent("b", LINK) - before)
    assert 0.5 < sent[1] / sent[0] < 0.65, sent
    result = run(**generate(hosts, "--hosts", DEMO, "-p", WHO, "--wire-dtype", "int8"))
    assert result.output() == answer_to(WHO) + "\n"


@pytest.mark.parametrize("ranks", ["a,b", "a:2,b"])
def test_int8_between_emulated_gpus(hosts, emulator, ranks):
    """Three ranks pass the prompt's sums around a ring. Two send them in one hop."""
    words = [
        EMULATED,
        "generate",
        DEMO,
        "--prompt-ids",
        id_list(range(200)),
        "--max-tokens",
        1,
        "--json",
    ]
    words += ["--device", "cuda", "--hosts", ranks, "-pp", 1, "--temperature", 0, "--wire-dtype"]
    exact, narrow = (
        [
            step["logprob"]
            for step in run(hosts.on("a", *words, wire), env=hosts.env).json()["logprobs"]
        ]
        for wire in ("auto", "int8")
    )
    assert narrow != exact
    assert narrow == pytest.approx(exact, abs=0.1)


def test_hub_variables_reach_the_other_host(hosts, tmp_path):
    repository, commit = tmp_path / "hub" / "models--tandem--demo", "5e" * 20
    shutil.copytree(DEMO, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run(**generate(hosts, "--hosts", "tandem/demo", "-p", WHO, env=env))
    assert result.output() == answer_to(WHO) + "\n"


def test_an_unreachable_host_is_named(hosts):
    words = hosts.on("a", TANDEM, "generate", DEMO, "-p", WHO, "--hosts", "a,nowhere")
    result = run(words, env=hosts.env)
    assert result.status != 0 and "nowhere" in result.stderr, result
    if open_mpi_version() < 5:
        assert result.stdout == "", result
    else:  # whose mpirun prints its own notice there
        assert result.stdout.startswith("-----") and "nowhere" in result.stdout, result
