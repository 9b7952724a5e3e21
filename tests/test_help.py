"""What `--help` shows."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.proxy import UNSTALL, clean_environment
from unstall.cli.main import COMMANDS


def help_text(folder, *command):
    return subprocess.check_output([UNSTALL, *command, "--help"], env=clean_environment(folder), text=True, timeout=60)


def test_each_command_is_listed_with_a_whole_sentence(tmp_path):
    listing = help_text(tmp_path).partition("Commands:")[2]
    assert tuple(re.findall(r"^  (\w+) .*[^.]\.$", listing, re.MULTILINE)) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(tmp_path, command):
    assert f"Usage: unstall {command}" in help_text(tmp_path, command)


def test_fish_completes_commands_and_flags(tmp_path):
    fish = needs.program("fish")
    script = """
        unstall --show-completion | source
        complete -C 'unstall service un'
        complete -C 'unstall run --hedge-a'
    """
    environment = clean_environment(tmp_path) | {"PATH": f"{Path(UNSTALL).parent}:/usr/bin:/bin"}
    offered = subprocess.check_output([fish, "--no-config", "-c", script], env=environment, text=True, timeout=120)
    assert [line.split()[0] for line in offered.splitlines()] == ["uninstall", "--hedge-after"]
