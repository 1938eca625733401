"""Which CPUs and which GPU each local rank takes."""

import os
from pathlib import Path

import pytest

from tests.support.command import DEMO, EMULATED, TANDEM, mpirun, run, tandem
from tests.support.demo import WHO, answer_to

CPUS = sorted(os.sched_getaffinity(0))
REQUEST = ["generate", DEMO, "-p", WHO, "--json"]
ON_CPU = [TANDEM, *REQUEST, "--device", "cpu"]


def cores() -> int:
    folders = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology") for cpu in CPUS]
    return len({(folder / "thread_siblings_list").read_text() for folder in folders})


needs_two_cores = pytest.mark.skipif(
    cores() < 2 or len(CPUS) < os.cpu_count(), reason="needs two cores, and the use of all CPUs"
)


def of_each_rank(result, key):
    answer = result.json()
    assert answer["text"] == answer_to(WHO)
    return [rank[key] for rank in answer["ranks"]]


def emulated_gpus(result):
    """An emulated GPU's UUID begins with its number, as in GPU-00000003-..."""
    return [int(uuid.split("-")[1]) for uuid in of_each_rank(result, "device_id")]


@needs_two_cores
@pytest.mark.parametrize("ranks", [1, 2])
def test_mpiruns_default_binding_is_undone(ranks):
    result = mpirun("-np", ranks, *ON_CPU, "-tp", ranks)
    assert of_each_rank(result, "cpus") == [len(CPUS)] * ranks
    assert sum(of_each_rank(result, "threads")) <= len(CPUS), "local ranks share the CPUs"


@needs_two_cores
def test_binding_that_the_user_asked_for_is_kept():
    assert of_each_rank(mpirun("-np", 2, "--bind-to", "hwthread", *ON_CPU), "cpus") == [1, 1]
    assert of_each_rank(run(["taskset", "-c", CPUS[-1], *ON_CPU]), "threads") == [1]
    assert of_each_rank(run(["taskset", "-c", CPUS[-1], *ON_CPU, "-n", 2]), "cpus") == [1, 1]


def test_local_ranks_take_a_gpu_each(emulator):
    result = tandem(*REQUEST, ranks=2, device="emulated", env={"CUDA_VISIBLE_DEVICES": "5,2"})
    assert emulated_gpus(result) == [5, 2]


def test_a_rank_that_sees_one_gpu_uses_it(emulator):
    def rank(gpu):
        return ["-np", 1, "env", f"CUDA_VISIBLE_DEVICES={gpu}", EMULATED, *REQUEST, "-tp", 2]

    result = mpirun("--oversubscribe", *rank(3), ":", *rank(1))
    assert emulated_gpus(result) == [3, 1]


def test_an_old_driver_is_an_error_and_not_a_move_to_the_cpu(emulator):
    result = run([EMULATED, *REQUEST, "-n", 2], env={"TANDEM_EMULATOR_DRIVER": "11080"})
    assert (result.status != 0, result.stdout, len(result.errors())) == (True, "", 1), result
    assert "driver" in result.errors()[0]
