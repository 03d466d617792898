"""Every step of a task, at the usual size and with each dimension ten times as large."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from benchmarks.bench_agents import HOOK_COMMAND, build_edit_call, build_payload, build_shell_call
from benchmarks.harness import Comparison
from worktree_tools.storage.paths import RepositoryPaths

SCALE_FACTOR = 10


class RepositorySize(NamedTuple):
    files: int = 5000
    worktrees: int = 4
    changes: int = 50  # Files that each task changes.
    commits: int = 2000  # A quarter as many remote branches exist.


def run_benchmark(context):
    usual_size = context.select_size(RepositorySize(), RepositorySize(500, 1, 1, 8))
    usual_times = measure_steps(context, "usual", usual_size)
    scaled_times = {
        name: measure_steps(context, name, usual_size._replace(**{name: value * SCALE_FACTOR}))
        for name, value in usual_size._asdict().items()
    }
    for step, usual_seconds in usual_times.items():
        seconds, dimension = max((times[step], name) for name, times in scaled_times.items())
        name = f"{step}, {SCALE_FACTOR} times the {dimension}"
        yield Comparison(name, "the usual size", seconds, usual_seconds, max_ratio=SCALE_FACTOR)


def measure_steps(context, name, size):
    """Return the median time of each step, in a new repository of `size`."""
    scenario = TaskScenario(context, name, size)
    for _ in range(context.repeat_count):
        scenario.run_task()
    return {step: statistics.median(times) for step, times in scenario.times.items()}


class TaskScenario:
    def __init__(self, context, name, size):
        self.context, self.size = context, size
        self.times = defaultdict(list)
        self.repository = context.create_repository(name, size.files)
        self._task_count = 0
        self._create_history(name)
        context.run_command(self.repository, "wtt install")
        self.siblings = [self._create_task() for _ in range(size.worktrees)]

    def run_task(self):
        main = self.repository
        task = self._create_task("`wtt new`", "wtt new {name}")
        plain_task = self._create_task("`git worktree add`")
        stacked_task = self._create_task("`wtt new --base`", f"wtt new {{name}} --base {task.name}")
        for sibling in self.siblings:
            self._edit_files(sibling, "uncommitted")
        self._settle()
        self._run_agent_turn(task)
        for command in ("list", "conflicts", "diff", "check", "doctor", "log"):
            self._time_step(f"`wtt {command}`", task, f"wtt {command}")
        self._time_step("`wtt exec --all`", main, "wtt exec --all -- true")
        self._time_step("`wtt run --in`", main, f"wtt run --in {task.name} -- true")
        self._time_step("`git commit`", task, "git commit -qam more")
        self._time_step("`wtt push`", task, "wtt push")
        self._time_step("`wtt merge`", main, f"wtt merge {task.name}")
        self._time_step("`git merge`", main, f"git merge --no-edit {plain_task.name}")
        assert not task.exists()
        assert not plain_task.exists()
        for sibling in self.siblings:
            self.context.run_command(sibling, "git reset -q --hard")
        self._settle()
        self._time_step("`wtt sync --all`", main, "wtt sync --all")
        self._time_step("`wtt remove`", main, f"wtt remove {stacked_task.name}")
        self._time_step("`wtt restore`", main, f"wtt restore {stacked_task.name}")
        self._time_step("`wtt clean`", main, "wtt clean")
        self._time_step("`git rebase` of the target", main, f"git rebase {stacked_task.name}")

    def _run_agent_turn(self, task):
        def time_hook(step, event, **fields):
            payload = build_payload(task, event, str(task), **fields)
            self._time_step(f"Agent hook, {step}", task, HOOK_COMMAND, payload)

        self._edit_files(task, "uncommitted")
        time_hook("start of a session", "SessionStart")
        time_hook("start of a turn", "UserPromptSubmit")
        time_hook("before the first edit", "PreToolUse", **build_edit_call(".gitignore"))
        reset_call = build_shell_call("git reset --hard")
        time_hook("before `git reset`", "PreToolUse", **reset_call)
        self.context.run_command(task, "git reset -q --hard")
        time_hook("after `git reset`", "PostToolUse", **reset_call)
        time_hook("end of a turn", "Stop")
        self.context.run_command(task, HOOK_COMMAND, build_payload(task, "SessionEnd", str(task)))
        self._time_step("`wtt undo`", task, "wtt undo")
        assert self.context.run_command(task, "git status --porcelain")

    def _time_step(self, step, directory, command, stdin=""):
        self.times[step].append(self.context.time_command(directory, command, stdin))

    def _create_history(self, name):
        commit = "commit refs/heads/main\nmark :{0}\ncommitter B <> {0} +0000\ndata 0\n"
        stream = [commit.format(1), "from refs/heads/main^0\n"]
        for mark in range(2, self.size.commits):
            stream += [commit.format(mark), f"M 644 inline log\ndata <<E\n{mark}\nE\n"]
            if mark % 4 == 0:
                stream.append(f"reset refs/remotes/origin/branch{mark}\nfrom :{mark}\n")
        self.context.run_command(self.repository, "git fast-import --quiet", "".join(stream))
        (self.repository / ".worktree-tools.toml").write_text('[merge]\nchecks = ["true"]\n')
        self.context.run_command(
            self.repository,
            "git reset -q --hard; git add -A; git commit -qm configure; git gc -q;"
            f"git init -q --bare ../{name}.git; git remote add origin ../{name}.git;"
            "git push -q origin 'refs/remotes/origin/*:refs/heads/*'; git push -qu origin main;"
            f"git -C ../{name}.git pack-refs --all",
        )

    def _create_task(self, step=None, command="git worktree add -q {path}"):
        """Return a new worktree with one commit."""
        self._task_count += 1
        path = self.repository.with_name(f"{self.repository.name}-worktrees")
        path /= f"task{self._task_count}"
        command = command.format(name=path.name, path=path)
        if step:
            self._settle()
            self._time_step(step, self.repository, command)
        else:
            self.context.run_command(self.repository, command)
        self._edit_files(path, "committed")
        self.context.run_command(path, "git add -A; git commit -qm work")
        return path

    def _edit_files(self, task, text):
        (task / task.name).mkdir(exist_ok=True)
        for index in range(self.size.changes):
            (task / task.name / f"file{index}.js").write_text(f"// {text} {index}\n" * 20)

    def _settle(self):
        """Finish the background work, and refresh each index, as a user's pause would."""
        RepositoryPaths(self.repository / ".git").creation_log.unlink(missing_ok=True)
        refresh = 'for path in . ../"${PWD##*/}"-worktrees/task*; do git -C "$path" status; done'
        self.context.run_command(self.repository, f"wtt setup --wait; sleep 1; {refresh}")
