"""Decode speed with and without --speculate ngram, on a trained model, greedily. A host is a
network namespace with one core, so this needs root. The prompts are model-written.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.compare_hosts.setups import ONE_HOST, Setup, across, linked_hosts, on_cores
from benchmarks.compare_hosts.table import spread
from benchmarks.report import RESULTS, print_table, save
from tests.support.command import run
from tests.support.hosts import HostsUnavailable

NOTICE = """The town library will close for repairs on the first Monday of March and will open \
again six weeks later. During that time, readers can return books to the box beside the post \
office, and no fines will be charged. The reading group will meet in the school hall on Thursday \
evenings, and the children's story hour will move to the garden room of the museum. Staff will \
answer the telephone on weekday mornings, and they can order any book from a neighbouring branch. \
When the work is finished, the building will have a new roof, a lift to the upper floor and twice \
as many desks for quiet study."""
TASKS = {
    "Quoting": [f"Repeat this text exactly:\n\n{NOTICE}"],
    "Editing": [f"Correct the spelling in this text:\n\n{NOTICE.replace('library', 'libary')}"],
    "Chat": [
        "Why is the sky blue?",
        "Give me some advice for my first day at a new job.",
        "Tell me a short story about a lighthouse.",
    ],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run speculation", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    add("--link", default="100mbit", help="a rate, or a delay each way such as 1ms")
    add("--rounds", type=int, default=5)
    add("--output", type=Path, default=RESULTS / "speculation.json")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def measure(setup: Setup, model: str, prompts: list[str]) -> dict[str, float]:
    sums = dict.fromkeys(["tokens", "none", "ngram", "draft_tokens", "accepted_draft_tokens"], 0.0)
    for prompt in prompts:
        words = setup.tandem("generate", model, "-p", prompt, "--temperature", 0, "--json")
        answers = {
            way: run([*words, "--max-tokens", 160, "--speculate", way], env=setup.env).json()
            for way in ("none", "ngram")
        }
        if answers["ngram"]["token_ids"] != answers["none"]["token_ids"]:
            raise RuntimeError(f"drafts changed the answer to: {prompt}")
        decoded = len(answers["none"]["token_ids"]) - 1
        sums["tokens"] += decoded
        for way, answer in answers.items():
            sums[way] += decoded / answer["timings"]["decode_tok_s"]
        for key in ("draft_tokens", "accepted_draft_tokens"):
            sums[key] += answers["ngram"][key]
    return sums


def main() -> None:
    options = parse_arguments()
    results = {}
    table = [["Task", "On", "Tokens", "Drafts right", "Tokens a second", "With drafts", "Gain"]]
    with linked_hosts(options.link) as hosts:
        setups = [on_cores(ONE_HOST, hosts.cpus[0]), across(hosts, options.link, "-tp 2")]
        fetch = setups[0].tandem("generate", options.model, "-p", "Hi", "--max-tokens", 1)
        run(fetch, env={"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}).output()
        for task, prompts in TASKS.items():
            for setup in setups:
                print(f"{task} on {setup.name}", file=sys.stderr)
                runs = [measure(setup, options.model, prompts) for _ in range(options.rounds)]
                results[f"{task} on {setup.name}"] = runs
                drafts = "{accepted_draft_tokens:.0f} of {draft_tokens:.0f}".format(**runs[0])
                speeds = [[one["tokens"] / one[way] for one in runs] for way in ("none", "ngram")]
                gains = [one["none"] / one["ngram"] for one in runs]
                cells = [f"{runs[0]['tokens']:.0f}", drafts, *map(spread, [*speeds, gains])]
                table.append([task, setup.name, *cells])
    print_table(table)
    save(options.output, {"model": options.model, "runs": results})


if __name__ == "__main__":
    try:
        main()
    except (HostsUnavailable, OSError, RuntimeError) as error:
        sys.exit(f"speculation: {error}")
