"""Where an engine runs: on test hosts made here, or on those of a host file."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.command import TANDEM, Words
from tests.support.hosts import Hosts, HostsUnavailable, two_hosts

ONE_HOST = "1 host"
TWO_THREADS = "1 host, 2 threads"
APART = "2 programs apart"
LINK_FORM = re.compile(r"[\d.]+(ms|[kmg]bit)")


@dataclass(frozen=True)
class Setup:
    name: str
    prefix: Words = ()  # of a command that runs on the first host
    flags: Words = ()
    env: dict[str, str] = field(default_factory=dict)
    cpus: tuple[int, ...] = ()  # on this machine; none for real hosts
    hosts: Hosts | None = None  # where it spans two test hosts

    def tandem(self, command: str, *words: object) -> Words:
        return [*self.prefix, TANDEM, command, *words, *self.flags]


def on_cores(name: str, *cpus: int) -> Setup:
    return Setup(name, ["taskset", "-c", ",".join(map(str, cpus))], ["--device", "cpu"], cpus=cpus)


@contextlib.contextmanager
def linked_hosts(link: str) -> Iterator[Hosts]:
    """`link` is a rate in tc's units, such as 1gbit, or a delay each way, such as 1ms."""
    delayed = link.endswith("ms")
    with two_hosts(delay_s=float(link[:-2]) / 1000 if delayed else 0) as hosts:
        if hosts.cpus[0] == hosts.cpus[1]:
            raise HostsUnavailable("two hosts need two cores")
        if not delayed:
            hosts.limit_rate(link)
        yield hosts


def across(hosts: Hosts, link: str, layout: str) -> Setup:
    flags = ["--device", "cpu", "--hosts", "a,b", *layout.split()]
    return Setup(f"2 hosts, {link}", hosts.on("a"), flags, hosts.env, hosts.cpus, hosts)


def real_setups(hostfile: Path, layout: str, scratch: Path) -> list[Setup]:
    """The file's first host, and all of them."""
    lines = hostfile.read_text(encoding="utf-8-sig").splitlines()
    entries = [entry for line in lines if (entry := line.partition("#")[0].strip())]
    if len(entries) < 2:
        raise RuntimeError(f"{hostfile} lists fewer than two hosts; give one on each line")
    first = scratch / "first-host"
    first.write_text(entries[0] + "\n")
    return [
        Setup(ONE_HOST, flags=["--hostfile", first]),
        Setup(f"{len(entries)} hosts", flags=["--hostfile", hostfile.resolve(), *layout.split()]),
    ]
