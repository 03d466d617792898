"""A project with a controllable check, and concurrent callers of `wtt merge`."""

import json
import os
import subprocess
import sys

from tests.support import BIN_DIRECTORY, Checkout, wait_until

# The file `bad` fails the check, `left` and `right` fail it together, and `hold` blocks it.
CHECK_SCRIPT = """\
echo "$(ls | xargs)" >> "$HOME/runs"
if [ -e hold ]; then
    echo $$ > "$HOME/pid.new" && mv "$HOME/pid.new" "$HOME/holding"
    until [ -e "$HOME/go" ]; do sleep 0.02; done
fi
if [ -e bad ]; then echo "the file is bad"; exit 3; fi
[ ! -e left ] || [ ! -e right ]
"""
# Blocks like a command that hangs, after it has advanced the clock of `_SIMULATED_CLOCK_PROGRAM`.
HANG_SCRIPT = '{ echo $$ > "$HOME/pid"; printf x >> "$HOME/clock"; exec sleep 600; }'
_SIMULATED_CLOCK_PROGRAM = """
import os, time
read_real_clock, path = time.monotonic, os.path.expanduser("~/clock")
time.monotonic = lambda: read_real_clock() + 1000 * os.path.getsize(path)
from worktree_tools.cli.main import main
main()
"""


class Project(Checkout):
    def __init__(self, repo, home):
        super().__init__(repo.path)
        self.home = home
        self.callers = []
        self.check_worktree = self.path.parent / f"{self.path.name}-worktrees" / "_merge-check"

    def configure_check(self, extra_toml=""):
        self.write_files({"check.sh": CHECK_SCRIPT})
        self.configure(f'[merge]\nchecks = ["sh check.sh"]\n{extra_toml}')
        return self

    def configure_commands(self, *checks, merge_toml="", worktree_toml=""):
        merge_table = f"[merge]\nchecks = {json.dumps(checks)}\n{merge_toml}\n"
        self.configure(f"[worktree]\n{worktree_toml}\n{merge_table}")
        return self

    def create_branch(self, name, files=None, start="main"):
        """Create a branch with one commit and no worktree. By default it adds the file `name`."""
        script = "commit refs/heads/draft\ncommitter T <t@example.invalid> 0 +0000\n"
        script += f"data {len(name.encode())}\n{name}\nfrom {start}^0\n"
        for path, text in (files or {name: name}).items():
            addition = f"M 644 inline {path}\ndata {len((text or '').encode())}\n{text}\n"
            script += f"D {path}\n" if text is None else addition
        self.run_git("fast-import", "--quiet", input=script)
        self.run_git("update-ref", "-m", f"commit: {name}", f"refs/heads/{name}", "draft")
        self.run_git("update-ref", "-d", "refs/heads/draft")
        return self.get_tip(name)

    def get_tip(self, name="main"):
        return self.run_git("rev-parse", f"refs/heads/{name}")

    def list_files(self, revision="refs/heads/main"):
        return set(self.run_git("ls-tree", "-r", "--name-only", revision).split("\n"))

    def list_check_runs(self):
        """Return the set of files that each run of the check saw."""
        log = self.home / "runs"
        return [set(line.split()) for line in log.read_text().splitlines()] if log.exists() else []

    def merge_branches(self, *args, status=0, **options):
        return self.run_json("merge", *args, status=status, **options)["results"]

    def merge_for_reasons(self, *args, **options):
        return [result["reason"] for result in self.merge_branches(*args, status=None, **options)]

    def merge_with_simulated_clock(self, *args):
        """Return the results of a merge in which each run of `HANG_SCRIPT` takes 1,000 seconds."""
        (self.home / "clock").touch()
        program = (sys.executable, "-P", "-c", _SIMULATED_CLOCK_PROGRAM)
        return json.loads(self.run(*program, "merge", "--json", *args, status=1).stdout)["results"]

    def read_state(self):
        """Return everything that a refusal must leave unchanged."""
        refs = self.run_git("for-each-ref", "refs/heads")
        return refs, self.run_git("status", "--porcelain"), (self / ".git/MERGE_HEAD").exists()

    def start_caller(
        self, *args, program=(BIN_DIRECTORY / "wtt", "merge", "--json"), env=None, cwd=None
    ):
        prefix = self.home / f"caller{len(self.callers)}"
        stdout_path, stderr_path = prefix.with_suffix(".out"), prefix.with_suffix(".err")
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            caller = subprocess.Popen(
                [*program, *args],
                cwd=cwd or self.path,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        caller.stdout_path, caller.stderr_path = stdout_path, stderr_path
        self.callers.append(caller)
        return caller

    def start_queued_caller(self, *args, **options):
        """Start a caller, and wait until it reports its position in the queue."""
        caller = self.start_caller(*args, **options)
        wait_until(lambda: "at position" in caller.stderr_path.read_text())
        return caller

    def wait_for_blocked_check(self):
        """Wait until a check blocks on the file `hold`, and return its pid."""
        wait_until((self.home / "holding").exists)
        pid = int((self.home / "holding").read_text())
        (self.home / "holding").unlink()
        return pid

    def unblock_checks(self):
        (self.home / "go").touch()

    def kill_callers(self):
        self.unblock_checks()
        for caller in self.callers:
            caller.kill()
            caller.wait()


def wait_for_result(caller):
    caller.wait(120)
    stderr = caller.stderr_path.read_text()
    assert "Traceback" not in stderr, stderr
    (result,) = json.loads(caller.stdout_path.read_text())["results"]
    return result
