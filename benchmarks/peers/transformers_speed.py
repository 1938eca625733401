"""Times transformers on the CPU: transformers_speed FOLDER BATCH,INPUT,OUTPUT...

With torchrun's variables set, it is one rank of transformers' own tensor parallelism.
"""

import json
import os
import sys
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from benchmarks.peers.timing import WARM_UP, loads_from, measure
from benchmarks.report import Load


def main(folder: str, *words: str) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    layout = {"distributed_config": DistributedConfig(tp_size=ranks)} if ranks > 1 else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **layout)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(0)

    def start(load: Load) -> Callable[[], None]:
        tokens = torch.randint(model.config.vocab_size, (load.batch_size, load.input_len))
        cache = None

        def step() -> None:
            nonlocal tokens, cache
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values

        return step

    reports = []
    with torch.no_grad():
        for load in loads_from(list(words)):
            # Its kernels are made for each shape at their first use.
            measure(start, load._replace(output_len=WARM_UP.output_len))
            reports.append(measure(start, load))
    print(json.dumps(reports))
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
