"""The card's limits, and how near the kernels, the engine and transformers come to them."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.gpu_check.answers import fixed_drafts
from benchmarks.gpu_check.families import write_config
from benchmarks.gpu_check.session import (
    Failed,
    Json,
    Row,
    Session,
    Skipped,
    json_lines,
    require_success,
)
from benchmarks.gpu_check.work import has_experts, prefill_flops
from benchmarks.report import read_config
from tests.support.command import Environment, id_list

PEER = Path(__file__).with_name("transformers_speed.py")
PEER_UNAVAILABLE = 3
V2_LITE_CARD_BYTES = 38e9  # its weights take 31.4 GB
# Of Qwen2.5-7B at -tp 2.
COLLECTIVES_A_STEP = 58
STEP_BYTES = 7.07e9


class Load(report.Load):
    """An output of one token measures prefill."""

    @property
    def name(self) -> str:
        if self.output_len == 1:
            return f"prefill, {self.input_len} tokens"
        return f"decode, batch {self.batch_size}"

    @property
    def rate_key(self) -> str:
        return "prefill_tok_s" if self.output_len == 1 else "decode_tok_s"


def loads(emulated: bool) -> list[Load]:
    if emulated:
        return [Load(1, 2, 3), Load(8, 2, 3), Load(64, 1, 3), Load(1, 24, 1)]
    return [Load(1, 128, 128), Load(8, 128, 128), Load(64, 128, 128), Load(1, 2048, 1)]


def kernels(session: Session, name: str) -> Iterator[Row]:
    result = session.run([session.program("kernel_limits"), *["--small"] * session.emulated])
    for figures in json_lines(result):
        if "card" in figures:
            session.card = figures
            copy, matrix = figures["copy_bytes_s"], figures["matrix_flops_s"]
            yield Row("copy bandwidth", "measured", f"{copy / 1e9:.4g} GB/s", {"bytes_s": copy})
            yield Row(
                "matrix rate", "measured", f"{matrix / 1e12:.4g} TFLOP/s", {"flops_s": matrix}
            )
            continue
        seconds, rows = figures["seconds"], figures["rows"]
        least, limit = max((figures["memory_s"], "bandwidth"), (figures["matrix_s"], "matrix rate"))
        yield Row(
            f"{figures['kernel']}, {rows} row{'s' * (rows > 1)}",
            "measured",
            f"{seconds * 1e6:.1f} us, {least / seconds:.0%} of the {limit}",
            figures | {"share": least / seconds},
        )
    require_success(result)
    yield marks_cost(session, json_lines(result))


def marks_cost(session: Session, lines: list[Json]) -> Row:
    """Against a step that only reads its weights, which overstates the share."""
    bare, marked = (it["seconds"] for it in lines if "all-reduce's" in it.get("kernel", ""))
    share = COLLECTIVES_A_STEP * (marked - bare) * session.card["copy_bytes_s"] / STEP_BYTES
    detail = f"{(marked - bare) * 1e6:.2f} us a collective, {share:.2%} of a 7B step at -tp 2"
    return Row("cost of timing", "measured", detail, {"seconds": marked - bare, "share": share})


def step_times(session: Session, name: str) -> Iterator[Row]:
    """The GPU's own clock must agree with the host's."""
    words: list[object] = ["bench", write_config(session, "Qwen2"), "--load-format", "dummy"]
    words += ["--input-len", 2, "--output-len", 8 if session.emulated else 64, "--repeat", 1]
    bench = session.tandem(*words, "-tp", 2)
    parts = {part: bench[f"step_{part}_s"] for part in ("compute", "network", "waiting")}
    share = sum(parts.values()) * bench["decode_tok_s"]
    sound = parts["compute"] > 0 and parts["network"] > 0 and 0.25 < share < 2
    detail = ", ".join(f"{part} {seconds * 1e3:.3f} ms" for part, seconds in parts.items())
    detail += f": {share:.0%} of a step by the host's clock"
    yield Row(name, "ok" if sound else "FAILED", detail, parts | {"share": share})


def engine(
    session: Session,
    shape: Path,
    load: Load,
    name: str,
    *,
    eager: bool = False,
    env: Environment | None = None,
) -> Iterator[Row]:
    words: list[object] = ["bench", shape, "--load-format", "dummy", "--dtype", "bfloat16"]
    words += ["--batch-size", load.batch_size, "--input-len", load.input_len]
    words += ["--output-len", load.output_len, "--repeat", 1 if session.emulated else 3]
    words += ["--max-model-len", 2 * (load.input_len + load.output_len)]
    bench = session.tandem(*words, *["--enforce-eager"] * eager, env=env)

    config, rate = read_config(shape), bench[load.rate_key]
    detail, figures = f"{rate:.1f} tokens/s", {"tok_s": rate, "bench": bench}
    if session.card and load.output_len == 1:
        flops_s = prefill_flops(config, load.input_len) * rate / load.input_len
        figures["share"] = flops_s / session.card["matrix_flops_s"]
        detail += f", {figures['share']:.0%} of the matrix rate"
    elif session.card and (load.batch_size == 1 or not has_experts(config)):
        # Which experts a larger batch reads is not known.
        bytes_s = bench["ranks"][0]["decode_bytes"] * rate / load.batch_size
        figures["share"] = bytes_s / session.card["copy_bytes_s"]
        detail += f", weights read at {figures['share']:.0%} of the bandwidth"
    yield Row(name, "measured", detail, figures)


def drafted_step(session: Session, shape: Path, draft: Path, name: str) -> Iterator[Row]:
    """Against a plain step. Random weights cannot say how often drafts would be right."""
    context, tokens = (4, 8) if session.emulated else (8192, 256)
    words: list[object] = ["generate", shape, "--load-format", "dummy", "--dtype", "bfloat16"]
    words += ["--prompt-ids", id_list(range(context)), "--max-tokens", tokens, "--ignore-eos"]
    words += ["--temperature", 0, "--max-model-len", 2 * (context + tokens)]

    def seconds(*options: object) -> float:
        answer = session.tandem(*words, *options)
        steps = tokens - 1 - answer["accepted_draft_tokens"]
        return float((tokens - 1) / answer["timings"]["decode_tok_s"] / steps)

    plain, drafted = seconds(), seconds(*fixed_drafts("draft_model", draft, 3))
    detail = f"{drafted * 1e3:.2f} ms with 3 drafts after {context} tokens, "
    detail += f"{drafted / plain:.2f} times a plain step"
    yield Row(name, "measured", detail, {"seconds": drafted, "plain_seconds": plain})


def v2_lite(session: Session, shape: Path, load: Load, name: str) -> Iterator[Row]:
    if not session.emulated and session.card.get("memory_bytes", math.inf) < V2_LITE_CARD_BYTES:
        raise Skipped("needs a card of 40 GB")
    yield from engine(session, shape, load, name)


def transformers(session: Session, shape: Path, name: str) -> Iterator[Row]:
    all_loads = loads(session.emulated)
    triples = [f"{load.batch_size},{load.input_len},{load.output_len}" for load in all_loads]
    device = "cpu" if session.emulated else "cuda"
    result = session.run([sys.executable, PEER, shape, device, *triples])
    if result.status == PEER_UNAVAILABLE:
        raise Skipped(result.stdout.strip())
    for load, figures in zip(all_loads, json_lines(result), strict=False):
        detail = f"{figures['tok_s']:.1f} tokens/s, version {figures['version']} on {device}"
        yield Row(f"{name}: {load.name}", "measured", detail, figures)
    try:
        require_success(result)
    except Failed as failure:  # no fault of Tandem's
        raise Skipped(f"transformers failed: {failure}") from None
