"""Two hosts, "a" and "b", on one machine: a network namespace and a core each, and one link."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.command import Words, run
from tests.support.delay_line import delay_line

ADDRESSES = {"a": "10.77.0.1", "b": "10.77.0.2"}
LINK = "eth0"

# Called as `enter HOST PROGRAM ARGUMENT...`. The mounts and the name are private to the process.
ENTER = """#!/bin/sh
case $1 in a) cpu={cpus[0]} ;; b) cpu={cpus[1]} ;; *) echo "no host $1" >&2; exit 255 ;; esac
exec {ip} netns exec "{prefix}-$1" unshare --uts --mount taskset -c "$cpu" sh -ec '
  mount --bind "$0" /etc/hosts; hostname "$1"; shift; exec "$@"' {folder}/hosts "$@"
"""

# mpirun's stand-in for ssh. Like ssh it starts in another folder, with a fresh environment.
AGENT = """#!/bin/sh
host=$1; shift; cd /
exec env -i PATH="$PATH" HOME="$HOME" {folder}/enter "$host" sh -c "$*"
"""

# Waits for its input to close, which happens even if its owner is killed.
JANITOR = """read -r _
for namespace in "$@"; do
  ip netns pids "$namespace" | xargs -r kill -KILL
  ip netns delete "$namespace"
done
rm -r "$0"
"""


class HostsUnavailable(Exception):
    """This machine, or this user, cannot make the hosts."""


@dataclass(frozen=True)
class Hosts:
    folder: Path
    prefix: str
    cpus: tuple[int, int]

    @property
    def env(self) -> dict[str, str]:
        """Lets mpirun reach the hosts, in Open MPI 4's and 5's spelling."""
        agent = str(self.folder / "agent")
        return {"OMPI_MCA_plm_rsh_agent": agent, "PRTE_MCA_plm_ssh_agent": agent}

    def on(self, host: str, *words: object) -> Words:
        """The command line that runs `words` on `host`."""
        return [self.folder / "enter", host, *words]

    def configure(self, host: str, line: str) -> None:
        """Runs an `ip` or `tc` command line in the host's namespace."""
        program, *words = line.split()
        run([program, "-n", f"{self.prefix}-{host}", *words]).output()

    def connect(self, interface: str, addresses: dict[str, str]) -> None:
        peer = f"peer name {interface} netns {self.prefix}-b"
        self.configure("a", f"ip link add {interface} type veth {peer}")
        self._bring_up(interface, addresses, "up")

    @contextlib.contextmanager
    def delayed_link(self, delay_s: float) -> Iterator[None]:
        """Joins the hosts for the block. Large frames spare the thread that carries them."""
        ends = {host: f"{self.prefix[-8:]}-{host}" for host in ADDRESSES}
        with delay_line((ends["a"], ends["b"]), delay_s):
            for host, end in ends.items():
                run(["ip", "link", "set", end, "netns", f"{self.prefix}-{host}"]).output()
                self.configure(host, f"ip link set {end} name {LINK} mtu 32000")
            self._bring_up(LINK, ADDRESSES, "up", "unknown")
            yield

    def _bring_up(self, interface: str, addresses: dict[str, str], *running: str) -> None:
        for host, address in addresses.items():
            self.configure(host, f"ip address add {address}/24 dev {interface}")
            self.configure(host, f"ip link set {interface} up")
        # The kernel takes up to a second to mark a new link as running.
        deadline = time.monotonic() + 10
        while any(self._read(host, interface, "operstate") not in running for host in addresses):
            if time.monotonic() > deadline:
                raise RuntimeError(f"{interface} did not come up")
            time.sleep(0.05)

    def limit_rate(self, rate: str) -> None:
        """`rate` is in tc's units, such as 1gbit. It adds no delay, and 3 kB may pass at once."""
        for host in ADDRESSES:
            bucket = f"tbf rate {rate} burst 3k limit 16m"
            self.configure(host, f"tc qdisc replace dev {LINK} root {bucket}")

    def bytes_sent(self, host: str, interface: str) -> int:
        return int(self._read(host, interface, "statistics/tx_bytes"))

    def _read(self, host: str, interface: str, file: str) -> str:
        return run(self.on(host, "cat", f"/sys/class/net/{interface}/{file}")).output().strip()

    def add_docker_bridge(self, host: str) -> None:
        """A docker0 at Docker's usual address, with a port so that it counts as running."""
        self.configure(host, "ip link add docker0 type bridge")
        self.configure(host, "ip link add port0 master docker0 type veth peer name port1")
        self.configure(host, "ip address add 172.17.0.1/16 dev docker0")
        for interface in ("docker0", "port0", "port1"):
            self.configure(host, f"ip link set {interface} up")


def _write_files(hosts: Hosts) -> None:
    names = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
    (hosts.folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
    values = {"folder": shlex.quote(str(hosts.folder)), "ip": shutil.which("ip")}
    for name, script in (("enter", ENTER), ("agent", AGENT)):
        file = hosts.folder / name
        file.write_text(script.format(cpus=hosts.cpus, prefix=hosts.prefix, **values))
        file.chmod(0o755)


def _one_cpu_each() -> tuple[int, int]:
    """Two CPUs that are not threads of one core, where there are such."""

    def siblings(cpu: int) -> str:
        file = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return file.read_text() if file.exists() else str(cpu)

    first, *others = sorted(os.sched_getaffinity(0))
    apart = [cpu for cpu in others if siblings(cpu) != siblings(first)]
    return first, [*apart, *others, first][0]


@contextlib.contextmanager
def two_hosts(*, docker: bool = False, delay_s: float = 0) -> Iterator[Hosts]:
    """With `docker`, each host's first interface is a docker0 that leads nowhere.

    `delay_s` is added to each way of the link, whose rate then cannot be limited.
    """
    if os.geteuid() != 0:
        raise HostsUnavailable("making network namespaces needs root")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise HostsUnavailable("making network namespaces needs ip and tc; install iproute2")

    prefix = f"tandem-{secrets.token_hex(4)}"
    hosts = Hosts(Path(tempfile.mkdtemp(prefix=prefix)), prefix, _one_cpu_each())
    namespaces = [f"{prefix}-{host}" for host in ADDRESSES]
    janitor = subprocess.Popen(
        ["sh", "-c", JANITOR, hosts.folder, *namespaces],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with janitor, contextlib.ExitStack() as links:
        _write_files(hosts)
        try:
            for host in ADDRESSES:
                run(["ip", "netns", "add", f"{prefix}-{host}"]).output()
                run(hosts.on(host, "ip", "link", "set", "lo", "up")).output()
                if docker:
                    hosts.add_docker_bridge(host)
            if delay_s:
                links.enter_context(hosts.delayed_link(delay_s))
            else:
                hosts.connect(LINK, ADDRESSES)
        except (OSError, RuntimeError) as error:
            raise HostsUnavailable(f"this machine refuses network namespaces: {error}") from error
        yield hosts
