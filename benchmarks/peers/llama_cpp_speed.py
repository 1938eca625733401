"""Times llama.cpp, with a thread for each allowed CPU: llama_cpp_speed FILE BATCH,INPUT,OUTPUT...

Each figure is the better of those with and without its flash attention.
"""

import json
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import llama_cpp as llama
import numpy as np

from benchmarks.peers.timing import WARM_UP, loads_from, measure
from benchmarks.report import Load


class Context:
    def __init__(self, model: Any, load: Load, flash_attention: bool) -> None:
        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        options.n_seq_max = load.batch_size
        options.n_ctx = options.n_batch = load.batch_size * (load.input_len + load.output_len)
        options.flash_attn_type = int(flash_attention)
        self.context = llama.llama_init_from_model(model, options)
        self.batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def close(self) -> None:
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.context)

    def start(self, load: Load) -> Callable[[], None]:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), True)
        ids = range(self.vocab_size)
        tokens = [random.choices(ids, k=load.input_len) for _ in range(load.batch_size)]
        position = 0

        def step() -> None:
            nonlocal tokens, position
            count = len(tokens[0])
            tokens = [[token] for token in self._next_tokens(tokens, position)]
            position += count

        return step

    def decode(self, tokens: list[list[int]], position: int, all_logits: bool = False) -> None:
        batch, count = self.batch, len(tokens[0])
        batch.n_tokens = len(tokens) * count
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, count)
            batch.token[row], batch.pos[row] = tokens[sequence][offset], position + offset
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = all_logits or offset == count - 1
        if status := llama.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _next_tokens(self, tokens: list[list[int]], position: int) -> list[int]:
        self.decode(tokens, position)
        rows = range(len(tokens[0]) - 1, self.batch.n_tokens, len(tokens[0]))
        logits = (llama.llama_get_logits_ith(self.context, row) for row in rows)
        return [int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax()) for row in logits]


def best_figures(model: Any, load: Load) -> dict[str, float]:
    runs = []
    for flash_attention in (False, True):
        context = Context(model, load, flash_attention)
        measure(context.start, WARM_UP)
        runs.append(measure(context.start, load))
        context.close()
    return max(runs, key=lambda run: run["decode_tok_s"] or run["prefill_tok_s"])


def load_model(file: str) -> Any:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp could not load {file}")
    return model


def main(file: str, *words: str) -> None:
    model = load_model(file)
    print(json.dumps([best_figures(model, load) for load in loads_from(list(words))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
