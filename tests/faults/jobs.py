"""A job on two test hosts, and the things that can befall it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.server.serving import wait_until
from tests.support.command import (
    BUILD,
    EMULATED,
    MPIRUN_AS_ROOT,
    TANDEM,
    Environment,
    Words,
    run,
    started,
)
from tests.support.hosts import ADDRESSES, LINK, Hosts

SABOTEUR = BUILD / "tests" / "lib" / "libsaboteur.so"
NAMES = ("rank 0 on a", "rank 1 on b")


@dataclass
class Job:
    hosts: Hosts
    process: subprocess.Popen[bytes]
    written: list[bytes]

    @property
    def log(self) -> str:
        return b"".join(self.written).decode(errors="replace")

    def errors(self) -> list[str]:
        return [line for line in self.log.splitlines() if "tandem: error:" in line]

    def processes(self, hosts: Words = tuple(ADDRESSES)) -> list[int]:
        listings = [run(["ip", "netns", "pids", f"{self.hosts.prefix}-{host}"]) for host in hosts]
        return [int(pid) for listing in listings for pid in listing.output().split()]

    def pid_of(self, rank: int) -> int:
        for pid in self.processes():
            with contextlib.suppress(OSError):
                environment = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                if b"OMPI_COMM_WORLD_RANK=%d" % rank in environment:
                    return pid
        raise LookupError(f"rank {rank} is not running:\n{self.log}")

    def kill(self, rank: int) -> None:
        os.kill(self.pid_of(rank), signal.SIGKILL)

    def freeze(self, rank: int) -> None:
        os.kill(self.pid_of(rank), signal.SIGSTOP)

    def cut_link(self, rank: int) -> None:
        """Packets vanish, and neither end's interface says so."""
        for host in ADDRESSES:
            self.hosts.configure(host, f"tc qdisc replace dev {LINK} root pfifo limit 0")

    def hang_thread(self, rank: int) -> None:
        pid = self.pid_of(rank)
        names = Path(f"/proc/{pid}/task").glob("*/comm")
        (thread,) = [name.parent.name for name in names if name.read_text() == "tandem-engine\n"]
        assert ctypes.CDLL(None).tgkill(pid, int(thread), signal.SIGUSR2) == 0

    def trouble_gpu(self, rank: int, trouble: str) -> None:
        (self.hosts.folder / f"trouble{rank}").write_text(trouble)

    def hang_gpu(self, rank: int) -> None:
        self.trouble_gpu(rank, "hung")

    def hang_nccl(self, rank: int) -> None:
        self.trouble_gpu(rank, "nccl")

    def ends_within(self, seconds: float, *, fails: bool = True) -> None:
        """With no process left on either host."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None or self.processes():
            if time.monotonic() > deadline:
                left = run(["ps", "-o", "stat,args", *self.processes()]).stdout
                raise AssertionError(f"after {seconds} s these are left:\n{left}\n{self.log}")
            time.sleep(0.05)
        assert (self.process.returncode != 0) == fails

    def wait_for(self, condition, what: str) -> None:
        wait_until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), self.log


def preloading(sabotage: Environment) -> Words:
    """mpirun's options for the saboteur, which Open MPI's and UCX's memory hooks would go round."""
    settings = {"LD_PRELOAD": SABOTEUR, "OMPI_MCA_memory": "^patcher", "UCX_MEM_EVENTS": "no"}
    return [
        word for item in {**settings, **sabotage}.items() for word in ("-x", "{}={}".format(*item))
    ]


@contextlib.contextmanager
def job_on(
    hosts: Hosts,
    words: Words,
    sabotage: Environment | None = None,
    *,
    launch: str = "mpirun",
    gpu: Environment | None = None,
) -> Iterator[Job]:
    """Runs `tandem WORDS` with a rank on each host. Only plain mpirun takes the saboteur along.

    With `gpu`, which adds to the emulator's settings, the ranks have emulated GPUs.
    """
    if gpu is None:
        words = [TANDEM, *words, "--device", "cpu"]
    else:
        words = [EMULATED, *words, "--device", "cuda"]
        trouble = {"TANDEM_EMULATOR_TROUBLE": str(hosts.folder / "trouble")}
        sabotage = {"TANDEM_EMULATOR_QUEUE": "1024", **trouble, **gpu, **(sabotage or {})}
    if launch == "mpirun":
        words = ["mpirun", "-H", "a,b", *preloading(sabotage or {}), *words]
    else:
        words += ["--hosts", "a,b"]
    with started(hosts.on("a", *words), hosts.env | MPIRUN_AS_ROOT) as process:
        job = Job(hosts, process, [])
        assert process.stderr
        log = open(os.dup(process.stderr.fileno()), "rb")  # noqa: SIM115
        threading.Thread(target=job.written.extend, args=[log], daemon=True).start()
        yield job


def slow(call: str, rank: int, mark: Path) -> Environment:
    return {"SABOTAGE_CALL": call, "SABOTAGE_RANK": str(rank), "SABOTAGE_MARK": str(mark)}
