"""Runs the built programs as a user would, always with a time-out."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TANDEM_BUILD_DIR") or ROOT / "build").resolve()
TANDEM = BUILD / "bin" / "tandem"
EMULATED = BUILD / "bin" / "tandem-emulated"
DEMO = ROOT / "models" / "demo"
TIMEOUT_S = 120

# Plain mpirun needs these. `tandem -n` must work without them.
MPIRUN_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

Words = Sequence[object]
Environment = Mapping[str, str]


@dataclass(frozen=True)
class Result:
    command: str
    status: int
    stdout: str
    stderr: str

    def __str__(self) -> str:
        return f"{self.command}\nstatus {self.status}\nstdout: {self.stdout}\nstderr: {self.stderr}"

    def output(self) -> str:
        """What a successful command printed."""
        if self.status != 0:
            raise RuntimeError(str(self))
        return self.stdout

    def json(self) -> Any:
        return json.loads(self.output())

    def errors(self) -> list[str]:
        return [line for line in self.stderr.splitlines() if line.startswith("tandem: error:")]


@contextlib.contextmanager
def started(words: Words, env: Environment | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """A process with piped streams and no access to the hub, which ends with the block."""
    with subprocess.Popen(
        [str(word) for word in words],
        env={**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            # SIGTERM first: ranks have process groups of their own, and only mpirun knows them.
            for stop in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, stop)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)


def run(
    words: Words, *, stdin: bytes = b"", env: Environment | None = None, timeout: float = TIMEOUT_S
) -> Result:
    with started(words, env) as process:
        stdout, stderr = process.communicate(stdin, timeout)
    command = " ".join(map(str, words))
    # Strict for stdout, which must always be valid UTF-8.
    return Result(command, process.returncode, stdout.decode(), stderr.decode(errors="replace"))


def tandem(
    command: str,
    *words: object,
    ranks: int = 1,
    device: str = "cpu",
    layout: str | None = None,
    stdin: bytes = b"",
    env: Environment | None = None,
    timeout: float = TIMEOUT_S,
) -> Result:
    """A command that runs a model. `device` is "cpu", or "emulated" for CUDA on the emulator.

    `layout` is flags such as "-pp 2". By default all ranks share each layer; with "" the engine
    chooses.
    """
    program, kind = {"cpu": (TANDEM, "cpu"), "emulated": (EMULATED, "cuda")}[device]
    launch = ["-n", ranks] if ranks > 1 else []
    if layout is None:
        layout = f"-tp {ranks}" if ranks > 1 and "-tp" not in words else ""
    line = [program, command, *words, *layout.split(), "--device", kind, *launch]
    return run(line, stdin=stdin, env=env, timeout=timeout)


def mpirun(*words: object) -> Result:
    return run(["mpirun", *words], env=MPIRUN_AS_ROOT)


def open_mpi_version() -> int:
    return int(mpirun("--version").output().partition(")")[2].partition(".")[0])


def assert_refused(result: Result, *mentions: object, plain_mpirun: bool = False) -> None:
    assert (result.status, result.stdout, len(result.errors())) == (2, "", 1), result
    for mention in mentions:
        assert str(mention) in result.errors()[0], result
    if not plain_mpirun:
        assert "-----" not in result.stderr, f"mpirun's banner buries the message:\n{result}"


def id_list(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids))
