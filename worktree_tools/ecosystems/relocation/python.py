"""Relocating a virtualenv, which names itself in scripts and the project in editable installs."""

import json
import os
import re
import shlex
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
lazy import csv
lazy import ctypes
lazy import io
lazy from urllib.parse import quote, unquote

from worktree_tools.ecosystems.parsing import READ_ERRORS, parse_json, read_bytes, read_text
from worktree_tools.ecosystems.python.environments import CONDA_ORIGIN_FILE_NAME, list_site_packages
from worktree_tools.ecosystems.relocation.rewriter import (
    InstallDirectory,
    Location,
    PathRewriter,
    quote_for_shell,
    quote_for_string_literal,
    quote_nothing,
    read_exact_text,
)
from worktree_tools.fs import list_directory, stat_if_exists

# A shebang cannot contain a space or be longer than this, so installers then go through sh.
_MAX_SHEBANG_BYTES = 127
_SHEBANG = (
    r"#!/bin/sh\n'''exec' (?P<command>.*) \"\$0\" \"\$@\"\n' '''.*\n"
    r"|#!\"?(?P<python>/.*/bin/(?:python|pypy)[^/\s\"]*)\"?(?P<options>.*)\n"
)
_UV_KEY_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
# From linux/stat.h. `os.statx` is missing from a Python that was built against an older glibc.
_AT_FDCWD, _STATX_BTIME, _STATX_SIZE, _STATX_BTIME_OFFSET = -100, 0x800, 256, 80


class VirtualenvDirectory(InstallDirectory):
    def is_recognized(self) -> bool:
        return os.path.isfile(f"{self.path}/pyvenv.cfg")

    def is_disposable(self, inner_path: str) -> bool:
        return inner_path in (".lock", "wtt-known-packages.txt")  # Release 0.1 wrote the latter.

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        scripts = {path: read_exact_text(path) for path in self._iterate_scripts()}
        path_files, origins = dict(self._iterate_path_files()), dict(self._iterate_origins())
        for former_path in set(filter(None, map(_get_script_prefix, scripts.values()))):
            rewriter.add_former_path(former_path, self.location.relative_path)
        for path in (*origins.values(), *_iterate_absolute_paths(path_files.values())):
            rewriter.add_containing_checkout(path)

        for path, text in scripts.items():
            rewriter.replace_content(path, text, _rewrite_script(text, rewriter))
        rewriter.rewrite_file(f"{self.path}/pyvenv.cfg", quote_nothing)
        for path, text in path_files.items():
            new_text = rewriter.rewrite_text(text, quote_for_string_literal)
            if rewriter.replace_content(path, text, new_text) and path.endswith(".py"):
                _delete_bytecode(path)
        for dist_info, origin in origins.items():
            _rewrite_dist_info(dist_info, origin, rewriter)
            _refresh_build_record(dist_info, origin, rewriter)
        for link in self._list_symlinks():
            rewriter.retarget_symlink(link)

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        final_path = rewriter.get_final_path(self.location)
        for path in self._iterate_scripts():
            prefix = _get_script_prefix(os.fsdecode(read_bytes(path, 8192)))
            if prefix and prefix != final_path and os.path.realpath(prefix) != final_path:
                script = f"{self.location.relative_path}/bin/{os.path.basename(path)}"
                return f"{script} uses the environment in {prefix}"
        paths = _iterate_absolute_paths(text for _, text in self._iterate_path_files())
        targets = map(rewriter.resolve_symlink, self._list_symlinks())
        return rewriter.find_external_reference(self.location, [*paths, *targets])

    def _iterate_scripts(self) -> Iterator[str]:
        for entry in self.location.join("bin").list_entries():
            if entry.is_file(follow_symlinks=False) and (
                entry.name.lower().startswith("activate") or read_bytes(entry.path, 2) == b"#!"
            ):
                yield entry.path

    def _list_sites(self) -> list[Location]:
        prefix = f"{os.path.realpath(self.path)}/"
        sites = [s for s in list_site_packages(self.path) if os.path.realpath(s).startswith(prefix)]
        return [self.location.join(os.path.relpath(site, self.path)) for site in sites]

    def _list_dist_infos(self) -> list[str]:
        entries = (entry for site in self._list_sites() for entry in site.list_entries())
        return [entry.path for entry in entries if entry.name.endswith(".dist-info")]

    def _list_symlinks(self) -> list[Location]:
        directories = (self.location, self.location.join("bin"), *self._list_sites())
        return [link for directory in directories for link in directory.list_symlinks()]

    def _iterate_path_files(self) -> Iterator[tuple[str, str]]:
        """Yield the path and text of each file that extends `sys.path`, and of its imports."""
        for site in self._list_sites():
            names = set(list_directory(site.path))
            for name in (name for name in names if name.endswith((".pth", ".egg-link"))):
                yield (path := f"{site.path}/{name}"), (text := read_exact_text(path))
                for module in re.findall(r"^import (\w+)", text, re.M):
                    if f"{module}.py" in names and module != "_virtualenv":
                        yield (path := f"{site.path}/{module}.py"), read_exact_text(path)

    def _iterate_origins(self) -> Iterator[tuple[str, str]]:
        """Yield the dist-info directory and the origin of each package installed from a path."""
        for dist_info in self._list_dist_infos():
            text = read_exact_text(f"{dist_info}/direct_url.json")
            if url := re.search(r'"url": ?"file://([^"]*)"', text):
                yield dist_info, unquote(url[1], errors="surrogateescape")


class CondaPrefix(InstallDirectory):
    """A conda environment, whose binaries contain its path, so that a copy is unusable."""

    def is_recognized(self) -> bool:
        return os.path.isdir(f"{self.path}/conda-meta")

    def is_disposable(self, inner_path: str) -> bool:
        records = (CONDA_ORIGIN_FILE_NAME, "conda-meta/history", "conda-meta/created_at")
        return inner_path in (*records, ".gitignore")

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        origin = read_text(f"{self.path}/{CONDA_ORIGIN_FILE_NAME}").removesuffix("\n")
        if not origin and rewriter.source != rewriter.worktree:
            origin = f"{rewriter.source}/{self.location.relative_path}"
        if origin and os.path.realpath(origin) != rewriter.get_final_path(self.location):
            return (
                f"{self.location.relative_path} is a conda environment that was created at {origin}"
            )
        return None


def _get_script_prefix(script: str) -> str | None:
    """Return the absolute path of the environment that `script` starts or activates."""
    if command := _parse_shebang(script)[0]:
        prefix = os.path.dirname(os.path.dirname(command[0]))
        is_system_python = os.path.isdir(prefix) and not os.path.exists(f"{prefix}/pyvenv.cfg")
        return None if is_system_python else prefix
    setting = re.search(r"^ *(?:export )?VIRTUAL_ENV=([\"']?/.*)", script, re.M)
    return _split_words(setting[1])[0] if setting else None


def _parse_shebang(script: str) -> tuple[list[str], int]:
    """Return the interpreter's command line, if it is absolute, and the length of the header."""
    match = re.match(_SHEBANG, script)
    if not match:
        return [], 0
    if match["python"]:
        return [match["python"], *match["options"].split()], match.end()
    command = _split_words(match["command"])
    return (command, match.end()) if command[0].startswith("/") else ([], 0)


def _split_words(line: str) -> list[str]:
    try:
        return shlex.split(line) if re.search("['\"]", line) else re.split(" (?=-)", line)
    except ValueError:
        return [line]


def _rewrite_script(text: str, rewriter: PathRewriter) -> str:
    command, header_length = _parse_shebang(text)
    if not command:
        return rewriter.rewrite_text(text, quote_for_shell)
    header = text[:header_length]
    if rewriter.is_in_other_checkout(command[0]):
        command[0] = rewriter.rewrite_path(command[0])
        header = f"#!{' '.join(command)}\n"
        if len(os.fsencode(header)) > _MAX_SHEBANG_BYTES or re.search(r"\s", command[0]):
            header = f"#!/bin/sh\n'''exec' {shlex.join(command)} \"$0\" \"$@\"\n' '''\n"
    return header + rewriter.rewrite_text(text[header_length:], quote_for_string_literal)


def _iterate_absolute_paths(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for line, _, quoted in re.findall(r"""^(/.*)|(["'])(/.+?)\2""", text, re.M):
            yield line.rstrip() or quoted


def _delete_bytecode(module_path: str) -> None:
    """The rewritten module keeps its mtime, so Python could prefer the old bytecode."""
    directory, name = os.path.split(module_path)
    for entry in Location(f"{directory}/__pycache__", "").list_entries():
        if entry.name.startswith(name.removesuffix("py")):
            os.unlink(entry.path)


def _rewrite_dist_info(dist_info: str, origin: str, rewriter: PathRewriter) -> None:
    if rewriter.is_in_other_checkout(origin):
        text = read_exact_text(path := f"{dist_info}/direct_url.json")
        url = f"file://{quote(os.fsencode(rewriter.rewrite_path(origin)))}"
        rewriter.replace_content(path, text, json.dumps(parse_json(text).values | {"url": url}))
    # Poetry records absolute paths, so uninstalling from the copy would affect the original.
    text = read_exact_text(path := f"{dist_info}/RECORD")
    if re.search(r'^"?/', text, re.M):
        output = io.StringIO()
        rows = ([rewriter.rewrite_path(r[0]), *r[1:]] for r in csv.reader(text.splitlines()) if r)
        csv.writer(output, lineterminator="\n").writerows(rows)
        rewriter.replace_content(path, text, output.getvalue())


def _refresh_build_record(dist_info: str, origin: str, rewriter: PathRewriter) -> None:
    """Give uv's record of a current build of `origin` the file times of the worktree.

    Otherwise the first `uv run` would build the package again, although its files are equal.
    """
    directory = rewriter.rewrite_path(origin)
    text = read_exact_text(path := f"{dist_info}/uv_cache.json")
    names = (os.path.relpath(f"{directory}/{name}", rewriter.worktree) for name in _UV_KEY_FILES)
    if text and rewriter.has_same_files(names):
        with suppress(*READ_ERRORS):  # uv then rebuilds the package.
            record = parse_json(text).values
            if record == record | _read_cache_key(origin):
                rewriter.replace_content(
                    path, text, json.dumps(record | _read_cache_key(directory))
                )


def _read_cache_key(directory: str) -> dict[str, object]:
    statuses = (stat_if_exists(f"{directory}/{n}", follow_symlinks=True) for n in _UV_KEY_FILES)
    ctime_ns = max((status.st_ctime_ns for status in statuses if status), default=0)
    source_directory = f"{directory}/src"
    identity = _identify_directory(source_directory) if os.path.isdir(source_directory) else None
    return {
        "timestamp": _serialize_time(*divmod(ctime_ns, 10**9)),
        "directories": {"src": identity},
    }


def _identify_directory(path: str) -> object:
    """Return the birth time of `path` or, as uv does where there is none, its inode number."""
    buffer = ctypes.create_string_buffer(_STATX_SIZE)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if statx and statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer) == 0:
        (mask,) = struct.unpack_from("I", buffer)
        if mask & _STATX_BTIME:
            return _serialize_time(*struct.unpack_from("qI", buffer, _STATX_BTIME_OFFSET))
    return os.stat(path).st_ino


def _serialize_time(seconds: int, nanoseconds: int) -> dict[str, int]:
    return {"secs_since_epoch": seconds, "nanos_since_epoch": nanoseconds}
