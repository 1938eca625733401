"""What is asked of every engine."""

from benchmarks.report import Load

LOADS = {
    "decode": Load(1, 16, 48),
    "prefill": Load(1, 512, 1),
    "8": Load(8, 4, 16),
    "16": Load(16, 4, 12),
    "32": Load(32, 4, 8),
    "long": Load(1, 8192, 48),
}
USUAL = [name for name in LOADS if name != "long"]
OF_PEERS = ("decode", "prefill", "16")

Loads = dict[str, Load]
Figures = dict[str, float]


def headline(name: str, report: Figures) -> Figures:
    """What a load is run for, from a report with `tandem bench`'s keys."""
    if name == "prefill":
        return {"prefill_tok_s": report["prefill_tok_s"], "ttft_s": report["ttft_s"]}
    return {f"{name}_tok_s": report["decode_tok_s"]}
