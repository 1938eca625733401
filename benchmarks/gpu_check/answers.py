"""Whether the engine's answers on the GPU are right."""

import functools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.families import REAL_WIDTHS, VOCABULARY, write_config
from benchmarks.gpu_check.session import Failed, Json, Row, Session
from tests.support.command import DEMO, Environment, id_list
from tests.support.demo import WHO, answer_to

# In log-probability. The random models' logits have a spread of 1, and that is how far a wrong
# answer is off. Rounding moves the worst of them by about a quarter of these bounds.
TOLERANCE = {"bfloat16": 0.1, "float16": 0.0125}
TOP = 20

# Given a prompt and a count, returns that many greedy steps, as in `generate --json`'s "logprobs".
Continuation = Callable[[list[int], int], list[Json]]


def step_error(step: Json, expected: Json) -> float:
    """Tokens that nearly tie may swap places, or fall off the list, at no more than their gap."""
    known = {entry["id"]: entry["logprob"] for entry in expected["top"]}
    least = expected["top"][-1]["logprob"]
    errors = [abs(step["logprob"] - expected["logprob"])]
    for entry, same_rank in zip(step["top"], expected["top"], strict=True):
        errors.append(abs(entry["logprob"] - same_rank["logprob"]))
    for entry in (step, *step["top"]):
        if entry["id"] in known:
            errors.append(abs(entry["logprob"] - known[entry["id"]]))
        else:
            errors.append(entry["logprob"] - least)
    return float(max(errors))


def largest_error(prompt: list[int], steps: list[Json], reference: Continuation) -> float:
    """Wherever the reference picks another token, it starts again from the tokens of `steps`."""
    errors: list[float] = []
    while len(errors) < len(steps):
        done, rest = steps[: len(errors)], steps[len(errors) :]
        expected = reference(prompt + [step["id"] for step in done], len(rest))
        for step, other in zip(rest, expected, strict=True):
            errors.append(step_error(step, other))
            if step["id"] != other["id"]:
                break
    return max(errors)


@dataclass(frozen=True)
class Case:
    """A random model on the GPU, against the CPU in float32 or against the GPU without graphs."""

    family: str
    dtype: str = "bfloat16"
    ranks: int = 1
    layout: str = ""  # flags; with none, the engine chooses
    against_eager: bool = False
    env: Environment | None = None
    drafts: str = ""  # their source; a draft model is the model itself
    long_prompt: bool = False  # in one step, of two micro-batches
    cache: str = "auto"  # its type, on both sides


def fixed_drafts(method: str, model: Path, count: int) -> list[str]:
    config: Json = {"method": method, "num_speculative_tokens": count, "adaptive": False}
    if method == "draft_model":
        config["model"] = str(model)
    return ["--speculative-config", json.dumps(config)]


def compare(session: Session, case: Case, name: str) -> Iterator[Row]:
    dtype, ranks, with_eager = case.dtype, case.ranks, case.against_eager
    on_gpu = ["--dtype", dtype, "-n", ranks, *case.layout.split()]
    # Against float32, rounding would tip a router's near ties, and another expert changes more
    # than any useful bound allows. The op suite checks the choosing, on exact inputs.
    model = write_config(session, case.family, every_expert=not with_eager)
    # The prompt takes more than one step, and the answer crosses into a new page.
    length, chunk, count = (30, 20, 4) if session.emulated else (300, 200, 24)
    if case.family == REAL_WIDTHS and not session.emulated:
        length, chunk, count = 2110, 2048, 4
    if case.long_prompt:
        length = chunk = 260 if session.emulated else 900
    if case.drafts:
        count = 12 if session.emulated else 48
        on_gpu += fixed_drafts(case.drafts, model, 3)
    prompt = random.Random(0).choices(range(VOCABULARY), k=length)

    def generate(
        ids: list[int], tokens: int, *options: object, device: str = "cuda", cache: str = case.cache
    ) -> Json:
        words = ["generate", model, "--load-format", "dummy", "--prompt-ids", id_list(ids)]
        words += ["--max-tokens", tokens, "--ignore-eos", "--temperature", 0, "--logprobs", TOP]
        words += ["--max-num-batched-tokens", chunk, "--kv-cache-dtype", cache, *options]
        return session.tandem(*words, device=device, env=case.env)

    def reference(ids: list[int], tokens: int, cache: str = case.cache) -> list[Json]:
        if with_eager:
            other = generate(ids, tokens, *on_gpu, "--enforce-eager")
        else:
            other = generate(ids, tokens, "--dtype", "float32", device="cpu", cache=cache)
        if other["graph_replays"]:
            raise Failed("the reference run replayed graphs")
        return list(other["logprobs"])

    answer = generate(prompt, count, *on_gpu)
    if (len(answer["logprobs"]), len(answer["ranks"])) != (count, ranks):
        raise Failed(f"got {len(answer['logprobs'])} tokens from {len(answer['ranks'])} ranks")
    if with_eager and not answer["graph_replays"]:
        raise Failed("no graph was replayed")
    if (
        case.drafts == "draft_model"
        and 2 * answer["accepted_draft_tokens"] <= answer["draft_tokens"]
    ):
        raise Failed("a model that drafted for itself was mostly wrong")
    if case.drafts == "mtp" and not answer["draft_tokens"]:
        raise Failed("no draft was verified")

    error, bound = largest_error(prompt, answer["logprobs"], reference), TOLERANCE[dtype]
    if case.cache == "fp8":
        # Rounding tips some values over to the next code, a whole step of FP8, so no bound for 16
        # bits holds. The GPU must be nearer to the CPU than the CPU is to itself without FP8.
        exact = functools.partial(reference, cache="auto")
        bound = round(largest_error(prompt, reference(prompt, count), exact), 4)
    gpus = len({rank["device_id"] for rank in answer["ranks"]})
    detail = f"log-probabilities differ by {error:.4f}, of {bound} allowed"
    detail += f"; {answer['graph_replays']} replays" if with_eager else ""
    detail += f"; on {gpus} GPU{'s' * (gpus > 1)}" if ranks > 1 else ""
    figures = {"error": error, "bound": bound, "gpus": gpus, "replays": answer["graph_replays"]}
    figures["layout"] = answer["layout"]
    yield Row(name, "ok" if error <= bound else "FAILED", detail, figures)


def demo_text(session: Session, name: str) -> Iterator[Row]:
    text = session.tandem("generate", DEMO, "-p", WHO, "--temperature", 0, "--max-tokens", 64)[
        "text"
    ]
    yield Row(name, "ok" if text == answer_to(WHO) else "FAILED", json.dumps(text), {"text": text})
