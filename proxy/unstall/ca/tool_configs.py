"""The CAs that git, the AWS tools and pip are given in their own config files.

Our variables override those settings, so the bundle has to hold what they name.
"""

import configparser
import logging
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

log = logging.getLogger(__name__)

GIT_SECONDS = 5


def of_git(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each setting and the file that it names, for the user and for the repository that we are in."""
    command = ["git", "config", "--null", "--type=path", "--get-regexp", r"^http\.(.*\.)?sslca(info|path)$"]
    try:
        done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_SECONDS)
    except FileNotFoundError:
        return
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("cannot ask git for its http.sslCAInfo (%s); give that file to --upstream-ca", error)
        return
    for entry in os.fsdecode(done.stdout).split("\0"):
        # The key is left out, as its URL can hold a password.
        file = entry.partition("\n")[2]
        if file:
            yield "git's http.sslCAInfo", file


def of_aws_and_pip(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each setting and the file that it names."""
    places = [(environ.get("AWS_CONFIG_FILE"), "ca_bundle"), (environ.get("PIP_CONFIG_FILE"), "cert")]
    if home := environ.get("HOME"):
        places.append((f"{home}/.aws/config", "ca_bundle"))
        pip_folders = ("/etc", f"{home}/.pip", f"{home}/.config/pip", f"{home}/Library/Application Support/pip")
        places += [(f"{folder}/pip.conf", "cert") for folder in pip_folders]
    for file, key in places:
        if file and os.path.isfile(file):
            yield from _in_ini(Path(file), key)
    if file := environ.get("PIP_CERT"):
        yield "PIP_CERT", file


def _in_ini(file: Path, key: str) -> Iterator[tuple[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(file.read_text("utf-8-sig", errors="replace"))
    except (OSError, configparser.Error) as error:
        # The error's own words quote the line, which can hold a key.
        log.warning("cannot look for `%s` in %s (%s)", key, file, type(error).__name__)
        return
    for section in parser.values():
        if name := section.get(key):
            yield f"`{key}` in {file}", os.path.expanduser(name)
