"""Edits and queries that the tests of parallel work share."""

import json

NUMBERED_LINES = "".join(f"{number}\n" for number in range(1, 21))


def replace_line(checkout, number, text, name="f"):
    lines = (checkout / name).read_text().splitlines()
    lines[number - 1] = text
    (checkout / name).write_text("".join(f"{line}\n" for line in lines))


def commit_line(checkout, number, text):
    replace_line(checkout, number, text)
    return checkout.commit(message=text)


def list_conflicts(checkout, *args):
    conflicts = checkout.run_json("conflicts", *args)["conflicts"]
    return {(*item["branches"], item["path"], item["kind"]) for item in conflicts}


def get_row(checkout, branch):
    return next(row for row in checkout.run_json("list")["worktrees"] if row["branch"] == branch)


def run_sync(checkout, *args, status=0, **options):
    """Return the action or else the reason of each branch."""
    results = checkout.run_json("sync", *args, status=status, **options)["results"]
    assert all(result["synced"] == (result["reason"] is None) for result in results)
    return {result["branch"]: result["action"] or result["reason"] for result in results}


def list_subjects(checkout, revisions):
    return checkout.run_git("log", "--format=%s", "--reverse", revisions).splitlines()


def read_file_states(directory):
    """Return the modification time and size of every file that is not our own state."""
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_size)
        for path in directory.rglob("*")
        if not path.is_dir()
        and not {"worktree-tools", "wtt"} & set(path.relative_to(directory).parts)
    }


def send_agent_event(checkout, event, session_id="agent"):
    payload = {"session_id": session_id, "cwd": str(checkout.path), "hook_event_name": event}
    return checkout.run_wtt("agent", "claude", input=json.dumps(payload)).stdout
