"""The MTP layer's drafts have the log-probabilities that transformers' own MTP layer gives them.

A wrong drafter would still give the right text.
"""

import json

import pytest
import torch
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import dequantised, published_tensors, write_model, write_reference
from tests.support.command import BUILD, assert_refused, mpirun, tandem
from tests.support.families import V2_LITE, V3, V3_FP8
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    continue_ids,
    random_prompt,
    reference_model,
)
from tests.support.shapes import mtp_shapes

PROMPT = random_prompt(37)  # in three chunks
# With every expert chosen, rounding cannot tip a router's near ties.
FOR_THE_EMULATOR = V3 | {
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "num_hidden_layers": 1,
}


class Reference:
    def __init__(self, folder, config, tensors, dtype=torch.float32):
        self.target = reference_model(write_reference(folder, config, tensors), dtype)
        prefix = f"model.layers.{config['num_hidden_layers']}."
        own = dequantised(config, tensors, mtp_shapes(config))
        own = {name.removeprefix(prefix): weight for name, weight in own.items()}
        experts = range(config["n_routed_experts"])

        def stacked(part):
            return torch.stack([own.pop(f"mlp.experts.{i}.{part}_proj.weight") for i in experts])

        own["mlp.experts.gate_up_proj"] = torch.cat([stacked("gate"), stacked("up")], 1)
        own["mlp.experts.down_proj"] = stacked("down")
        state = {"post_norm.weight": own.pop("shared_head.norm.weight")}
        del own["embed_tokens.weight"], own["shared_head.head.weight"]
        for name, weight in own.items():
            outer = name.startswith(("enorm", "hnorm", "eh_proj"))
            state[name if outer else f"mtp_block.{name}"] = weight
        model = self.target.model
        kinds = type(model.layers[-1]), type(model.norm)
        self.layer = MtpLayer(model.config, *kinds, config["num_hidden_layers"] - 1)
        self.layer.load_state_dict(state)
        self.layer.to(dtype).eval()

    @torch.no_grad()
    def logprobs(self, text, drafts):
        """[draft, vocabulary], after `text` and the drafts before each."""
        model = self.target.model
        hidden = model(torch.tensor([text[:-1]])).last_hidden_state
        ids, rows = text[1:], []
        for draft in drafts:
            embedded = model.embed_tokens(torch.tensor([ids]))
            positions = torch.arange(1, len(ids) + 1)[None]
            mask = create_causal_mask(model.config, embedded, None, None, positions)
            turns = model.rotary_emb(embedded, positions)
            last = self.layer(embedded, hidden, turns, mask, positions, None)[:, -1:]
            rows.append(self.target.lm_head(last)[0, 0].float().log_softmax(-1))
            hidden, ids = torch.cat([hidden, last], 1), [*ids, draft]
        return torch.stack(rows)


def drafted_steps(folder, device, ranks, tokens):
    """For each step with drafts: the text so far, the drafts, and their log-probabilities."""
    driver = BUILD / "tests" / "bin" / "mtp_driver"
    if not driver.exists():
        pytest.skip("this build has no emulated NCCL")
    lines = mpirun("--oversubscribe", "-np", ranks, driver, folder, device, tokens, *PROMPT)
    text, steps, lengths = PROMPT, [], set()
    for drawn, drafts in map(json.loads, lines.output().splitlines()):
        text = text + drawn
        lengths.add(len(drawn))
        if drafts:
            ids, logprobs = zip(*drafts, strict=True)
            steps.append((text, list(ids), torch.tensor(logprobs)))
    assert 1 in lengths and len(lengths) > 2, "some drafts should be right, and some wrong"
    return steps


def largest_error(steps, reference):
    errors = [
        seen - reference.logprobs(text, ids)[range(len(ids)), ids] for text, ids, seen in steps
    ]
    return float(torch.cat(errors).abs().max())


@pytest.mark.parametrize("config", [V3, V3_FP8], ids=["bf16", "fp8"])
def test_draft_logits_match_transformers(tmp_path, config):
    tensors = published_tensors(config, mtp=True)
    folder = write_model(tmp_path / "published", config, tensors, dtype=None)
    reference = Reference(tmp_path / "reference", config, tensors)
    for ranks in (1, 3):
        assert largest_error(drafted_steps(folder, "cpu", ranks, 30), reference) <= EXACT_TOLERANCE


def test_draft_logits_match_on_emulated_cuda(tmp_path, emulator):
    config = FOR_THE_EMULATOR
    tensors = published_tensors(config, mtp=True)
    steps = drafted_steps(write_model(tmp_path, config, tensors, dtype=None), "cuda", 2, 24)
    exact = Reference(tmp_path / "exact", config, tensors)
    rounded = Reference(tmp_path / "rounded", config, tensors, torch.float16)
    losses = [exact.logprobs(text, ids) - rounded.logprobs(text, ids) for text, ids, _ in steps]
    assert largest_error(steps, exact) <= 2 * torch.cat(losses).abs().max() < 0.1


def test_every_layout_makes_the_same_drafts(tmp_path):
    folder = write_model(tmp_path, V3, published_tensors(V3, mtp=True), dtype=None)
    config = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
    options = [
        *FLOAT32,
        "--temperature",
        2,
        "--seed",
        1,
        "--speculative-config",
        json.dumps(config),
    ]

    def outcome(ranks, layout):
        answer = continue_ids(folder, PROMPT, 120, *options, ranks=ranks, layout=layout)
        return answer["token_ids"], answer["draft_tokens"], answer["accepted_draft_tokens"]

    alone = outcome(1, "")
    assert alone[2] > 20
    assert outcome(4, "-tp 2 -pp 2 --enable-expert-parallel") == alone
    assert outcome(2, "-tp 2 -dp 2 --enable-dp-attention") == alone


@pytest.mark.parametrize(("config", "cause"), [(V2_LITE, "names none"), (V3, "no MTP layer")])
def test_a_checkpoint_without_the_layer_is_refused(tmp_path, config, cause):
    result = tandem(
        "generate", write_model(tmp_path, config), "--prompt-ids", 1, "--speculate", "mtp"
    )
    assert_refused(result, cause, "--speculate ngram")
