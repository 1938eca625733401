"""The MTP layer's drafts have the log-probabilities that transformers' own MTP layer gives them.

A wrong drafter would still give the right text.
"""

import json

import pytest
import torch
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import (
    dequantised,
    published_tensors,
    write_model,
    write_published,
    write_reference,
)
from tests.support.command import BUILD, assert_refused, mpirun, tandem
from tests.support.families import QWEN3_5, QWEN3_5_MOE, V2_LITE, V3, V3_2, V3_FP8
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    continue_ids,
    random_prompt,
    reference_model,
)
from tests.support.shapes import expert_count, is_recurrent, mtp_shapes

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


# From the names of Qwen's layer to those of DeepSeek's.
AS_IN_V3 = {
    "mtp.layers.0.": "",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.fc": "eh_proj",
    "mtp.norm": "shared_head.norm",
}


class Reference:
    def __init__(self, folder, config, tensors, dtype=torch.float32):
        self.target = reference_model(write_reference(folder, config, tensors), dtype)
        self.recurrent = is_recurrent(config)
        own = dequantised(config, tensors, mtp_shapes(config))
        for theirs, ours in (
            AS_IN_V3 | {f"model.layers.{config['num_hidden_layers']}.": ""}
        ).items():
            own = {name.replace(theirs, ours): weight for name, weight in own.items()}
        experts = range(expert_count(config))

        def stacked(part):
            return torch.stack([own.pop(f"mlp.experts.{i}.{part}_proj.weight") for i in experts])

        if experts:
            own["mlp.experts.gate_up_proj"] = torch.cat([stacked("gate"), stacked("up")], 1)
            own["mlp.experts.down_proj"] = stacked("down")
        state = {"post_norm.weight": own.pop("shared_head.norm.weight")}
        for name, weight in own.items():
            outer = name.startswith(("enorm", "hnorm", "eh_proj"))
            if not name.startswith(("embed_tokens", "shared_head")):
                state[name if outer else f"mtp_block.{name}"] = weight
        model = self.target.model
        like = max(i for i, layer in enumerate(model.layers) if hasattr(layer, "self_attn"))
        self.layer = MtpLayer(model.config, type(model.layers[like]), type(model.norm), like)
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
            turns = model.rotary_emb(
                embedded, positions.expand(3, 1, -1) if self.recurrent else positions
            )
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


@pytest.mark.parametrize(
    "config", [V3, V3_FP8, QWEN3_5, QWEN3_5_MOE], ids=["bf16", "fp8", "qwen3.5", "qwen3.5-moe"]
)
def test_draft_logits_match_transformers(tmp_path, config):
    tensors = published_tensors(config, mtp=True)
    folder = write_published(tmp_path / "published", config, tensors)
    reference = Reference(tmp_path / "reference", config, tensors)
    for ranks in (1, 3):
        assert largest_error(drafted_steps(folder, "cpu", ranks, 30), reference) <= EXACT_TOLERANCE


@pytest.mark.parametrize(
    "config", [FOR_THE_EMULATOR, QWEN3_5 | {"num_hidden_layers": 3}], ids=["v3", "qwen3.5"]
)
def test_draft_logits_match_on_emulated_cuda(tmp_path, emulator, config):
    tensors = published_tensors(config, mtp=True)
    steps = drafted_steps(write_model(tmp_path, config, tensors, dtype=None), "cuda", 2, 24)
    exact = Reference(tmp_path / "exact", config, tensors)
    rounded = Reference(tmp_path / "rounded", config, tensors, torch.float16)
    losses = [exact.logprobs(text, ids) - rounded.logprobs(text, ids) for text, ids, _ in steps]
    assert largest_error(steps, exact) <= 2 * torch.cat(losses).abs().max() < 0.1


@pytest.mark.parametrize("model", [V3, V3_2, QWEN3_5_MOE], ids=["v3", "v3.2", "qwen3.5"])
def test_every_layout_makes_the_same_drafts(tmp_path, model):
    folder = write_published(tmp_path, model, published_tensors(model, mtp=True))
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
