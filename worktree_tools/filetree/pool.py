"""A process pool for recursive directory tasks.

Work that fits in one batch never leaves this process. `ProcessPoolExecutor` is not used because
its import costs 27 ms, and because forked workers must inherit the caller's locks.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple, Protocol
lazy import selectors
lazy import subprocess

from worktree_tools.filetree import platform

_BATCH_ENTRY_COUNT = 1000
_MAX_WORKER_COUNT = 8
_WORKER_SCRIPT = f"from {__name__} import serve_standard_streams; serve_standard_streams()"

# The argument is the number of entries visited so far.
type ProgressCallback = Callable[[int], None]


class Job[Task, Result](Protocol):
    def visit(self, task: Task, pending_tasks: list[Task], results: list[Result]) -> int:
        """Perform one task, append to both lists, and return the number of entries visited."""


class _Batch[Task, Result](NamedTuple):
    pending_tasks: list[Task]
    results: list[Result]
    entry_count: int


class _Worker(NamedTuple):
    request_pipe: IO[bytes]
    response_pipe: IO[bytes]


def run_job[Task, Result](
    job: Job[Task, Result], tasks: list[Task], on_progress: ProgressCallback | None = None
) -> list[Result]:
    """Run `tasks`, and the tasks that they add, on all cores. The results are unordered."""
    tasks, results, entry_count = _run_batch(job, tasks)
    if not tasks:
        return results
    worker_count = min(os.process_cpu_count() or 1, _MAX_WORKER_COUNT)
    start_worker = _fork_worker if is_fork_safe() else _spawn_worker
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        idle_workers = [stack.enter_context(start_worker(job)) for _ in range(worker_count)]
        for worker in idle_workers:
            selector.register(worker.response_pipe, selectors.EVENT_READ, worker)
        while tasks or len(idle_workers) < worker_count:
            if on_progress:
                on_progress(entry_count)
            while tasks and idle_workers:
                task_count = -(-len(tasks) // (2 * worker_count))
                _send_message(idle_workers.pop().request_pipe, tasks[-task_count:])
                del tasks[-task_count:]
            for key, _ in selector.select():
                batch: _Batch[Task, Result] = _receive_batch(key.data)
                tasks += batch.pending_tasks
                results += batch.results
                entry_count += batch.entry_count
                idle_workers.append(key.data)
    return results


def serve_standard_streams() -> None:
    """Run as a spawned worker, whose first message is the job."""
    _serve_requests(pickle.load(sys.stdin.buffer), sys.stdin.buffer, sys.stdout.buffer)


def is_fork_safe() -> bool:
    """A forked child can deadlock on macOS, and in any process that has a second thread."""
    try:
        return platform.IS_LINUX and len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def _run_batch[Task, Result](job: Job[Task, Result], tasks: list[Task]) -> _Batch[Task, Result]:
    results: list[Result] = []
    entry_count = 0
    while tasks and entry_count < _BATCH_ENTRY_COUNT:
        entry_count += job.visit(tasks.pop(), tasks, results)
    return _Batch(tasks, results, entry_count)


def _serve_requests[Task, Result](
    job: Job[Task, Result], request_pipe: IO[bytes], response_pipe: IO[bytes]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError):
        while True:
            tasks = pickle.load(request_pipe)
            try:
                response: object = _run_batch(job, tasks)
            except Exception as error:  # The parent process raises it.
                response = error
            _send_message(response_pipe, response)


def _send_message(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _receive_batch[Task, Result](worker: _Worker) -> _Batch[Task, Result]:
    try:
        response: _Batch[Task, Result] | Exception = pickle.load(worker.response_pipe)
    except EOFError, pickle.UnpicklingError:
        raise OSError("A worker process exited before it had completed its tasks") from None
    if isinstance(response, Exception):
        raise response
    return response


@contextmanager
def _fork_worker[Task, Result](job: Job[Task, Result]) -> Iterator[_Worker]:
    request_reader, request_writer = os.pipe()
    response_reader, response_writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        # The child keeps our locks. If we are killed, the next holder waits until it has exited.
        try:
            os.close(request_writer)
            os.close(response_reader)
            with open(request_reader, "rb") as requests, open(response_writer, "wb") as responses:
                _serve_requests(job, requests, responses)
        finally:
            os._exit(0)
    os.close(request_reader)
    os.close(response_writer)
    try:
        with open(request_writer, "wb") as requests, open(response_reader, "rb") as responses:
            yield _Worker(requests, responses)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@contextmanager
def _spawn_worker[Task, Result](job: Job[Task, Result]) -> Iterator[_Worker]:
    arguments = [sys.executable, "-P", "-c", _WORKER_SCRIPT]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin
        assert process.stdout
        try:
            _send_message(process.stdin, job)
            yield _Worker(process.stdin, process.stdout)
        finally:
            process.kill()
