"""Watches a command's output arrive."""

import os
import select
import subprocess
import time
from collections.abc import Iterator

from tests.support.command import TIMEOUT_S


def arrivals(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yields what each read of its stdout returns. Raises if the process fails or falls silent."""
    assert process.stdout and process.stderr
    stdout, stderr = process.stdout.fileno(), process.stderr.fileno()
    streams, log = [stdout, stderr], b""
    deadline = time.monotonic() + TIMEOUT_S
    while streams:
        ready, _, _ = select.select(streams, [], [], max(0, deadline - time.monotonic()))
        if not ready:
            raise TimeoutError(f"{process.args!r} did not finish:\n{log.decode(errors='replace')}")
        for stream in ready:
            data = os.read(stream, 1 << 16)
            if not data:
                streams.remove(stream)
            elif stream == stdout:
                yield data
            else:
                log += data
    if process.wait(TIMEOUT_S) != 0:
        raise RuntimeError(f"{process.args!r} failed:\n{log.decode(errors='replace')}")
