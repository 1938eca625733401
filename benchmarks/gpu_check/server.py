"""Whether the server's answers stay right while it captures a graph for each batch size."""

import json
import urllib.request
from collections.abc import Iterator

from benchmarks.gpu_check.session import Failed, Row, Session, require_fast_path, require_success
from tests.support.command import DEMO
from tests.support.demo import STORY, answer_to

# One for each bucket, and most need padding.
BATCH_SIZES = (1, 2, 3, 7, 9, 17, 25, 33, 41, 49, 57, 65, 81, 97, 113, 129, 161, 193, 225)


def _texts(url: str, choices: int, tokens: int, timeout: float) -> list[str]:
    body = {"model": "demo", "messages": [{"role": "user", "content": STORY}], "temperature": 0}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body | {"n": choices, "max_tokens": tokens}).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=timeout) as response:
        return [choice["message"]["content"] for choice in json.load(response)["choices"]]


def many_batch_sizes(session: Session, ranks: int, name: str) -> Iterator[Row]:
    sizes, tokens = (BATCH_SIZES[:3], 4) if session.emulated else (BATCH_SIZES, 12)
    words = [session.program("tandem"), "serve", DEMO, "--port", 0, "--served-model-name", "demo"]
    words += ["--device", "cuda", "-tp", ranks, "--max-num-seqs", 256]
    wrong = []
    with session.serving(words) as (url, ended):
        for size in sizes if url else []:
            texts = _texts(url, size, tokens, session.time_left())
            if len(texts) != size or not all(
                it and answer_to(STORY).startswith(it) for it in texts
            ):
                wrong.append(size)
    if not url:
        require_success(ended[0])
        raise Failed("the server printed no address")
    require_fast_path(ended[0])
    if wrong:
        raise Failed(f"wrong answers in batches of {wrong}")
    yield Row(name, "ok", f"{len(sizes)} sizes, up to {sizes[-1]}", {"sizes": list(sizes)})
