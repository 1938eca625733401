"""A Hugging Face hub on loopback, and a way to run locate_driver against it."""

import hashlib
import json
import ssl
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tests.support.command import BUILD

DRIVER = BUILD / "tests/bin/locate_driver"
MODEL = "acme/tiny"
COMMIT = "c0" * 20
WEIGHTS = "model.safetensors"


def etag_of(name: str, data: bytes) -> str:
    if name.endswith(".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Request:
    method: str
    name: str
    at_storage: bool
    headers: dict[str, str]


class Handler(BaseHTTPRequestHandler):
    """Answers as huggingface.co does: weights redirect to storage, small files within the hub."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

    def reply(self, status: int, headers: dict[str, str] | None = None, body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_file(self, data: bytes, headers: dict[str, str], limit: int | None = None) -> None:
        """Honours Range. With `limit`, the connection closes after that many bytes."""
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        headers = {**headers, "Content-Length": str(len(data) - start)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206 if start else 200, headers, data[start:][:limit])
        self.close_connection = limit is not None

    def answer_api(self) -> None:
        hub = self.server.hub
        files = hub.commits[hub.refs["main"]]
        listing: object = {"id": MODEL, "sha": hub.refs["main"]} | {
            "siblings": [{"rfilename": name} for name in files]
        }
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": etag_of(name, data)}
                for name, data in files.items()
            ]
        self.reply(200, body=json.dumps(listing).encode())

    def do_GET(self) -> None:
        hub = self.server.hub
        if self.path.startswith("/api/"):
            return self.answer_api()
        _, owner, repo, route, revision, name = map(unquote, self.path.split("/", 5))
        at_storage = self.server is hub.storage
        hub.requests.append(Request(self.command, name, at_storage, dict(self.headers)))
        fault = hub.faults.get((self.command, name))
        if fault and (route != "resolve" or self.command == "HEAD"):
            return fault.pop(0)(self)

        commit = hub.refs.get(revision, revision)
        if f"{owner}/{repo}" != MODEL:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.token and not at_storage and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

        data = hub.commits[commit][name]
        etag = f'"{etag_of(name, data)}"'
        if route != "resolve":
            return self.send_file(data, {"ETag": f"W/{etag}", "X-Repo-Commit": commit})
        location = f"/{MODEL}/content/{commit}/{quote(name)}"
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag}
        if name.endswith(".safetensors"):
            headers |= {"X-Linked-Size": str(len(data)), "Location": hub.storage.url + location}
            return self.reply(302, headers, b"Found")
        return self.reply(307, headers | {"Location": location}, b"Moved")

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    def __init__(self, hub: "Hub", tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a client may hang up at any time
            super().handle_error(request, client_address)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()


Fault = Callable[[Handler], None]


@dataclass
class Hub:
    home: Path
    files: dict[str, bytes]
    token: str = ""  # if set, the model is gated
    requests: list[Request] = field(default_factory=list)
    # By method and file: each answers one request in place of the hub.
    faults: dict[tuple[str, str], list[Fault]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.commits = {COMMIT: self.files}
        self.refs = {"main": COMMIT}
        self.front = Server(self)
        self.storage = Server(self)
        self.cache = self.home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--acme--tiny"
        self.snapshot = self.repo / "snapshots" / COMMIT

    def environment(self, **variables: str) -> dict[str, str]:
        """Nothing is inherited, so no test can reach a real hub, proxy, token or cache."""
        return {"HOME": str(self.home), "HF_ENDPOINT": self.front.url, **variables}

    def start(self, *arguments: str, **variables: str) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [DRIVER, *(arguments or [MODEL])],
            env=self.environment(**variables),
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def locate(self, *arguments: str, **variables: str) -> "Outcome":
        return Outcome.of(self.start(*arguments, **variables))

    def python(self, code: str, **variables: str) -> str:
        program = f"import huggingface_hub as hf; MODEL = {MODEL!r}; {code}"
        environment = self.environment(HF_HUB_DISABLE_TELEMETRY="1", **variables)
        return subprocess.check_output(
            [sys.executable, "-c", program], env=environment, text=True, timeout=120
        ).strip()

    def transfers(self, name: str) -> list[Request]:
        return [r for r in self.requests if r.method == "GET" and r.name == name and r.at_storage]


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @staticmethod
    def of(process: "subprocess.Popen[str]") -> "Outcome":
        try:
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
        return Outcome(process.returncode, stdout, stderr)

    def folder(self) -> Path:
        assert self.status == 0, self.stderr
        return Path(self.stdout.splitlines()[0])

    def files(self) -> dict[str, bytes]:
        folder = self.folder()
        paths = [path for path in folder.rglob("*") if not path.is_dir()]
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def assert_fails(self, status: int, *parts: str) -> None:
        assert self.status == status, self.stderr
        message = self.stderr.splitlines()[-1]
        assert all(part in message for part in ("error: ", "; ", *parts)), message
