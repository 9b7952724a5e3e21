"""`--notify-terminal`: the bytes, and a real terminal device."""

import os
import termios

import pytest

from tests.notify.rig import eventually, notifying, rows, settled
from unstall.notify.targets import terminal
from unstall.notify.targets.terminal import alert

XTERM = {"TERM": "xterm-256color"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (XTERM, b"\x1b]9;unstall: hi\a\a"),
        (XTERM | {"KONSOLE_VERSION": "1"}, b"\x1b]777;notify;unstall;hi\a\a"),
        ({"TERM": "screen", "TMUX": "/s,1,0"}, b"\x1bPtmux;\x1b\x1b]9;unstall: hi\a\x1b\\\a"),
        ({"TERM": "screen", "STY": "1.x"}, b"\x1bP\x1b]9;unstall: hi\a\x1b\\\a"),
        ({"TERM": "linux"}, b"\a"),
        ({}, b"\a"),
    ],
)
def test_each_terminal_gets_one_notification_in_its_own_form(environ, expected):
    assert alert("hi", environ) == expected


def test_text_from_the_wire_cannot_end_the_sequence():
    sent = alert("\a\x1b\\\x9c\x18;\n\N{CHECK MARK}\udcff" * 100, XTERM)
    body = sent.removeprefix(b"\x1b]9;").removesuffix(b"\a\a").decode("ascii")
    assert body.isprintable()
    assert ";" not in body
    assert len(sent) < 256


@pytest.fixture
def device(monkeypatch):
    """The two ends of a terminal, which stands in for the controlling one."""
    screen, line = os.openpty()
    monkeypatch.setattr(terminal, "DEVICE", os.ttyname(line))
    yield screen, line
    os.close(screen)
    os.close(line)


def test_a_terminal_stopped_with_ctrl_s_holds_up_nothing_and_rings_later(home, device):
    screen, line = device
    termios.tcflow(line, termios.TCOOFF)
    with notifying(home, XTERM, notify_terminal=True, notify_timeout=0.1) as rig:
        rig.fail()
        eventually(lambda: rows(home)[0].attempts)
        termios.tcflow(line, termios.TCOON)
        assert settled(home)[0].state == "delivered"
    assert os.read(screen, 1000) == b"\x1b]9;unstall: opencode ses_1 failed: overloaded, retryable (openai, m)\a\a"
    assert os.get_blocking(line)


def test_with_no_terminal_it_says_so_and_goes_on(home, monkeypatch, caplog):
    monkeypatch.setattr(terminal, "DEVICE", str(home / "none"))
    with notifying(home, notify_terminal=True) as rig:
        assert rig.notifier.targets == []
    assert "there is no terminal" in caplog.text
