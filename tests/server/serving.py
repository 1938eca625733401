"""Starts `tandem serve` on a free loopback port, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support.command import DEMO, TANDEM, TIMEOUT_S, Environment, started

NAME = "demo"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_PORTS = iter(range(10_000 + os.getpid() % 1000 * 20, 32_768))  # apart for each pytest worker


def user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.005)


def free_port() -> int:
    """Below the ports that the kernel hands out, so no other test takes it during a restart."""
    while True:
        port = next(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def events(stream: bytes) -> list[Any]:
    """The JSON of each event of a stream that ended properly."""
    *data, done, rest = stream.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") for event in data)
    return [json.loads(event.removeprefix("data: ")) for event in data]


def named_events(stream: bytes) -> list[Any]:
    """The same for a protocol whose events are named after their types."""
    *blocks, rest = stream.decode().split("\n\n")
    found = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {e['type']}" for e in found]
    assert rest == ""
    return found


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int = 0
    log: list[str] = field(default_factory=list)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def session(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)

    def call(
        self, path: str, body: Any = None, *, method: str = "", **headers: str
    ) -> tuple[http.client.HTTPResponse, bytes]:
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        with contextlib.closing(self.session()) as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method or ("GET" if body is None else "POST"), path, body, named)
            response = connection.getresponse()
            return response, response.read()

    def json(self, path: str, body: Any = None, status: int = 200) -> Any:
        response, data = self.call(path, body)
        assert response.status == status, data
        assert response.headers["Content-Type"] == "application/json"
        return json.loads(data.decode())

    def connect(self, send: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_S)
        connection.sendall(send)
        return connection

    def begin(self, path: str, body: Any) -> socket.socket:
        """Sends a request, and leaves the answer unread."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        return self.connect(head.encode() + data)

    def metrics(self) -> dict[str, float]:
        """By name, with no prefix. The values of further labels follow, after colons."""
        found = {}
        text = self.call("/metrics")[1].decode()
        for name, labels, value in re.findall(r"^tandem:(\w+)\{(.*)\} (\S+)$", text, re.MULTILINE):
            others = [v for k, v in re.findall(r'(\w+)="(.*?)"', labels) if k != "model_name"]
            found[":".join([name, *others])] = float(value)
        return found

    def wait_for(self, **expected: float) -> dict[str, float]:
        seen: dict[str, float] = {}

        def reached() -> bool:
            seen.update(self.metrics())
            return all(seen[name] == value for name, value in expected.items())

        wait_until(reached, str(expected))
        return seen

    def wait_for_idle(self) -> dict[str, float]:
        return self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)

    def ranks(self) -> list[int]:
        """Process ids, by rank."""
        pid = self.process.pid
        by_rank = {}
        for child in descendants(pid):
            environment = Path(f"/proc/{child}/environ").read_bytes()
            if rank := re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", environment):
                by_rank[int(rank[1])] = child
        return [by_rank[rank] for rank in sorted(by_rank)] or [pid]

    def cpu_shares(self, seconds: float) -> list[float]:
        """The share of a core that each rank uses in the coming seconds."""
        before = {rank: cpu_seconds(rank) for rank in self.ranks()}
        time.sleep(seconds)
        return [(cpu_seconds(rank) - used) / seconds for rank, used in before.items()]


def descendants(pid: int) -> list[int]:
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return [found for child in children for found in (child, *descendants(child))]


def cpu_seconds(pid: int) -> float:
    """Of the threads that are alive."""
    threads = list(Path(f"/proc/{pid}/task").glob("*/schedstat"))
    assert threads, "this kernel has no schedstat"
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def serving(
    *options: object,
    model: object = DEMO,
    ranks: int = 2,
    split: str = "-tp",
    program: Path = TANDEM,
    device: str = "cpu",
    env: Environment | None = None,
) -> Iterator[Server]:
    words = [program, "serve", model, "--port", 0, "--served-model-name", NAME, *options]
    with started([*words, "-n", ranks, split, ranks, "--device", device], env) as process:
        server = Server(process)
        stdout, stderr = process.stdout, process.stderr
        assert stdout and stderr

        def copy_log(descriptor: int) -> None:
            with open(descriptor, errors="replace") as lines:
                for line in lines:
                    server.log.append(line)

        reader = threading.Thread(target=copy_log, args=[os.dup(stderr.fileno())], daemon=True)
        reader.start()
        url = stdout.readline().decode()
        if not url:
            reader.join(5)
            raise RuntimeError("the server did not start:\n" + "".join(server.log))
        server.port = int(url.removeprefix("http://127.0.0.1:"))
        yield server
