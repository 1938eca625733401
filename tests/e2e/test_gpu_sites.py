"""What real clusters bring: old releases of NCCL, a site's settings, Slurm and integrated GPUs."""

import json

import pytest

from tests.support.checkpoints import small_config
from tests.support.command import BUILD, DEMO, EMULATED, run, tandem
from tests.support.demo import WHO, answer_to

pytestmark = pytest.mark.usefixtures("emulator")
NVTX_RECORDER = BUILD / "tests" / "lib" / "libnvtx_recorder.so"
QUESTION = [DEMO, "-p", WHO, "--max-tokens", 3]


def generate(*options, **launch):
    return tandem("generate", *QUESTION, *options, device="emulated", ranks=2, **launch)


@pytest.mark.parametrize(
    ("release", "level"),
    [("22005", None), ("22105", "INFO"), ("22105", "VERSION"), ("22809", "VERSION")],
)
def test_stdout_holds_only_the_answer(release, level):
    env = {"TANDEM_EMULATOR_NCCL": release} | ({"NCCL_DEBUG": level} if level else {})
    assert answer_to(WHO).startswith(generate("--json", env=env).json()["text"])


def test_a_version_level_in_the_sites_file_stays_off_stdout_too(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=VERSION\n")
    assert generate("--json", env={"HOME": str(tmp_path)}).json()["text"]


@pytest.mark.parametrize("place", ["NCCL_CONF_FILE", "home", "etc"])
def test_the_sites_interface_wins(hosts, tmp_path, place):
    hosts.connect("fast0", {"a": "10.78.0.1", "b": "10.78.0.2"})
    file = tmp_path / (".nccl.conf" if place == "home" else "nccl.conf")
    file.write_text("# The storage network is eth0.\nNCCL_SOCKET_IFNAME=fast0\n")
    settings = {
        "NCCL_CONF_FILE": ["env", f"NCCL_CONF_FILE={file}"],
        "home": ["env", f"HOME={tmp_path}"],
        # Each host's mounts are its own.
        "etc": [
            "sh",
            "-c",
            f'mount -t overlay -o lowerdir={tmp_path}:/etc none /etc && exec "$@"',
            "-",
        ],
    }[place]
    if run(hosts.on("a", *settings, "true")).status != 0:
        pytest.skip("this machine cannot lay a file over /etc")
    words = ["mpirun", "--allow-run-as-root", "-H", "a,b", *settings, EMULATED, "generate"]
    result = run(hosts.on("a", *words, *QUESTION, "-tp", 2, "--device", "cuda"), env=hosts.env)
    assert result.output() and "network interface: fast0\n" in result.stderr, result
    assert "NCCL uses Socket between hosts ([0]fast0)" in result.stderr, result


def test_gpus_that_slurm_hides_from_each_other():
    result = generate(env={"TANDEM_EMULATOR_CONFINED": "1"})
    (error,) = result.errors()
    assert all(text in error for text in ("--gpus-per-task", "--gpus-per-node", "--gpu-bind=none"))


def test_a_pipeline_that_cannot_send_fails_before_it_loads():
    result = generate(
        "--log-level", "debug", layout="-pp 2", env={"TANDEM_EMULATOR_NCCL_FAULT": "send-fails"}
    )
    assert "from one pipeline stage to the next" in result.errors()[0], result
    assert "of weights" not in result.stderr


def test_an_integrated_gpu_whose_memory_is_full_of_page_cache(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(small_config(head_dim=32)))
    words = [tmp_path, "--load-format", "dummy", "--prompt-ids", "1,2", "--max-tokens", 3, "--json"]
    result = tandem("generate", *words, device="emulated", env={"TANDEM_EMULATOR_INTEGRATED": "1"})
    assert result.json()["token_ids"] and "warning" not in result.stderr


def test_a_profiler_sees_steps_and_layers(tmp_path):
    if not NVTX_RECORDER.exists():
        pytest.skip("this toolkit has no NVTX headers")
    trace = tmp_path / "ranges"
    env = {"NVTX_INJECTION64_PATH": str(NVTX_RECORDER), "NVTX_RECORDING": str(trace)}
    tandem("generate", *QUESTION, device="emulated", env=env).output()
    stack, seen = [], set()
    for line in trace.read_text().splitlines():
        stack.append(line) if line else stack.pop()
        seen.add(tuple(stack))
    assert stack == []
    assert {("load",), ("step", "model.layers.1.mlp"), ("step", "LM head and sampling")} <= seen
    assert ("decode step", "capture", "model.layers.0.self_attn") in seen
