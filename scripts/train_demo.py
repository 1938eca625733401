#!/usr/bin/env python3
"""Trains the toy model in models/demo until it knows dialogues.jsonl by heart.

Usage: .venv/bin/python scripts/train_demo.py
"""

import json
import math
import random
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splits
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

FOLDER = Path(__file__).resolve().parents[1] / "models" / "demo"
SEED = 0
STEPS = 1500
BATCH_TOKENS = 512
LEARNING_RATE = 1e-3
LEARNED_TOKENS = 640
# More rows than the tokenizer has ids, as in Qwen's own models.
VOCAB_SIZE = 672
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
IGNORED = -100

Json = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """One assistant turn, and all that comes before it."""

    prompt: list[int]
    answer: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


def write_json(name: str, value: Json) -> None:
    (FOLDER / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_tokenizer(dialogues: list[Json]) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splits.Sequence(
        [
            splits.Split(Regex(QWEN_SPLIT), behavior="isolated"),
            splits.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = [f"{m['role']}\n{m['content'] or ''}" for d in dialogues for m in d["messages"]]
    texts += [json.dumps(d["tools"]) for d in dialogues if "tools" in d]
    # Emoji get no merges, so that their bytes span tokens.
    texts = ["".join(c for c in text if ord(c) <= 0xFFFF) for text in texts]
    trainer = trainers.BpeTrainer(
        vocab_size=LEARNED_TOKENS, initial_alphabet=splits.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
    write_json(
        "tokenizer_config.json",
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "add_bos_token": False,
            "bos_token": None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
            "clean_up_tokenization_spaces": False,
        },
    )


def write_configs(end_of_turn: int, end_of_text: int) -> None:
    write_json(
        "config.json",
        {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "hidden_size": 256,
            "intermediate_size": 384,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": 2048,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "use_sliding_window": False,
            "tie_word_embeddings": True,
            "eos_token_id": end_of_turn,
            "torch_dtype": "bfloat16",
        },
    )
    write_json(
        "generation_config.json",
        {
            "do_sample": False,
            "eos_token_id": [end_of_turn, end_of_text],
            "pad_token_id": end_of_text,
        },
    )


def assistant_turns(dialogue: Json, tokenizer: Any) -> Iterable[Turn]:
    def render(count: int, *, open_turn: bool) -> str:
        text: str = tokenizer.apply_chat_template(
            dialogue["messages"][:count],
            tools=dialogue.get("tools"),
            add_generation_prompt=open_turn,
            tokenize=False,
        )
        return text

    for index, message in enumerate(dialogue["messages"]):
        if message["role"] == "assistant":
            prompt = render(index, open_turn=True)
            answer = render(index + 1, open_turn=False).removeprefix(prompt).removesuffix("\n")
            yield Turn(tokenizer.encode(prompt), tokenizer.encode(answer))


def batch_of(turns: list[Turn]) -> dict[str, torch.Tensor]:
    """Padded on the right, where causal attention needs no mask. Only answers are scored."""
    ids = torch.zeros(len(turns), max(map(len, turns)), dtype=torch.long)
    labels = torch.full_like(ids, IGNORED)
    for row, turn in enumerate(turns):
        ids[row, : len(turn)] = torch.tensor(turn.prompt + turn.answer)
        labels[row, len(turn.prompt) : len(turn)] = torch.tensor(turn.answer)
    return {"input_ids": ids, "labels": labels}


def epoch(turns: list[Turn]) -> list[list[Turn]]:
    """Batches of roughly like length, so that little of each is padding."""
    batches: list[list[Turn]] = [[]]
    for turn in sorted(turns, key=lambda turn: len(turn) * random.uniform(0.7, 1.3)):
        grown = [*batches[-1], turn]
        if len(grown) * max(map(len, grown)) > BATCH_TOKENS:
            batches.append([turn])
        else:
            batches[-1] = grown
    random.shuffle(batches)
    return batches


def train(model: Any, turns: list[Turn]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / STEPS)) / 2)
    )
    batches: list[list[Turn]] = []
    for step in range(1, STEPS + 1):
        batches = batches or epoch(turns)
        loss = model(**batch_of(batches.pop()), use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {STEPS}: loss {loss.item():.4f}", flush=True)


def least_probability(model: Any, turn: Turn) -> float:
    logits = model(torch.tensor([turn.prompt + turn.answer])).logits[0, len(turn.prompt) - 1 : -1]
    return float(logits.float().softmax(-1)[range(len(turn.answer)), turn.answer].min())


def main() -> None:
    random.seed(SEED)
    torch.manual_seed(SEED)
    lines = (FOLDER / "dialogues.jsonl").read_text(encoding="utf-8").splitlines()
    dialogues = [json.loads(line) for line in lines]
    write_tokenizer(dialogues)
    token_id = Tokenizer.from_file(str(FOLDER / "tokenizer.json")).token_to_id
    write_configs(token_id("<|im_end|>"), token_id("<|endoftext|>"))

    tokenizer = AutoTokenizer.from_pretrained(FOLDER)
    turns = [turn for dialogue in dialogues for turn in assistant_turns(dialogue, tokenizer)]
    config = Qwen2Config.from_pretrained(FOLDER)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    train(model, turns)
    weights = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
    (FOLDER / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))

    # Tests compare answers letter for letter in every precision, so each token needs a margin.
    saved = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.bfloat16).requires_grad_(False)
    least = min(least_probability(saved, turn) for turn in turns)
    print(f"{len(turns)} answers; the least sure token has probability {least:.3f}")
    if least < 0.9:
        sys.exit("the model has not learned every answer; raise STEPS")


if __name__ == "__main__":
    main()
