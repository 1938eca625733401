"""`chat` as a person at a terminal meets it."""

import contextlib
import os
import re
import select
import subprocess
import termios
import threading
import time

import pytest

from tests.support.checkpoints import small_config, write_model
from tests.support.command import DEMO, TANDEM, TIMEOUT_S
from tests.support.demo import WHO, answer_to

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
CTRL_S, CTRL_Q = "\x13", "\x11"
every_launch = pytest.mark.parametrize("ranks", [1, 2])


class Terminal:
    def __init__(self, screen):
        self.screen, self.unread = screen, b""

    def until(self, pattern):
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.screen], [], [], TIMEOUT_S)[0], self.unread
            self.unread += os.read(self.screen, 1 << 16)
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode(errors="replace")

    def type(self, keys):
        # From a thread, as the echo of a long paste must be read meanwhile.
        threading.Thread(target=os.write, args=[self.screen, keys.encode()]).start()

    def turn(self, keys):
        """All that is shown up to the next prompt."""
        self.type(keys)
        return self.until(r"(tandem: |/help).*\n> $")


@contextlib.contextmanager
def chatting(*options, ranks=1, model=DEMO):
    screen, terminal = os.openpty()
    mode = termios.tcgetattr(terminal)
    words = ["setsid", "--ctty", TANDEM, "chat", model, "--device", "cpu", "-tp", ranks, *options]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C"}
    with subprocess.Popen(list(map(str, words)), env=env, **streams) as process:
        try:
            session = Terminal(screen)
            session.until(r"\n> $")
            yield session
            session.type(CTRL_D)
            assert process.wait(TIMEOUT_S) == 0
            assert termios.tcgetattr(terminal) == mode
        finally:
            process.kill()
            os.close(terminal)
            os.close(screen)


def prompt_tokens(shown):
    (count,) = re.findall(r"tandem: prompt (\d+) tokens", shown)
    return int(count)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Random, with the demo's tokenizer and a long context."""
    vocab = int(re.search(r'"vocab_size": (\d+)', (DEMO / "config.json").read_text())[1])
    config = small_config(max_position_embeddings=131072, vocab_size=vocab)
    return write_model(tmp_path_factory.mktemp("talker"), config)


@every_launch
def test_a_turn_can_be_edited_and_recalled(ranks):
    with chatting(ranks=ranks) as terminal:
        assert answer_to(WHO) in terminal.turn(f"oops{CTRL_C}{WHO[:-2]}?{LEFT}{WHO[-2]}\r")
        terminal.type("/clear\r")
        terminal.until(r"\n> $")
        assert answer_to(WHO) in terminal.turn(f"{UP}{UP}\r")
        terminal.type("/help\r")
        assert "/forget" in terminal.until(r"Ctrl-C.*\n> $")


@every_launch
def test_a_paste_is_one_whole_turn(talker, ranks):
    text = f"{'7' * 6000}\n\tsecond é\nthird"
    words = [TANDEM, "tokenize", DEMO, "-p", text]
    expected = subprocess.check_output(words, text=True).splitlines()[-1].count(",") + 1
    with chatting("--tokenizer", DEMO, "--max-tokens", 1, model=talker, ranks=ranks) as terminal:
        assert prompt_tokens(terminal.turn(text.replace("\n", "\r") + "\r")) == expected


@every_launch
def test_ctrl_c_ends_only_the_answer(talker, ranks):
    with chatting("--tokenizer", DEMO, "--ignore-eos", model=talker, ranks=ranks) as terminal:
        counts = []
        for _ in range(2):
            terminal.type("Hi\r")
            terminal.until("Hi.{40}")
            counts.append(prompt_tokens(terminal.turn(CTRL_C)))
        assert counts[1] > counts[0], "the conversation goes on"


@every_launch
def test_the_next_prompt_waits_for_an_answer_that_the_terminal_held_up(talker, ranks):
    options = ["--tokenizer", DEMO, "--ignore-eos", "--max-tokens", 1000]
    with chatting(*options, model=talker, ranks=ranks) as terminal:
        terminal.type("Hi\r")
        terminal.until("Hi.{10}")
        terminal.type(CTRL_S)
        time.sleep(1)
        terminal.type(CTRL_Q)
        assert re.search(r"\ntandem: prompt .*\n> $", terminal.until(r"\n> "))


def test_a_full_context_says_how_to_go_on_each_time():
    turn = "7" * 35 + "\r"  # a token each
    with chatting("--max-model-len", 64, "--ignore-eos") as terminal:
        assert "is full; /forget" in terminal.turn(turn)
        for _ in range(2):
            assert "no room for this turn; /forget" in terminal.turn(turn)
        terminal.type("/forget\r")
        terminal.until(r"\n> $")
        assert prompt_tokens(terminal.turn(turn))
