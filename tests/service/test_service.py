"""`unstall service`, in a fresh HOME, with only stand-ins for the service managers on PATH."""

import os
import plistlib
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support import needs
from tests.support.proxy import wait_until
from unstall.admin import registry
from unstall.cli import dispatch
from unstall.errors import SetupError
from unstall.service import steps
from unstall.service.launchd import Launchd
from unstall.service.manager import Service
from unstall.service.systemd import Systemd

ODD = "my 100% $HOME; é"


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "user"
    (home / "bin").mkdir(parents=True)
    for name in ("systemctl", "launchctl"):
        stand_in = home / "bin" / name
        script = Path(__file__).with_name("managers.py")
        stand_in.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" {name} "$@"\n')
        stand_in.chmod(0o755)
    monkeypatch.setattr(steps, "this_systems_manager", Systemd)
    environment = {"HOME": home, "PATH": home / "bin", "XDG_CONFIG_HOME": home / ".config", "UNSTALL_HOME": home / "d"}
    with patch.dict(os.environ, {name: str(value) for name, value in environment.items()}, clear=True):
        yield home
    if (home / "pid").exists():
        os.kill(int((home / "pid").read_text()), signal.SIGKILL)


def service(*arguments):
    return dispatch.run(["service", *map(str, arguments)], ["service"])


def verbs(home):
    calls = [line.replace(" --user", "").split()[1] for line in (home / "calls").read_text().splitlines()]
    return [verb for verb in calls if verb not in ("show", "print")]


@pytest.mark.parametrize(
    ("manager", "expected"),
    [
        (Systemd, ["daemon-reload", "enable", "restart", "disable", "daemon-reload"]),
        (Launchd, ["bootout", "enable", "bootstrap", "bootout"]),
    ],
)
def test_the_file_starts_a_real_proxy_and_uninstall_takes_both_away(home, monkeypatch, capsys, manager, expected):
    monkeypatch.setattr(steps, "this_systems_manager", manager)
    monkeypatch.setattr(steps, "START_SECONDS", 120)
    monkeypatch.chdir(home)
    (home / "really").touch()
    (home / "my config.toml").write_text('listen = "127.0.0.1:0"\nadmin = "127.0.0.1:0"\n')
    assert service("status") == 1
    assert service("install", "--config", "my config.toml") == 0, (home / "log").read_text()
    [proxy] = registry.running(home / "d")
    assert f"process {proxy.pid}, listening on {proxy.proxy}" in capsys.readouterr().out
    assert service("status") == 0

    assert service("uninstall") == 0
    wait_until(lambda: not registry.running(home / "d"))
    assert (manager().file.exists(), (home / "d/ca.pem").exists(), verbs(home)) == (False, True, expected)
    assert service("uninstall") == 0


def test_a_service_that_does_not_start_is_no_success(home, capsys):
    assert (service("install"), service("status")) == (1, 1)
    assert "is failed (failed), and no proxy" in capsys.readouterr().out


def test_variables_that_the_service_will_lack_are_named_and_never_copied(home, capsys):
    (home / ".config/unstall").mkdir(parents=True)
    (home / ".config/unstall/service.env").write_text("NO_PROXY=localhost\n")
    os.environ.update(https_proxy="http://me:sesame@corp.test:1", UNSTALL_TOKEN="sesame", NO_PROXY="localhost")
    service("install")
    output = capsys.readouterr()
    assert "this shell's UNSTALL_TOKEN, https_proxy; put" in output.err
    assert "sesame" not in output.out + output.err + Systemd().file.read_text()


@pytest.mark.parametrize("step", ["install", "uninstall"])
def test_a_unit_of_the_users_own_is_left_alone(home, step):
    file = Systemd().file
    file.parent.mkdir(parents=True)
    file.write_text("[Service]\n")
    with pytest.raises(SetupError, match="not written by unstall"):
        service(step)
    assert file.read_text() == "[Service]\n"


@pytest.mark.parametrize(
    ("script", "said"),
    [("#!/bin/sh\necho Failed to connect to bus >&2; exit 1", "Failed to connect to bus"), (None, "cannot run")],
)
def test_with_no_user_manager_nothing_is_written(home, script, said):
    if script:
        (home / "bin/systemctl").write_text(script)
    else:
        (home / "bin/systemctl").unlink()
    with pytest.raises(SetupError, match=said):
        service("install")
    assert not Systemd().file.exists()


def odd_service(folder, *arguments):
    (folder / ODD).mkdir()
    program = folder / ODD / "printenv"
    program.symlink_to(needs.program("printenv"))
    variables = folder / ODD / "service.env"
    variables.write_text("KEY=sesame\n")
    return Service(
        command=[str(program), *arguments], search_path=f"/a b:{ODD}", variables_file=variables, stop_seconds=35
    )


def test_systemd_accepts_the_unit_whatever_the_paths_hold(tmp_path):
    analyze = needs.program("systemd-analyze")
    unit = tmp_path / "unstall.service"
    good = Systemd().render(odd_service(tmp_path, "--home", f"/{ODD}\"'\\\n"))

    def verify(content):
        unit.write_bytes(content)
        environment = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "PATH": os.defpath}
        done = subprocess.run([analyze, "--user", "verify", unit], env=environment, capture_output=True, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if "unstall.service" in line]

    assert verify(good) == (0, [])
    assert verify(good.replace(b"on-failure", b"sometimes"))[1]


def test_launchd_reads_the_variables_file_at_each_start(tmp_path):
    agent = plistlib.loads(Launchd().render(odd_service(tmp_path, "KEY")))
    assert subprocess.check_output(agent["ProgramArguments"], env={}) == b"sesame\n"
    assert agent["KeepAlive"] == {"SuccessfulExit": False}
