"""What is asked of every engine."""

from benchmarks.report import Load

LOADS = {
    "decode": Load(1, 16, 96),
    "prefill": Load(1, 512, 1),
    "8": Load(8, 8, 24),
    "16": Load(16, 8, 16),
    "32": Load(32, 4, 12),
    "long": Load(1, 8192, 48),
}
USUAL = [name for name in LOADS if name != "long"]

Figures = dict[str, float]


def headline(name: str, report: Figures) -> Figures:
    """What a load is run for, from a report with `tandem bench`'s keys."""
    if name == "prefill":
        return {"prefill_tok_s": report["prefill_tok_s"], "ttft_s": report["ttft_s"]}
    return {f"{name}_tok_s": report["decode_tok_s"]}
