"""A full-screen program that notes in ./events whatever reaches it.

Keys: `r` makes a request, `z` stops this process alone, as agents that read Ctrl-Z as a key do, and `q` quits.
"""

import curses
import os
import signal

from agent import TOOLS, ask


def note(text):
    with open("events", "a") as events:
        events.write(f"{text}\n")


def main(screen):
    signal.signal(signal.SIGINT, lambda *_: note("SIGINT"))
    signal.signal(signal.SIGCONT, lambda *_: note("SIGCONT"))
    screen.timeout(50)
    screen.addstr(0, 0, "FULL SCREEN")
    screen.refresh()
    note(f"ready {os.getpid()} {os.getppid()}")
    while (key := screen.getch()) != ord("q"):
        if key == curses.KEY_RESIZE:
            note("size {}x{}".format(*screen.getmaxyx()))
        elif key == ord("r"):
            note("whole" if ask(tools=TOOLS) else "failed")
        elif key == ord("z"):
            curses.endwin()
            os.kill(os.getpid(), signal.SIGSTOP)
            screen.refresh()


curses.wrapper(main)
