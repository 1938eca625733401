"""lm-evaluation-harness through the server, against its own transformers backend."""

import json
import re

import lm_eval
import pytest
from transformers import AutoTokenizer

from tests.server.serving import NAME, TEXT, serving
from tests.support.command import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3  # for each token

# Model-written.
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Berlin"], 0),
    ("Water freezes at", ["noon on Sundays", "zero degrees Celsius"], 1),
    ("A week has", ["nine days", "seven days", "twelve months"], 1),
    ("Bees make", ["honey", "glass", "électricité"], 0),
]


def task(folder, name, rows, **settings):
    file = folder / f"{name}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}}
    return {"task": name, "test_split": "test", **data, **settings}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    choices = [
        {"text": text, "choices": options, "label": right} for text, options, right in QUESTIONS
    ]
    # The second is longer than a window. transformers splits digits unlike the model's own file.
    texts = [(ROOT / "docs" / name).read_text() for name in ("speculation.md", "architecture.md")]
    pages = [{"text": re.sub(r"\d", "", text)} for text in texts]

    def run(backend, **arguments):
        tasks = [
            task(
                folder,
                "choice",
                choices,
                output_type="multiple_choice",
                doc_to_text="text",
                doc_to_choice="choices",
                doc_to_target="label",
            ),
            task(
                folder,
                "perplexity",
                pages,
                output_type="loglikelihood_rolling",
                doc_to_text="",
                doc_to_target="text",
            ),
        ]
        return lm_eval.simple_evaluate(backend, arguments, tasks, device="cpu", bootstrap_iters=0)

    return run


@pytest.fixture(scope="module")
def expected(evaluate):
    # Its API backends keep one token of the default 2,048 for the answer.
    return evaluate("hf", pretrained=MODEL, dtype="float32", max_length=2046)


@pytest.mark.parametrize(
    "tokenizer",
    [{"tokenizer": MODEL, "tokenizer_backend": "huggingface"}, {}],
    ids=["local", "remote"],
)
def test_scores_match(evaluate, expected, tokenizer):
    encode = AutoTokenizer.from_pretrained(MODEL).encode
    with serving("--dtype", "float32", model=MODEL) as server:
        found = evaluate("local-completions", model=NAME, base_url=server.url + TEXT, **tokenizer)
    worst = {}
    for name, samples in expected["samples"].items():
        for theirs, ours in zip(samples, found["samples"][name], strict=True):
            scores = zip(
                theirs["arguments"], theirs["filtered_resps"], ours["filtered_resps"], strict=True
            )
            for arguments, one, other in scores:
                if name == "choice":
                    assert one[1] == other[1], "whether it is the greedy continuation"
                    one, other = one[0], other[0]
                worst[name] = max(worst.get(name, 0), abs(one - other) / len(encode(arguments[-1])))
    print(f"\nthe largest difference for a token: {worst}")
    assert len(worst) == 2 and max(worst.values()) < TOLERANCE
