"""One round of the peers' figures, on Tandem's weights and cores."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.compare_hosts.loads import Figures, Loads, headline
from benchmarks.compare_hosts.measure import TIMEOUT_S
from benchmarks.compare_hosts.setups import Setup
from tests.support.command import ROOT, Words, run
from tests.support.hosts import ADDRESSES, LINK

RENDEZVOUS_PORT = 29500


def peer_command(name: str, *words: object) -> Words:
    return ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", f"benchmarks.peers.{name}", *words]


def _figures(words: Words, loads: Loads, env: dict[str, str] | None = None) -> Figures:
    sizes = [",".join(map(str, load)) for load in loads.values()]
    reports = run([*words, *sizes], env=env, timeout=TIMEOUT_S).json()
    pairs = zip(loads, reports, strict=True)
    return {key: value for pair in pairs for key, value in headline(*pair).items()}


def gguf_of(model: Path, scratch: Path, kind: str) -> Path:
    file = scratch / f"{kind}.gguf"
    if not file.exists():
        words = (
            peer_command("to_gguf", model, file)
            if kind == "BF16"
            else peer_command("llama_cpp_quantize", gguf_of(model, scratch, "BF16"), file, kind)
        )
        run(words, timeout=TIMEOUT_S).output()
        run(["sync", file], timeout=TIMEOUT_S).output()
    return file


def llama_cpp(
    setup: Setup, model: Path, scratch: Path, loads: Loads, kind: str = "BF16"
) -> Figures:
    """PyPI's package builds no RPC server, so this is on one host."""
    words = peer_command("llama_cpp_speed", gguf_of(model, scratch, kind))
    return _figures([*setup.prefix, *words], loads)


def transformers(setup: Setup, model: Path, loads: Loads) -> Figures:
    words = peer_command("transformers_speed", model)
    hosts = setup.hosts
    if hosts is None:
        return _figures([*setup.prefix, *words], loads)

    def rank_on(host: str) -> Figures:
        env = {
            "RANK": str(list(ADDRESSES).index(host)),
            "LOCAL_RANK": "0",
            "WORLD_SIZE": str(len(ADDRESSES)),
            "MASTER_ADDR": ADDRESSES["a"],
            "MASTER_PORT": str(RENDEZVOUS_PORT),
            "GLOO_SOCKET_IFNAME": LINK,
        }
        return _figures(hosts.on(host, *words), loads, env)

    with ThreadPoolExecutor() as pool:
        first, *_ = pool.map(rank_on, ADDRESSES)
    return first
