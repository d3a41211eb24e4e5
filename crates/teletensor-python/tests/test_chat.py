"""`teletensor run`: one answer through pipes, and a chat in a real terminal."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import scripted_model
from endpoint import COMMAND
from scripted_model import given_to_template

HELLO = "Hello, world! Bye"
CTRL_C = "\x03"
CTRL_D = "\x04"
UP = "\x1b[A"
LEFT = "\x1b[D"
TAKE_TERMINAL = """
import fcntl, os, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def model(environment, tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted"))


def run(model, *words, piped=""):
    command = [*COMMAND, "run", model, *words]
    return subprocess.run(command, input=piped, capture_output=True, text=True, check=False)


class Terminal:
    """A chat whose controlling terminal is a pty, so that Ctrl+C is a key."""

    def __init__(self, model, *flags):
        self.fd, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-c", TAKE_TERMINAL, *COMMAND, "run", model, *flags],
            env={**os.environ, "TERM": "xterm"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
        os.close(theirs)
        self.unread = b""

    def __enter__(self):
        self.until_prompt()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def until(self, text):
        """What is shown before `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], 120)[0], f"no {text!r} in {self.unread[-999:]}"
            self.unread += os.read(self.fd, 1 << 16)
        before, self.unread = self.unread.split(text.encode(), 1)
        return before.decode()

    def until_prompt(self):
        # The editor turns bracketed paste on as it starts on a line.
        shown = self.until("\x1b[?2004h")
        self.until(" ")
        return shown

    def enter(self, keys):
        """What is shown between this line and the next prompt."""
        self.type(f"{keys}\r")
        self.until("\x1b[?2004l")
        return self.until_prompt().replace("\r\n", "\n").strip()

    def turns(self):
        messages, _, _ = given_to_template(self.enter("show"))
        return [(message["role"], message["content"]) for message in messages[:-1]]


def test_it_answers_a_prompt_on_this_machine_or_on_a_server(model, server):
    for words in [[], ["--device", server.spec]]:
        ended = run(model, "@hello", *words)
        assert (ended.returncode, ended.stdout, ended.stderr) == (0, f"{HELLO}\n", "")
    assert run(model, "@again", "--max-tokens", "2").stdout == "more more \n"


def test_what_is_piped_in_goes_before_the_prompt(model):
    assert run(model, piped="@hello\n").stdout == f"{HELLO}\n"
    assert run(model, "@hello", piped="@think").stdout == f"{HELLO}\n"


def test_a_pipe_that_is_slow_to_start_is_waited_for(model):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "run", model], text=True, **pipes) as process:
        assert "Waiting for the prompt" in process.stderr.readline()
        assert process.communicate("@hello")[0] == f"{HELLO}\n"


def test_reasoning_goes_to_standard_error(model):
    ended = run(model, "@think")
    assert (ended.stdout, ended.stderr.strip()) == ("Four.\n", "Let me see.")


def test_a_prompt_that_is_missing_or_too_long_ends_it_with_one_line(model):
    for words, cause in [([], "there is no prompt"), (["x" * 99, "--context", "64"], "64")]:
        ended = run(model, *words)
        assert (ended.returncode, ended.stdout) == (1, "")
        [line] = ended.stderr.splitlines()
        assert line.startswith("error: ") and cause in line


def test_a_chat_keeps_its_turns_and_its_system_prompt(model):
    with Terminal(model, "--system", "Be brief.") as chat:
        assert chat.enter(f"@hllo{LEFT * 3}e") == HELLO
        assert chat.enter("\x1b[200~one\rtwo @think\x1b[201~") == "Let me see.\n\nFour."
        assert chat.turns() == [
            ("system", "Be brief."),
            ("user", "@hello"),
            ("assistant", HELLO),
            ("user", "one\ntwo @think"),
            ("assistant", "Four."),
        ]
        chat.enter("/system Be kind.")
        chat.enter("/clear")
        assert "There is no command /claer" in chat.enter("/claer")
        chat.enter("one\\")
        chat.enter("@hello")
        assert chat.turns() == [
            ("system", "Be kind."),
            ("user", "one\n@hello"),
            ("assistant", HELLO),
        ]
        assert chat.enter('/system ""') == "There is no system prompt."
        chat.type("/exit\r")
        assert chat.process.wait() == 0


def test_the_history_is_private_and_outlasts_a_chat(model):
    with Terminal(model) as chat:
        chat.enter("@hello")
        chat.enter(" a line that starts with a space is not kept")
        chat.type(CTRL_D)
        assert chat.process.wait() == 0
    assert Path(os.environ["TELETENSOR_HOME"], "chat-history").stat().st_mode & 0o077 == 0
    with Terminal(model) as chat:
        assert chat.enter(UP) == HELLO


def test_ctrl_c_stops_an_answer_and_not_the_chat(model):
    with Terminal(model) as chat:
        for _ in range(2):
            chat.type("@again\r")
            chat.until("more more ")
            chat.type(CTRL_C)
            assert "end of the context" not in chat.until_prompt()
            chat.type(f"half a line{CTRL_C}")
            chat.until_prompt()
            assert chat.enter("/clear") and chat.enter("@hello") == HELLO


def test_an_answer_cannot_drive_the_terminal(model):
    with Terminal(model) as chat:
        assert chat.enter("@escape") == r"a\u{1b}]0;title\u{7}\u{9b}2Jb"


def test_a_chat_past_the_context_drops_its_oldest_turns_and_says_so(model):
    with Terminal(model, "--context", "128", "--system", "S") as chat:
        shown = [chat.enter(f"{turn} @hello") for turn in range(5)]
        assert all(it.endswith(HELLO) for it in shown)
        assert shown[0] == HELLO and "The context of 128 tokens is full" in "".join(shown)
        turns = chat.turns()
        assert turns[0] == ("system", "S") and turns[-2] == ("user", "4 @hello")
        assert ("user", "0 @hello") not in turns
        assert chat.enter("x" * 150).startswith("error: ")
        assert chat.turns() == turns


def test_a_chat_goes_on_after_its_server_restarts(model, start_server):
    server = start_server()
    with Terminal(model, "--device", server.spec) as chat:
        chat.enter("first @hello")
        server.stop()
        chat.type("second @hello\r")
        chat.until("trying to reconnect")
        start_server("--listen", urlsplit(server.spec).netloc)
        assert chat.until_prompt().strip().endswith(HELLO)
        assert [content for _, content in chat.turns()[::2]] == ["first @hello", "second @hello"]
