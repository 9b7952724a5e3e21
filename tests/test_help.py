"""What `--help` shows."""

import re
import subprocess

import pytest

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
