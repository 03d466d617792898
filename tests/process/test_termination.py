"""The order in which a process tree is terminated. Every process here is started by the test."""

import os
import signal
import subprocess
from contextlib import suppress

from worktree_tools.process import inspection


def test_parent_is_signalled_before_its_child(monkeypatch):
    depth = 6
    script = 'echo $$; if [ "$1" -gt 1 ]; then sh -c "$0" "$0" $(($1 - 1)); else exec sleep 600; fi'
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    signalled_pids, send_signal = [], os.kill

    def record_signal(pid, signal_number):
        if signal_number == signal.SIGTERM:
            signalled_pids.append(pid)
        send_signal(pid, signal_number)

    with subprocess.Popen(["sh", "-c", script, script, str(depth)], **options) as root:
        try:
            pids = [int(root.stdout.readline()) for _ in range(depth)]
            monkeypatch.setattr(os, "kill", record_signal)
            inspection.terminate_process_trees(root.pid.__eq__)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(root.pid, signal.SIGKILL)
    assert (signalled_pids, root.returncode) == (pids, -signal.SIGTERM)
