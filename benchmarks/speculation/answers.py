"""Decode speed with and without drafts, on model-written prompts."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.compare_hosts.measure import TIMEOUT_S
from benchmarks.compare_hosts.setups import Setup
from tests.support.command import Words, run

NOTICE = """The town library will close for repairs on the first Monday of March and will open \
again six weeks later. During that time, readers can return books to the box beside the post \
office, and no fines will be charged. The reading group will meet in the school hall on Thursday \
evenings, and the children's story hour will move to the garden room of the museum. Staff will \
answer the telephone on weekday mornings, and they can order any book from a neighbouring branch. \
When the work is finished, the building will have a new roof, a lift to the upper floor and twice \
as many desks for quiet study."""
QUOTING = (f"Repeat this text exactly:\n\n{NOTICE}",)
CHAT = (
    "Why is the sky blue?",
    "Give me some advice for my first day at a new job.",
    "Tell me a short story about a lighthouse.",
    "Write a Python function that merges two sorted lists, and explain it.",
)


@dataclass(frozen=True)
class Speeds:
    """In tokens a second."""

    plain: float
    changed: float
    note: str = ""


@dataclass(frozen=True)
class Answers:
    model: Path
    source: object  # as --speculate takes it
    tokens: int
    prompts: tuple[str, ...] = CHAT
    options: Words = ("--temperature", 0)

    def speeds(self, setup: Setup) -> Speeds:
        """Each answer is a command of its own, which starts with no measurements."""
        seconds = {"none": 0.0, self.source: 0.0}
        tokens = drafts = right = 0
        for index, prompt in enumerate(self.prompts):
            words = setup.tandem("generate", self.model, "-p", prompt, *self.options, "--json")
            words = [*words, "--max-tokens", self.tokens, "--seed", index]
            answers = {
                way: run([*words, "--speculate", way], env=setup.env, timeout=TIMEOUT_S).json()
                for way in list(seconds)[:: -1 if index % 2 else 1]
            }
            drafted = answers[self.source]
            if drafted["token_ids"] != answers["none"]["token_ids"]:
                raise RuntimeError(f"drafts changed the answer to: {prompt}")
            decoded = len(drafted["token_ids"]) - 1
            for way, answer in answers.items():
                seconds[way] += decoded / answer["timings"]["decode_tok_s"]
            tokens += decoded
            drafts += drafted["draft_tokens"]
            right += drafted["accepted_draft_tokens"]
        note = f"{tokens} tokens; {right} of {drafts} drafts right"
        return Speeds(tokens / seconds["none"], tokens / seconds[self.source], note)
