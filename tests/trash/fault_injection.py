"""`fault_injection.py N ARGS...` runs `wtt ARGS`, and sends itself SIGKILL before write N."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

from worktree_tools.cli.main import main

WRITE_EVENTS = {
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.mkdir",
    "shutil.copyfile",
    "subprocess.Popen",
}
remaining_event_count = int(sys.argv.pop(1))


def keep_output_open_until_git_exits():
    """Make the caller wait for the git processes that outlive the kill, as it waits for EOF.

    They could otherwise hold a lock, or use the worktree, during the test's next command.
    """
    children = psutil.Process().children()
    if children and os.fork() == 0:
        os.closerange(3, 4096)  # The locks and pipes of the killed process.
        for child in children:
            with suppress(psutil.NoSuchProcess):
                while child.name() == "git" and child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)
        os._exit(0)


def count_event(event, args):
    global remaining_event_count
    if event == "os.mkdir" and os.path.isdir(args[0]):
        return
    if event in WRITE_EVENTS:
        remaining_event_count -= 1
        if remaining_event_count == 0:
            keep_output_open_until_git_exits()
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(count_event)
main()
