"""A stand-in agent: `agent.py CODE CALL...` makes each call to $OPENAI_BASE_URL and exits with CODE.

A call is `main` (offers tools), `title` (does not), `hold` (waits for a line on stdin) or `kill:SIGNAL`.
The code `auto` is 1 if the last request failed. Each request prints `whole` or `failed`.
"""

import http.client
import json
import os
import signal
import sys
import urllib.request

TOOLS = [{"type": "function", "function": {"name": "bash"}}]


def ask(**more):
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hello"}], **more}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    try:
        with urllib.request.urlopen(request) as response:
            return b"[DONE]" in response.read()
    except (OSError, http.client.HTTPException):
        return False


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    code, *calls = sys.argv[1:]
    whole = True
    for call in calls:
        if call == "hold":
            print("holding", flush=True)
            sys.stdin.readline()
        elif call.startswith("kill:"):
            os.kill(os.getpid(), signal.Signals[call.removeprefix("kill:")])
        else:
            whole = ask(tools=TOOLS) if call == "main" else ask(model="small")
            print("whole" if whole else "failed", flush=True)
    sys.exit(int(not whole) if code == "auto" else int(code))
