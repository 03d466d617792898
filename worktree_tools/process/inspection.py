"""Queries about other processes, and their termination. No other module imports psutil."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

lazy import psutil

from worktree_tools.fs import stat_if_exists

TERMINATION_TIMEOUT_SECONDS = 2.0
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO in the Linux kernel.


class ProcessId(NamedTuple):
    """Identifies one process, although pids are reused over time and between PID namespaces."""

    pid: int
    start_time: float
    namespace: int | None = None  # None if unknown, or on a system without PID namespaces.


class ProcessInfo(NamedTuple):
    pid: int
    name: str
    has_terminal: bool


def _query_process[T](pid: int, query: Callable[[psutil.Process], T]) -> T | None:
    """Return the result of `query`, or None if the process has exited or may not be inspected."""
    # On macOS psutil raises SystemError or OSError for a process that exits during a query.
    with suppress(psutil.Error, OSError, SystemError):
        return query(psutil.Process(pid))
    return None


def _list_pids() -> list[int]:
    with suppress(psutil.Error, OSError):  # A macOS sandbox can deny the process list.
        return psutil.pids()
    return []


@cache
def get_pid_namespace() -> int | None:
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return None


def can_see_other_processes() -> bool:
    """Return False in a sandbox that hides the user's other processes.

    A development container has a PID namespace too, but the user's processes are inside it.
    """
    if get_pid_namespace() in (None, _INITIAL_PID_NAMESPACE):
        return len(_list_pids()) > 1
    is_session_leader_hidden = os.getsid(0) == 0
    is_root_read_only = os.statvfs("/").f_flag & os.ST_RDONLY
    return not (is_session_leader_hidden or is_root_read_only or get_process_name(1) == "bwrap")


def has_hidden_directory() -> bool:
    """Return whether a sandbox hides the working directory of one of this user's processes."""

    def read_capabilities(pid: int) -> int:
        return int(Path(f"/proc/{pid}/status").read_bytes().split(b"CapPrm:")[1].split()[0], 16)

    def is_hidden(process: psutil.Process) -> bool:
        if {*process.uids()} != {os.getuid()} or {*process.gids()} != {os.getgid()}:
            return False
        try:
            process.cwd()
        except psutil.AccessDenied:
            # Without any sandbox, Linux protects a process that has more capabilities, and one
            # that is not dumpable, such as sshd. The files of the latter in /proc belong to root.
            return sys.platform != "linux" or (
                os.stat(f"/proc/{process.pid}/status").st_uid == os.getuid()
                and not read_capabilities(process.pid) & ~read_capabilities(os.getpid())
                and process.status() != psutil.STATUS_ZOMBIE
            )
        return False

    # A process that is exiting or starting a program can be unreadable for a moment.
    return any(
        _query_process(pid, is_hidden) and _query_process(pid, is_hidden) for pid in _list_pids()
    )


def list_listening_ports() -> set[int]:
    """Return the TCP ports on which a process listens."""
    connections: list[Any] = []
    try:
        connections += psutil.net_connections("tcp")
    except psutil.Error, OSError:  # On macOS only root may list those of all processes.
        for pid in _list_pids():
            connections += _query_process(pid, lambda p: p.net_connections("tcp")) or ()
    return {item.laddr.port for item in connections if item.status == psutil.CONN_LISTEN}


def identify_process(pid: int) -> ProcessId | None:
    """Return the identity of the process `pid`, or None if it is not running."""

    def identify(process: psutil.Process) -> ProcessId | None:
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return ProcessId(pid, process.create_time(), get_pid_namespace())

    return _query_process(pid, identify)


def is_running(process: ProcessId, *, if_hidden: bool = True) -> bool:
    """Return whether `process` is running, or `if_hidden` if this process cannot see it."""
    if process.namespace not in (None, get_pid_namespace()):
        return if_hidden
    current = identify_process(process.pid)
    # Start times derive from the boot time, which shifts when the clock is adjusted.
    if current and abs(current.start_time - process.start_time) < 2:
        return True
    return if_hidden and process.namespace is None and not can_see_other_processes()


def describe_process(pid: int) -> ProcessInfo | None:
    return _query_process(pid, lambda p: ProcessInfo(pid, p.name(), p.terminal() is not None))


def get_process_name(pid: int) -> str | None:
    return _query_process(pid, psutil.Process.name)


def get_command_line(pid: int) -> list[str]:
    return _query_process(pid, psutil.Process.cmdline) or []


def get_process_environment(pid: int) -> dict[str, str] | None:
    return _query_process(pid, psutil.Process.environ)


def iterate_ancestor_pids() -> Iterator[int]:
    """Yield the pids of the ancestors of this process, the parent first."""
    pid: int | None = os.getppid()
    while pid:
        yield pid
        pid = _query_process(pid, psutil.Process.ppid)


def list_descendant_pids(pid: int) -> list[int]:
    return [child.pid for child in _query_process(pid, lambda p: p.children(recursive=True)) or ()]


def find_processes_in_directories(directories: Iterable[Path]) -> dict[Path, list[ProcessInfo]]:
    """Return the visible processes, this one included, that work in or below each directory."""
    processes: dict[Path, list[ProcessInfo]] = {directory: [] for directory in directories}

    # Inodes are compared because a file system may ignore case and Unicode form.
    @cache
    def get_inode(path: Path) -> tuple[int, int] | None:
        with suppress(OSError):
            status = stat_if_exists(path, follow_symlinks=True)
            return status and (status.st_dev, status.st_ino)
        return None

    for pid in _list_pids():
        if cwd := _query_process(pid, psutil.Process.cwd):
            inodes = {get_inode(path) for path in (Path(cwd), *Path(cwd).parents)} - {None}
            for directory, matches in processes.items():
                if get_inode(directory) in inodes and (info := describe_process(pid)):
                    matches.append(info)
    return processes


def is_directory_in_use(directory: Path) -> bool:
    """Return whether a visible process has its working directory or an open file in `directory`."""
    prefix = f"{os.path.realpath(directory)}/"

    def list_used_paths(process: psutil.Process) -> list[str]:
        if sys.platform != "linux":
            return [process.cwd(), *(file.path for file in process.open_files())]
        # psutil omits directory descriptors, and files that are mapped but closed.
        mappings = os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes()).splitlines()
        paths = [line[line.index("/") :] for line in mappings if " rw-s " in line and "/" in line]
        for descriptor in os.listdir(f"/proc/{process.pid}/fd"):
            with suppress(OSError):
                paths.append(os.readlink(f"/proc/{process.pid}/fd/{descriptor}"))
        return [process.cwd(), *paths]

    paths = (path for pid in _list_pids() for path in _query_process(pid, list_used_paths) or ())
    return any(f"{path}/".startswith(prefix) for path in paths)


def _sort_parents_first(processes: Iterable[ProcessId]) -> list[ProcessId]:
    """A parent that outlives its child may restart it, or go on to a script's next command."""
    return sorted(processes, key=lambda p: len(_query_process(p.pid, psutil.Process.parents) or ()))


def terminate_process_trees(is_selected: Callable[[int], bool]) -> None:
    """Terminate each process whose pid `is_selected` accepts, and its descendants.

    A process that outlives SIGTERM by `TERMINATION_TIMEOUT_SECONDS` receives SIGKILL. One that
    such a process starts meanwhile, such as the command of a trap, receives only that SIGKILL.
    """

    def send_signal(process: ProcessId, signal_number: int) -> bool:
        with suppress(OSError):
            if is_running(process, if_hidden=False):
                os.kill(process.pid, signal_number)
                return True
        return False

    signalled: set[ProcessId] = set()
    kill_time = time.monotonic() + TERMINATION_TIMEOUT_SECONDS
    try:
        # A process may start another during a search, so repeat until a search finds none.
        while time.monotonic() < kill_time + TERMINATION_TIMEOUT_SECONDS:
            pids = set(filter(is_selected, _list_pids())) - {p.pid for p in signalled}
            pids.update(*map(list_descendant_pids, pids))
            discovered = set(filter(None, map(identify_process, pids))) - signalled
            survivors = signalled if discovered else ()
            cleanup_pids = {pid for p in survivors for pid in list_descendant_pids(p.pid)}
            for process in _sort_parents_first(discovered):
                if process.pid not in cleanup_pids:
                    send_signal(process, signal.SIGTERM)
            signal_number = signal.SIGKILL if time.monotonic() > kill_time else 0
            previous, signalled = signalled | discovered, set()
            ordered = _sort_parents_first(previous) if signal_number else previous
            signalled.update(p for p in ordered if send_signal(p, signal_number))
            if not previous:
                break
            time.sleep(0.01)
    finally:  # A second Ctrl-C skips the remaining timeout.
        for process in _sort_parents_first(signalled):
            send_signal(process, signal.SIGKILL)


def lower_own_priority() -> None:
    """Give this process the lowest CPU and best-effort I/O priority."""
    with suppress(OSError):  # An agent's sandbox on macOS denies it.
        os.nice(19)
    if sys.platform == "linux":
        _query_process(os.getpid(), lambda process: process.ionice(psutil.IOPRIO_CLASS_BE, 7))
