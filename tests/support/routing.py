"""Prompts on which rounding cannot change a router's choice.

One expert swapped for another in a near tie moves the logits further than any rounding does. A
tolerance wide enough for that would hide faults, so a 16-bit test avoids the ties.
"""

import functools
import random
from pathlib import Path

import torch

from tests.support.reference import reference_model

# Of a router's input, against its RMS: bfloat16 moves that of a small model by 0.01 to 0.02.
NOISE = 0.04
DRAWS = 16
LEAST_LOGIT_LEAD = 0.15
MAX_TRIES = 5000


@torch.no_grad()
def _steady_logits(model, ids: list[int]) -> torch.Tensor | None:
    """What follows `ids`, unless noise changes the last token's experts in some layer."""
    generator = torch.Generator().manual_seed(0)
    steady = []

    def shake(router, inputs):
        row = inputs[0].flatten(end_dim=-2)[-1:]
        noise = torch.randn(DRAWS, row.shape[1], generator=generator) * row.square().mean().sqrt()
        *_, experts = router.forward(torch.cat([row, row + NOISE * noise]))
        steady.append(len(experts.sort().values.unique(dim=0)) == 1)

    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [router.register_forward_pre_hook(shake) for router in routers]
    logits = model(torch.tensor([ids])).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return logits if all(steady) else None


def steady_tokens(folder: Path, length: int, count: int) -> tuple[list[int], list[int]]:
    """A prompt of `length` tokens and its greedy answer of `count`, with no near tie in either."""
    return _steady_tokens(reference_model(folder, torch.float32), length, count)


@functools.cache
def _steady_tokens(model, length: int, count: int) -> tuple[list[int], list[int]]:
    rng = random.Random(0)
    ids: list[int] = []
    for _ in range(MAX_TRIES):
        if len(ids) < length:
            ids.append(rng.randrange(model.config.vocab_size))
        logits = _steady_logits(model, ids)
        if len(ids) < length:
            if logits is None:
                ids.pop()
        elif logits is None or -logits.topk(2).values.diff() < LEAST_LOGIT_LEAD:
            del ids[length - 2 :]
        elif len(ids) + 1 == length + count:
            return ids[:length], [*ids[length:], int(logits.argmax())]
        else:
            ids.append(int(logits.argmax()))
    raise AssertionError("every prompt meets a near tie; use fewer experts or a shorter answer")
