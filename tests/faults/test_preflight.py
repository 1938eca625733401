"""What the ranks check against each other before they load anything."""

import json
import re
import shutil

import pytest

from tests.faults.jobs import NAMES, preloading
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, EMULATED, MPIRUN_AS_ROOT, TANDEM, mpirun, run

ONE_TOKEN = ["--prompt-ids", 1, "--max-tokens", 1, "-tp", 2]
# Too large to be compared whole.
CONFIG = small_config(intermediate_size=8192)


@pytest.fixture
def copies(tmp_path):
    first = write_model(tmp_path / "first", CONFIG, files=3)
    return first, shutil.copytree(first, tmp_path / "second")


def on_each(hosts, first, second, env=None):
    words = ["mpirun", "-H", "a", "-n", 1, *first, ":", "-H", "b", "-n", 1, *second]
    return run(hosts.on("a", *words), env=hosts.env | MPIRUN_AS_ROOT | (env or {}))


def generate(model, *options, program=TANDEM):
    return [program, "generate", model, *ONE_TOKEN, *options]


def assert_refused(result, *words):
    assert result.status == 2, str(result)
    (error,) = result.errors()
    assert all(str(word) in error for word in words), error
    assert "loading weights" not in result.stderr


def test_paths_and_line_endings_may_differ(hosts, copies):
    config = copies[1] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=3), newline="\r\n")
    result = on_each(hosts, *map(generate, copies))
    assert result.output()
    assert "network interface: eth0" in result.stderr


def test_a_missing_shard_is_named_with_its_host(hosts, copies):
    shard = sorted(copies[1].glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(on_each(hosts, *map(generate, copies)), shard.name, NAMES[1], "missing")


def test_a_shard_of_another_revision_is_named_with_its_host(hosts, copies, tmp_path):
    tuned = {name: 1.1 * weight for name, weight in random_weights(CONFIG).items()}
    other = write_model(tmp_path / "other", CONFIG, tuned, files=3)
    shard = sorted(other.glob("*.safetensors"))[2]
    assert shard.stat().st_size == (copies[1] / shard.name).stat().st_size > 1 << 20
    shutil.copy(shard, copies[1])
    assert_refused(on_each(hosts, *map(generate, copies)), shard.name, *NAMES)


@pytest.mark.parametrize("tensor", ["0.post_attention_layernorm", "1.mlp.up_proj"])
def test_a_copy_that_differs_in_one_tensor_is_refused(hosts, copies, tensor):
    weights = random_weights(CONFIG)
    changed = weights[f"model.layers.{tensor}.weight"]
    changed[7 if changed.dim() == 1 else ...] *= 2
    write_model(copies[1], CONFIG, weights, files=3)
    assert_refused(on_each(hosts, *map(generate, copies)), ".safetensors", *NAMES)


def test_another_config_is_named(hosts, copies):
    (copies[1] / "config.json").write_text(json.dumps(CONFIG | {"rope_theta": 5}))
    assert_refused(on_each(hosts, *map(generate, copies)), "config.json", *NAMES)


def test_another_flag_is_shown_with_both_values(hosts):
    result = on_each(hosts, *(generate(DEMO, "--max-model-len", length) for length in (64, 96)))
    assert_refused(result, "--max-model-len", '"64" on ' + NAMES[0], '"96" on ' + NAMES[1])


def test_another_build_is_shown_with_both_ids(hosts, tmp_path):
    program = TANDEM.read_bytes()
    (own,) = set(re.findall(rb"source [0-9a-f]{12}", program))
    other = tmp_path / "tandem"
    other.write_bytes(program.replace(own, b"source 0123456789ab"))
    other.chmod(0o755)
    result = on_each(hosts, generate(DEMO), generate(DEMO, program=other))
    assert_refused(result, "build", own.decode(), "0123456789ab", NAMES[1])


@pytest.fixture
def on_gpu(emulator):
    return generate(DEMO, "--device", "cuda", program=EMULATED)


def test_another_nccl_is_shown_with_both_versions(hosts, on_gpu):
    first, second = (["-x", f"TANDEM_EMULATOR_NCCL={code}", *on_gpu] for code in (21805, 22703))
    assert_refused(on_each(hosts, first, second), "NCCL", "2.18.5", "2.27.3", NAMES[1])


def test_sockets_beside_infiniband_get_a_warning(hosts, on_gpu):
    # Each test host has mounts of its own.
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    script = f"mount -t tmpfs none /sys/class; mkdir -p {port}; "
    script += f'echo "4: ACTIVE" >{port}/state; exec "$@"'
    result = on_each(hosts, on_gpu, ["unshare", "--mount", "sh", "-ec", script, "sh", *on_gpu])
    assert result.output()
    assert "tandem: NCCL uses Socket between hosts" in result.stderr
    (warning,) = [line for line in result.stderr.splitlines() if "InfiniBand" in line]
    assert warning.startswith(f"tandem: warning: {NAMES[1]}: NCCL uses Socket")


def test_a_gpu_host_short_of_host_memory_is_named(hosts, on_gpu, tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 900000 kB\nMemAvailable: 102400 kB\n")
    script = f'mount --bind {tmp_path}/meminfo /proc/meminfo; exec "$@"'
    result = on_each(hosts, on_gpu, ["unshare", "--mount", "sh", "-ec", script, "sh", *on_gpu])
    assert_refused(result, NAMES[1], "512 MiB of host memory", "100 MiB")


def test_a_column_slice_is_read_in_large_ordered_windows(tmp_path):
    config = small_config(
        heads=(16, 2), hidden_size=1024, intermediate_size=16384, num_hidden_layers=1
    )
    model = write_model(tmp_path / "model", config)
    with (model / "model.safetensors").open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        offsets = json.loads(file.read(length))["model.layers.0.mlp.down_proj.weight"][
            "data_offsets"
        ]
    begin, end = (8 + length + offset for offset in offsets)

    trace_file = str(tmp_path / "trace")
    exports = preloading(
        {"SABOTAGE_CALL": "trace", "SABOTAGE_RANK": "1", "SABOTAGE_MARK": trace_file}
    )
    mpirun("-n", 2, "--oversubscribe", *exports, *generate(model, "--device", "cpu")).output()
    trace = [
        tuple(map(int, line.split())) for line in (tmp_path / "trace").read_text().splitlines()
    ]
    windows = [(at, size) for at, size in trace if begin <= at + size // 2 < end]
    assert windows == sorted(windows)
    assert all(4 << 20 <= size <= 16 << 20 for _, size in windows)
    assert sum(size for _, size in windows) == pytest.approx(end - begin, rel=0.01)
