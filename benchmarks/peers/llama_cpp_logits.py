"""As dump_logits, by llama.cpp: llama_cpp_logits FILE LENGTH IDS OUT"""

import sys

import llama_cpp as llama
import numpy as np

from benchmarks.peers.llama_cpp_speed import Context, load_model
from benchmarks.report import Load


def main(file: str, length: str, ids: str, out: str) -> None:
    model = load_model(file)
    with open(out, "wb") as logits:
        for text in np.fromfile(ids, np.int32).reshape(-1, int(length)):
            context = Context(model, Load(1, len(text), 0), flash_attention=False)
            context.decode([text.tolist()], 0, all_logits=True)
            rows = llama.llama_get_logits(context.context)
            np.ctypeslib.as_array(rows, (len(text), context.vocab_size)).tofile(logits)
            context.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
