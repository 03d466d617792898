"""A scenario that prints every kind of `--json` object of release 0.1.0."""

import json
import re

from tests.support import Checkout

CONFIG = """
[worktree]
copy = ["node_modules", ".env", "absent"]
[merge]
checks = ["test ! -e broken"]
"""


def collect_json_outputs(repo, program):
    """Return each object by a label, with paths and commit ids replaced by placeholders."""
    outputs = {}

    def record_output(label, checkout, *args):
        text = checkout.run(program, *args, status=None).stdout
        text = text.replace(str(repo.path.parent), "TMP").replace('"reflink"', '"copy"')
        outputs[label] = json.loads(re.sub(r"\b[0-9a-f]{40}\b", "OID", text))

    def run_and_record(label, *args, checkout=repo):
        record_output(label, checkout, *args, "--json")

    repo.commit({"Makefile": "test:\n\ttrue\n"})
    run_and_record("init", "init")
    repo.commit({".worktree-tools.toml": CONFIG})
    repo.write_files({"node_modules/a/index.js": "a", ".env": "A=1\n"})
    run_and_record("trust", "trust")
    run_and_record("install", "install", "--agent", "claude")
    run_and_record("new", "new", "good")
    good = Checkout(repo.path.parent / "app-worktrees/good")
    bad = repo.add_worktree("bad")
    bad.commit({"broken": ""})
    good.commit({"work": "done\n"})
    run_and_record("setup", "setup", checkout=good)
    run_and_record("path", "path", "good")
    run_and_record("cd", "cd", "good")
    run_and_record("env", "env", "good")
    run_and_record("diff", "diff", "good")
    run_and_record("apply", "apply", "good")
    (repo / "work").unlink()
    run_and_record("check passed", "check", checkout=good)
    run_and_record("check failed", "check", checkout=bad)
    run_and_record("notes first", "notes", "--session", "one", checkout=bad)
    run_and_record("list", "list")
    run_and_record("merge dry run", "merge", "--dry-run", "good")
    run_and_record("merge refused", "merge", "bad")
    run_and_record("merge", "merge", "good")
    bad.run_git("switch", "-c", "other")
    bad.write_files({"README": "edited\n"})
    run_and_record("notes", "notes", "--session", "one", checkout=bad)
    run_and_record("session rename", "session", "rename", "one", "Title")
    run_and_record("session list", "session", "list")
    run_and_record("session release", "session", "release", "one")
    run_and_record("session fork", "session", "fork", "one", "--name", "fork")
    run_and_record("session move", "session", "move", "one", repo.path)
    run_and_record("session delete", "session", "delete", "one")
    run_and_record("clean", "clean")
    run_and_record("remove refused", "remove", "other")
    run_and_record("remove", "remove", "--force", "other")
    repo.run(program, "setup", "--wait")
    run_and_record("trash", "trash")
    run_and_record("restore", "restore", "other")
    run_and_record("log", "log")
    run_and_record("trash emptied", "trash", "--empty")
    record_output("run", repo, "run", "--json", "--name", "Task", "--", "true")
    run_and_record("hook", "hook", "post-merge", "0")
    run_and_record("shell-init", "shell-init", "bash")
    run_and_record("doctor", "doctor")
    run_and_record("error", "path", "unknown")
    run_and_record("usage error", "new")
    run_and_record("uninstall", "uninstall")
    return outputs
