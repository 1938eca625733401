"""deploy/haproxy.cfg, in front of two jobs under load."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.serving import TEXT, Server, events, free_port, wait_until
from tests.support.command import ROOT, TANDEM, started

HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")
CLIENTS = 8
BODY = {"prompt": [1] * 200, "max_tokens": 100, "ignore_eos": True}

pytestmark = pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")


class Fleet:
    def __init__(self, model, stack):
        self.model, self.stack = model, stack
        ports = [free_port() for _ in range(3)]
        self.replicas = [self.start(port) for port in ports[1:]]
        names = ("TANDEM_ADDRESS", "TANDEM_REPLICA_1", "TANDEM_REPLICA_2")
        env = {name: f"127.0.0.1:{port}" for name, port in zip(names, ports, strict=True)}
        words = [HAPROXY, "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        self.front = self.once_ready(stack.enter_context(started(words, env)), ports[0])
        self.answered, self.lost, self.cut = [], [], []

    @staticmethod
    def once_ready(process, port):
        server = Server(process, port)

        def ready():
            assert process.poll() is None, process.stderr.read()
            with contextlib.suppress(ConnectionError):
                return server.call("/ready")[0].status == 200

        wait_until(ready, "a server")
        return server

    def start(self, port):
        words = [TANDEM, "serve", self.model, "--port", port, "-tp", 2, "--device", "cpu"]
        return self.once_ready(self.stack.enter_context(started(words)), port)

    def visit(self, stream, done):
        while not done.is_set():
            with contextlib.closing(self.front.session()) as connection:
                connection.request("POST", TEXT, json.dumps(BODY | {"stream": stream}))
                response = connection.getresponse()
                try:
                    data = response.read()
                except http.client.IncompleteRead:
                    self.cut.append(stream)
                    continue
            if response.status == 200:
                last = events(data)[-1] if stream else json.loads(data)
                if last["choices"][0]["finish_reason"] == "length":
                    self.answered.append(stream)
                    continue
            self.lost.append(data)

    def wait_for_work_on(self, index):
        wait_until(lambda: self.replicas[index].metrics()["num_requests_running"] > 1, "requests")

    def wait_for_answers(self):
        wanted = len(self.answered) + 2 * CLIENTS
        wait_until(lambda: len(self.answered) >= wanted, "more answers")


@contextlib.contextmanager
def under_load(model):
    done = threading.Event()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        fleet = Fleet(model, stack)
        clients = [pool.submit(fleet.visit, number % 2 == 0, done) for number in range(CLIENTS)]
        try:
            yield fleet
            fleet.wait_for_answers()
        finally:
            done.set()
        for client in clients:
            client.result()


def test_a_rolling_restart_loses_no_request(roomy_model):
    with under_load(roomy_model) as fleet:
        for index in range(2):
            fleet.wait_for_work_on(index)
            old = fleet.replicas[index]
            old.process.terminate()
            assert old.process.wait(60) == 0
            fleet.replicas[index] = fleet.start(old.port)
            fleet.wait_for_work_on(index)
    assert fleet.lost == fleet.cut == []


def test_a_killed_replica_fails_only_the_streams_that_it_had_begun(roomy_model):
    with under_load(roomy_model) as fleet:
        fleet.wait_for_work_on(0)
        for rank in fleet.replicas[0].ranks():
            os.kill(rank, signal.SIGKILL)
        assert fleet.replicas[0].process.wait(60) == 1
    assert fleet.lost == [] and all(fleet.cut) and len(fleet.cut) <= CLIENTS // 2
