"""`tandem batch`: order, bad lines, resuming, and files as people save them."""

import fcntl
import json
import os
import re
import select
import signal
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.server.serving import CHAT, NAME, TEXT, Server, user, wait_until
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, TANDEM, TIMEOUT_S, run, started
from tests.support.demo import STORY, WHO, answer_to

ENDLESS = 100_000


def line(custom_id, url=CHAT, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def counting(number, tokens=4):
    return line(str(number), TEXT, prompt=[number % 300], max_tokens=tokens, ignore_eos=True)


def write_lines(path, lines):
    path.write_text("".join(text + "\n" for text in lines))
    return path


def command(*words, model=DEMO, ranks=1, split="-tp"):
    options = ["--device", "cpu", "--dtype", "float32", "--served-model-name", NAME]
    return [TANDEM, "batch", model, *options, "-n", ranks, split, ranks, *words]


def batch(*words, stdin=b"", **options):
    return run(command(*words, **options), stdin=stdin)


def results_in(text):
    assert text.endswith("\n")
    return [json.loads(result) for result in text.split("\n")[:-1]]


def gist(text):
    """What does not depend on the time, or on chance."""
    return [(r["id"], r["custom_id"], r["response"]["body"]["choices"]) for r in results_in(text)]


def refusal(result):
    (error,) = result.errors()
    assert result.status == 2, result
    return error


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    config = small_config(max_position_embeddings=131072)
    return write_model(tmp_path_factory.mktemp("roomy"), config)


@pytest.mark.parametrize(("ranks", "split"), [(1, "-tp"), (2, "-tp"), (2, "-dp")])
def test_chat_and_text_in_input_order_though_one_is_50_times_longer(tmp_path, ranks, split):
    lines = [counting(0, tokens=200), *(counting(number) for number in range(1, 5))]
    lines += [line("who", model=NAME, messages=user(WHO)), line(7, messages=user(STORY), n=2)]
    requests, output = write_lines(tmp_path / "in", lines), tmp_path / "out"
    result = batch("-i", requests, "-o", output, "--max-num-seqs", 3, ranks=ranks, split=split)
    assert result.output() == "" and "answering: 7 requests" in result.stderr

    results = results_in(output.read_text())
    assert [r["custom_id"] for r in results] == [*"01234", "who", 7]
    assert {(r["response"]["status_code"], r["error"]) for r in results} == {(200, None)}
    *texts, who, story = [r["response"]["body"] for r in results]
    lengths = [Completion.model_validate(text).usage.completion_tokens for text in texts]
    assert lengths == [200, 4, 4, 4, 4]
    assert ChatCompletion.model_validate(who).choices[0].message.content == answer_to(WHO)
    assert [choice["message"]["content"] for choice in story["choices"]] == [answer_to(STORY)] * 2


def test_a_bad_line_gets_its_own_error():
    bad = [
        (b'{"custom_id": "cut", "body": {', None, 400, "not valid JSON"),
        (b'"\xff"', None, 400, "not valid JSON"),
        (b"[]", None, 400, "JSON object"),
        (b"[" * 100_000, None, 400, "64 deep"),
        (b"x" * (2**24 + 1), None, 413, "16777216"),
        (b'{"custom_id": "a", "url": "/v1/completions"}', "a", 400, "body is missing"),
        (counting(1).replace("POST", "GET").encode(), "1", 400, "method"),
        (line("b", "/v1/embeddings", input="a").encode(), "b", 400, "url"),
        (line("c", messages=user(WHO), stream=True).encode(), "c", 400, "stream"),
        (line("d", messages=user(WHO), model="other").encode(), "d", 404, "other"),
        (line("e", messages=user(WHO), temperature=-1).encode(), "e", 400, "temperature"),
        (line("f", TEXT, prompt=[5] * 3000).encode(), "f", 400, "3000 tokens"),
    ]
    good = counting(0).encode()
    result = batch("-i", "-", stdin=b"".join(good + b"\n" + case[0] + b"\n" for case in bad))
    results = results_in(result.output())
    assert [r["response"]["status_code"] for r in results[::2]] == [200] * len(bad)
    for place, (found, case) in enumerate(zip(results[1::2], bad, strict=True)):
        _, custom_id, status, words = case
        assert (found["custom_id"], found["response"]["status_code"]) == (custom_id, status)
        message = found["response"]["body"]["error"]["message"]
        assert words in message and found["error"]["code"]
        assert found["error"]["message"] == f"line {2 * place + 2}: {message}"
    assert f"warning: {len(bad)} of {2 * len(bad)} requests failed" in result.stderr


def test_files_as_people_save_them(tmp_path):
    # Long enough for blocks to end within characters. U+2028 is no line end.
    lines = [line("é😊\u2028" * 9000 + str(n), TEXT, prompt="你", max_tokens=2) for n in range(4)]
    clean = "\n".join(lines) + "\n"
    expected = gist(batch("-i", "-", stdin=clean.encode()).output())
    assert len(expected) == 4
    for saved in [
        clean.rstrip().encode("utf-8-sig"),
        clean.replace("\n", "\r\n").encode(),
        clean.replace("\n", "\r").encode(),
        ("\n" + clean.replace("\n", " \n\t\n\n")).encode("utf-8-sig"),
        b"".join((text + "\n").encode("utf-8-sig") for text in lines),
        clean.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + clean).encode("utf-16-be"),
    ]:
        (tmp_path / "in").write_bytes(saved)
        assert gist(batch("-i", tmp_path / "in").output()) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        (b"\n \n", "is empty"),
        (b"[\n{}\n]", "not JSON Lines"),
        (b"\x1f\x8b\x08\x00", "compressed"),
        ("{}".encode("utf-32"), "UTF-8"),
        ("{}\n".encode("utf-16") + b"\x00\xd8x", "UTF-16 in line 2"),
    ],
    ids=range(6),
)
def test_what_is_no_batch_file_is_refused_before_loading(tmp_path, content, words):
    if content is not None:
        (tmp_path / "in").write_bytes(content)
    assert words in refusal(batch("-i", tmp_path / "in", "-o", tmp_path / "out", model="/none"))
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(tmp_path):
    requests = write_lines(tmp_path / "in", [counting(0), counting(1)])
    output, link = tmp_path / "out", tmp_path / "link"
    link.hardlink_to(requests)
    batch("-i", requests, "-o", output).output()
    notes = tmp_path / "notes"
    notes.write_text("with no line end")
    edited = write_lines(tmp_path / "edited", [counting(0), counting(1, tokens=5)])
    shorter = write_lines(tmp_path / "shorter", [counting(0)])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    assert "--resume" in refusal(batch("-i", requests, "-o", output, ranks=2))
    assert "is the input" in refusal(batch("-i", requests, "-o", link, "--resume"))
    assert "line 1 of" in refusal(batch("-i", requests, "-o", notes, "--resume"))
    assert "line 2 of" in refusal(batch("-i", edited, "-o", output, "--resume"))
    assert "past the end" in refusal(batch("-i", shorter, "-o", output, "--resume"))
    assert "-o" in refusal(batch("-i", requests, "--resume"))
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal(batch("-i", requests, "-o", output, "--resume"))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_resuming_from_wherever_the_output_was_cut(tmp_path):
    requests, output = write_lines(tmp_path / "in", map(counting, range(3))), tmp_path / "out"
    batch("-i", requests, "-o", output, "--resume").output()
    whole = output.read_bytes()
    first = whole.index(b"\n") + 1
    cuts = [whole[:size] for size in (0, 3, first - 1, first, first + 20, first + 99, -1, None)]
    for cut in [*cuts, whole[: first + 5] + bytes(300)]:
        output.write_bytes(cut)
        batch("-i", requests, "-o", output, "--resume").output()
        assert gist(output.read_text()) == gist(whole.decode())
        assert output.read_bytes().startswith(cut[: cut.rfind(b"\n") + 1])


@pytest.mark.parametrize(("rank", "sent"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_results_are_written_as_they_come_and_outlive_a_rank(tmp_path, roomy_model, rank, sent):
    lines = [counting(number) for number in range(40)]
    requests = write_lines(tmp_path / "in", [*lines[:20], counting(20, ENDLESS), *lines[21:]])
    output = tmp_path / "out"
    words = command("-i", requests, "-o", output, "--stall-timeout", 1, model=roomy_model, ranks=2)
    with started(words) as process:
        wait_until(lambda: output.exists() and output.read_text().count("\n") == 20, "20 results")
        os.kill(Server(process).ranks()[rank], sent)
        assert process.wait(30) != 0
    kept = output.read_text()

    write_lines(requests, lines)
    assert "resuming after 20 results" in run([*words, "--resume"]).stderr
    assert output.read_text().startswith(kept)
    assert [custom_id for _, custom_id, _ in gist(output.read_text())] == [*map(str, range(40))]


def statuses(path):
    return [result["response"]["status_code"] for result in results_in(path.read_text())]


def named(number, model, tokens=4):
    return line(str(number), TEXT, model=model, prompt=[1], max_tokens=tokens, ignore_eos=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_in_which_every_line_fails_is_an_error_and_can_be_redone(tmp_path, ranks):
    requests = write_lines(tmp_path / "in", [named(n, "other") for n in range(3)])
    words = ["-i", requests, "-o", tmp_path / "out", "--resume"]
    assert "every request failed" in refusal(batch(*words, ranks=ranks))
    assert statuses(tmp_path / "out") == [404] * 3
    batch(*words, "--served-model-name", "other", ranks=ranks).output()
    assert statuses(tmp_path / "out") == [200] * 3


@pytest.mark.parametrize("piped", [False, True])
def test_resuming_redoes_failed_lines_between_answers(tmp_path, piped):
    lines = [named(n, "other" if n in (1, 2, 5) else NAME) for n in range(6)]
    requests, output, link = (
        write_lines(tmp_path / "in", lines),
        tmp_path / "out",
        tmp_path / "link",
    )
    batch("-i", requests, "-o", output).output()
    output.chmod(0o640)
    link.symlink_to(output)
    before = output.read_text().splitlines()

    write_lines(requests, [lines[0], named(1, NAME), *lines[2:5], named(5, NAME), counting(6)])
    stdin = requests.read_bytes()
    batch("-i", "-" if piped else requests, "-o", link, "--resume", stdin=stdin).output()
    assert statuses(output) == [200, 200, 404, 200, 200, 200, 200]
    after = output.read_text().splitlines()
    assert [after[n] for n in (0, 3, 4)] == [before[n] for n in (0, 3, 4)]
    assert sorted(tmp_path.iterdir()) == [requests, link, output]
    assert link.is_symlink() and output.stat().st_mode & 0o777 == 0o640


def test_a_kill_while_lines_are_redone_loses_no_answer(tmp_path, roomy_model):
    lines = [named(0, "other"), named(1, "other"), named(2, NAME)]
    requests, output, copy = tmp_path / "in", tmp_path / "out", tmp_path / "out.redo"
    words = command("-i", write_lines(requests, lines), "-o", output, "--resume", model=roomy_model)
    run(words).output()
    before = output.read_text()
    write_lines(requests, [named(0, NAME), named(1, NAME, ENDLESS), lines[2]])
    with started(words) as process:
        wait_until(lambda: copy.exists() and "\n" in copy.read_text(), "the first line")
        process.kill()
    redone = copy.read_text()
    assert output.read_text() == before

    write_lines(requests, [named(n, NAME) for n in range(3)])
    run(words).output()
    first, _, last = output.read_text().splitlines(keepends=True)
    assert (first, statuses(output)) == (redone, [200] * 3) and before.endswith(last)
    assert not copy.exists()


def test_resuming_with_another_model_is_refused(tmp_path):
    weights = random_weights(small_config())
    first = write_model(tmp_path / "first", small_config(), weights)
    weights["model.layers.1.input_layernorm.weight"][5] *= 2
    tuned = write_model(tmp_path / "tuned", small_config(), weights)
    requests, output = write_lines(tmp_path / "in", [counting(0)]), tmp_path / "out"
    words = ["-i", requests, "-o", output, "--resume"]
    batch(*words, model=first).output()
    before = output.read_text()
    write_lines(requests, map(counting, range(2)))
    assert "another model" in refusal(batch(*words, model=tuned, ranks=2))
    assert output.read_text() == before
    batch(*words, model=first.rename(tmp_path / "moved"), ranks=2).output()
    assert statuses(output) == [200, 200]


@pytest.mark.parametrize("stored", ["8b4b99a", "fingerprinted"])
def test_the_results_of_earlier_releases_resume(tmp_path, stored):
    """Each holds an answer, a failure and an answer. They are never to be made anew."""
    before = (Path(__file__).parent / "stored" / f"results-{stored}.jsonl").read_text()
    output = tmp_path / "out"
    output.write_text(before)
    lines = [named(0, NAME), named(1, "other"), named(2, NAME), named(3, NAME)]
    words = ["-i", write_lines(tmp_path / "in", lines), "-o", output, "--resume"]
    batch(*words, "--served-model-name", "other").output()
    assert statuses(output) == [200] * 4
    assert output.read_text().splitlines()[0:3:2] == before.splitlines()[0:3:2]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_producer_may_wait_for_each_answer(ranks):
    with started(command("-i", "-", ranks=ranks)) as process:
        for number in range(3):
            process.stdin.write(counting(number).encode() + b"\n")
            process.stdin.flush()
            assert select.select([process.stdout], [], [], TIMEOUT_S)[0]
            assert json.loads(process.stdout.readline())["custom_id"] == str(number)
        process.stdin.close()
        assert process.wait(TIMEOUT_S) == 0


def test_a_full_disk_is_an_error(tmp_path):
    result = batch("-i", write_lines(tmp_path / "in", [counting(0)]), "-o", "/dev/full", ranks=2)
    (error,) = result.errors()
    assert result.status == 1 and "No space left" in error


def test_memory_does_not_grow_with_the_file(tmp_path, roomy_model):
    def peak_mib(count):
        lines = (line("x" * 2000, TEXT, prompt=[n % 300], max_tokens=1) for n in range(count))
        requests = write_lines(tmp_path / "in", [*lines, counting(0, ENDLESS)])
        output = tmp_path / str(count)
        words = command("-i", requests, "-o", output, "--max-num-seqs", 16, model=roomy_model)
        with started(words) as process:
            last = b"batch_req_%d_" % (count - 1)
            wait_until(lambda: last in tail(output), "all but the last result")
            with open(f"/proc/{process.pid}/status") as status:
                return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) / 1024

    def tail(path):
        if not path.exists():
            return b""
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4000))
            return file.read()

    # The longer file has 40 MB more, and so have its results.
    assert peak_mib(20_500) - peak_mib(500) < 4
