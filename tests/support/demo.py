"""What the demo model was taught."""

import json
from typing import Any

from tests.support.command import DEMO

DIALOGUES: list[dict[str, Any]] = [
    json.loads(line) for line in (DEMO / "dialogues.jsonl").read_text(encoding="utf-8").splitlines()
]
WHO = "Who are you?"
STORY = "Tell me a story."


def dialogue(opening: str, *, tools: bool = False) -> dict[str, Any]:
    """The longest one that opens so."""
    found = [d for d in DIALOGUES if d["messages"][0]["content"] == opening]
    return max((d for d in found if ("tools" in d) == tools), key=lambda d: len(d["messages"]))


def answer_to(question: str) -> str:
    return str(dialogue(question)["messages"][1]["content"])
