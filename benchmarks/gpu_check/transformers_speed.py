"""Times transformers on random weights: transformers_speed.py SHAPE DEVICE BATCH,INPUT,OUTPUT...

It runs the model's own forward pass and cache, greedily, without torch.compile.
"""

import json
import statistics
import sys
import time
from typing import Any, NoReturn


def unavailable(reason: str) -> NoReturn:
    print(reason)
    sys.exit(3)


try:
    import torch
    import transformers
except ImportError as error:
    unavailable(f"{error.name or 'torch or transformers'} is not installed")


def tokens_a_second(model: Any, batch: int, input_len: int, output_len: int) -> float:
    def clock() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    tokens = torch.randint(model.config.vocab_size, (batch, input_len), device=model.device)
    cache, times = None, [clock()]
    for step in range(output_len):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.past_key_values
        if step in (0, output_len - 1):
            times.append(clock())
    count = input_len if output_len == 1 else output_len - 1
    return batch * count / (times[-1] - times[-2])


def main(shape: str, device: str, *loads: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        unavailable("this torch cannot use the GPU")
    config = transformers.AutoConfig.from_pretrained(shape)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for load in loads:
        # Three runs, so that the median leaves out the first, which chooses kernels.
        with torch.inference_mode():
            rates = [tokens_a_second(model, *map(int, load.split(","))) for _ in range(3)]
        figures = {"tok_s": statistics.median(rates), "version": transformers.__version__}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
