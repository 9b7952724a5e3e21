"""Stand-ins for systemctl and launchctl: `python managers.py NAME ARGUMENTS`. Each call is noted in ~/calls.

They start the real command of the real file, but only if the test has made ~/really.
"""

import os
import plistlib
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

HOME = Path.home()
PID = HOME / "pid"


def start(command):
    if (HOME / "really").exists():
        with (HOME / "log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=HOME, env={"HOME": str(HOME)})
        PID.write_text(str(process.pid))


def stop():
    if PID.exists():
        os.kill(int(PID.read_text()), signal.SIGTERM)
        PID.unlink()


def systemctl(_user, verb, *_):
    if verb == "restart":
        unit = (HOME / ".config/systemd/user/unstall.service").read_text()
        start(shlex.split(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1]))
    elif verb == "disable":
        stop()
    elif verb == "show" and PID.exists():
        print(f"MainPID={PID.read_text()}\nActiveState=active\nSubState=running")
    elif verb == "show":
        print("MainPID=0\nActiveState=failed\nSubState=failed")


def launchctl(verb, target, file=None):
    if verb == "bootstrap":
        start(plistlib.loads(Path(file).read_bytes())["ProgramArguments"])
    elif verb == "bootout":
        stop()
    elif verb == "print" and target.endswith("unstall"):
        if not PID.exists():
            sys.exit(113)
        print(f"{target} = {{\n\tstate = running\n\tpid = {PID.read_text()}\n}}")


with (HOME / "calls").open("a") as calls:
    print(*sys.argv[1:], file=calls)
{"systemctl": systemctl, "launchctl": launchctl}[sys.argv[1]](*sys.argv[2:])
