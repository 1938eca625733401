"""The items of the check, in stages. Within each, the most valuable come first."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.gpu_check import answers, families, op_suite, server, speed
from benchmarks.gpu_check.answers import Case
from benchmarks.gpu_check.session import Item, Session
from benchmarks.report import SHAPES

NAMES = ("correctness", "nccl", "speed", "sanitizer")
LITE = "DeepSeek-V2-Lite"
V3 = "DeepSeek-V3-FP8"
QWEN3_5 = "Qwen3.5-MoE"
EARLY = {"TANDEM_CUDA_EARLY_START": "1"}


@dataclass(frozen=True)
class Stage:
    name: str
    items: list[Item]


def _compared(session: Session, name: str, case: Case, limit_s: float = 45) -> Item:
    return Item(name, limit_s, partial(answers.compare, session, case))


def _correctness(session: Session) -> list[Item]:
    compared = partial(_compared, session)
    suite = partial(op_suite.op_suite, session)
    return [
        Item("demo model's text", 60, partial(answers.demo_text, session)),
        Item("op suite", 120, partial(suite, op_suite.OPS)),
        Item("offsets past 2^31", 60, partial(suite, op_suite.FAR_OFFSETS)),
        *(
            compared(f"{family} in {dtype} against the CPU", Case(family, dtype), 30)
            for family in families.FAMILIES
            for dtype in answers.TOLERANCE
        ),
        *(
            compared(f"{family} against the CPU", Case(family), 30)
            for family in (f"{LITE} as AWQ", "Qwen2 as GPTQ-int8", "Qwen3-MoE as NVFP4")
        ),
        *(
            compared(
                f"{family} with an FP8 cache against the CPU",
                Case(family, "float16", cache="fp8"),
                30,
            )
            for family in ("Qwen3", LITE)
        ),
        compared("graphs against eager", Case("Qwen2", against_eager=True), 30),
        compared(f"{LITE}, graphs against eager", Case(LITE, against_eager=True), 30),
        compared(
            "V3.2's indexer, graphs against eager", Case("DeepSeek-V3.2", against_eager=True), 30
        ),
        compared(f"{QWEN3_5}, MTP against the CPU", Case(QWEN3_5, drafts="mtp"), 30),
        compared("a draft model against the CPU", Case("Qwen2", drafts="draft_model"), 30),
        compared("MTP against the CPU", Case(V3, drafts="mtp"), 30),
        Item("server, many batch sizes", 60, partial(server.many_batch_sizes, session, 1)),
        compared("real widths against the CPU", Case(families.REAL_WIDTHS), 90),
        Item("tile edges", 120, partial(suite, op_suite.TILE_EDGES)),
        Item("op suite, early starts", 120, partial(suite, op_suite.OPS, env=EARLY)),
        compared("early starts against the CPU", Case("Qwen2", env=EARLY), 30),
    ]


def _nccl(session: Session) -> list[Item]:
    def on(ranks: int, name: str, family: str, layout: str) -> Item:
        case = Case(family, ranks=ranks, layout=layout)
        return _compared(session, f"{name} against the CPU", case)

    two = Case("Qwen2", ranks=2, layout="-tp 2")
    return [
        on(2, "NCCL on 2 ranks", "Qwen2", "-tp 2"),
        _compared(session, "graphs against eager, on 2 ranks", replace(two, against_eager=True)),
        _compared(
            session,
            "drafted steps against eager, on 2 ranks",
            replace(two, drafts="draft_model", against_eager=True),
        ),
        _compared(session, "micro-batches against the CPU", replace(two, long_prompt=True)),
        on(2, "-pp 2", "Qwen2", "-pp 2"),
        on(2, "the automatic layout", "Qwen2", ""),
        Item(
            "server on 2 ranks, many batch sizes", 90, partial(server.many_batch_sizes, session, 2)
        ),
        on(2, f"{V3} on 2 ranks", V3, "-tp 2"),
        on(2, f"{QWEN3_5} on 2 ranks", QWEN3_5, "-tp 2"),
        on(2, "expert parallelism", LITE, "-tp 2 --enable-expert-parallel"),
        on(2, "DP attention", LITE, "-tp 2 -dp 2 --enable-dp-attention"),
        Item("step times on 2 ranks", 45, partial(speed.step_times, session)),
        _compared(
            session, "stdout under NCCL_DEBUG=INFO", replace(two, env={"NCCL_DEBUG": "INFO"})
        ),
        on(3, "NCCL on 3 ranks", "Qwen2", "-tp 3"),
        on(4, "-tp 2 -pp 2", "Qwen2", "-tp 2 -pp 2"),
        on(4, "DP attention in pairs", LITE, "-tp 2 -dp 2 --enable-expert-parallel"),
    ]


def _speed(session: Session, shape: Path | None) -> list[Item]:
    small = families.write_config(session, "Qwen2")
    shape = shape or (small if session.emulated else SHAPES / "qwen2.5-7b")
    draft = small if session.emulated else SHAPES / "qwen2.5-0.5b"
    small_lite = families.write_config(session, LITE)
    lite = partial(
        speed.v2_lite, session, small_lite if session.emulated else SHAPES / "deepseek-v2-lite"
    )
    engine = partial(speed.engine, session, shape)
    qwen3_5 = partial(speed.engine, session, families.write_short_qwen3_5(session))
    first, *loads = speed.loads(session.emulated)
    return [
        Item("kernels", 120, partial(speed.kernels, session)),
        Item(first.name, 60, partial(engine, first)),
        Item(f"{first.name}, early starts", 60, partial(engine, first, env=EARLY)),
        Item(
            f"{first.name}, 4 bits",
            60,
            partial(speed.engine, session, families.write_as_awq(session, shape), first),
        ),
        *(Item(load.name, 60, partial(engine, load)) for load in loads),
        Item("drafted step", 90, partial(speed.drafted_step, session, shape, draft)),
        # Each run takes seconds to draw its weights, so batch 8 is left out.
        *(
            Item(f"{LITE} {load.name}", 60, partial(lite, load))
            for load in (first, *loads)
            if load.batch_size != 8
        ),
        *(
            Item(f"Qwen3.5 {load.name}", 60, partial(qwen3_5, load))
            for load in (first, *loads)
            if load.batch_size != 8
        ),
        Item(f"{first.name}, eager", 40, partial(engine, first, eager=True)),
        Item(
            f"{first.name}, plain kernels",
            40,
            partial(engine, first, env={"TANDEM_CUDA_KERNELS": "plain"}),
        ),
        Item("transformers", 90, partial(speed.transformers, session, shape)),
    ]


def _sanitizer(session: Session, program: str | None) -> list[Item]:
    program = program or (None if session.emulated else op_suite.find_sanitizer())
    return [
        Item(f"op suite under {tool}", 220, partial(op_suite.sanitized, session, program, tool))
        for tool in ("memcheck", "racecheck")
    ]


def all_stages(session: Session, shape: Path | None, sanitizer: str | None) -> list[Stage]:
    items = (
        _correctness(session),
        _nccl(session),
        _speed(session, shape),
        _sanitizer(session, sanitizer),
    )
    return [Stage(*stage) for stage in zip(NAMES, items, strict=True)]
