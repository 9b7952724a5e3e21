"""`unstall mitmweb`"""

import os
import sys
from pathlib import Path

import typer

from unstall import addons

# An installer such as pipx puts only our own command on the PATH, and another mitmweb would lack our package.
_START = "import sys; from mitmproxy.tools.main import mitmweb; sys.argv[0] = 'mitmweb'; mitmweb()"


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(mitmweb)


def mitmweb(context: typer.Context) -> None:
    """Start mitmweb with the guard, to read the requests.

    Every argument goes to mitmweb, such as --set unstall_idle_timeout=120s. --options lists its options and ours.
    """
    script = Path(addons.__file__).with_name("stall_guard.py")
    # By itself mitmweb would listen on every interface.
    ours = ["--listen-host", "127.0.0.1", "--scripts", str(script)]
    os.execv(sys.executable, [sys.executable, "-P", "-c", _START, *ours, *context.args])
