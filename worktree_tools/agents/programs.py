"""What a simple command does: whether it only reads, and which paths it may write.

The default is that a command may write in its working directory and to every path that it names.
The lists in this module are only exceptions to that default.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import WttError
from worktree_tools.git.gitfile import find_plain_work_tree
from worktree_tools.storage.task_directory import is_task_directory
lazy from worktree_tools.git.discovery import read_repository_paths
lazy from worktree_tools.repository import read_repository_snapshot

UNKNOWN = "\0"  # Replaces each expansion whose value is not known.

# No argument makes these write a file or start another program.
_READERS = """: [ [[ basename bat break cat cmp column comm continue cut df diff dirname du echo
    egrep exit false fgrep fold grep head hexdump id jq less ls lsof md5sum nl nproc od paste pgrep
    printenv printf ps pwd readlink realpath return rev seq set sha1sum sha256sum shasum sleep stat
    strings tac tail test tr true type uname unset wait wc which whoami"""
_FILTERS = "awk cat cut grep head sed sort tail tr"  # A path in their input may be in their output.
_TOOLCHAINS = """bun cargo clang cmake composer deno docker gcc gh git glab go java make mypy node
    npm php pip pip3 pnpm poetry pytest python python3 ruby ruff rustc tsc uv wtt yarn"""
# A program below only reads if its arguments, each followed by a space, match the pattern...
_FORGE_QUERY = r"(\w+ (view|list|status|diff|checks)|search|status|api(?!.* (-[XfF]|--[mfri]))) .*"
_QUERY_PATTERNS = frozendict(
    date=r"(-[uIR]\S* )*(\+.*)?",
    gh=_FORGE_QUERY,
    glab=_FORGE_QUERY,
    npm=r"(-v|ls|list|view|outdated|why|pkg get) .*",
    tar=r"(-C \S+ )?-?(t[zjJv]*f|[zv]+tf|c[zjJv]*f -) (?!.*-(-to|-use|-remove|-check|I)).*",
    uniq=r"(-[cdiu]+ )*(\S+ )?",  # A second operand is the output file.
    wtt=r"(conflicts|diff|env|list|log|notes|path|session list|undo.* --list) .*|trash (--json )?",
    **dict.fromkeys(("bun", "node", "php", "pnpm", "ruby", "yarn"), "-v "),
)
# ...or if none of its arguments starts with a match of the pattern.
_WRITING_ARGUMENTS = frozendict(
    awk=r"-[ifE]|--|(?s:.*(system|\|&|\| *getline|print[^;}]*[>|]))",
    file=r"-\w*C|--c",
    find=r"-(delete|exec|ok|fprint|fls)",
    rg=r"-\w*z|--(pre|hostname-bin|search-zip)\b",
    sed=r"-\w*[if]|--[ifg]",
    sort=r"-\w*[oT]|--(o|co|t)",
    tree=r"-\w*[oR]",
)
_SED_REGEX = r"(?:\\.|(?!\1)[^\\\n])*+\1"
_SED_OPERANDS = rf"s([^\w\s\\]){_SED_REGEX}{_SED_REGEX}|/(?:\\.|[^/\\\n])*+/"
_GIT_QUERIES = """blame cat-file check-attr check-ignore cherry count-objects describe diff
    diff-files diff-index diff-tree for-each-ref grep log ls-files ls-remote ls-tree merge-base
    merge-tree name-rev range-diff rev-list rev-parse shortlog show show-branch show-ref status
    version"""
_GIT_LISTING = (
    r"(--(list|contains|merged|no-merged|points-at)|-l) ([^-\s]\S* |--(sort|format)\S+ )*"
)
_GIT_QUERY_PATTERNS = frozendict(
    apply=r"(?!.*--apply).*--(check|stat) .*",
    branch=r"((-[arv]+|--(all|remotes|verbose|show-current|no-color|(sort|format)=\S+)) )*"
    rf"({_GIT_LISTING})?",
    clean=r"(-[dfxX]+ )*(-[dfxX]*n[dfxX]*|--dry-run) .*",
    config=r"(--(global|local|show-\w+) )*((-l|--list|list|--get\S*|get) .*|[^-\s]\S*\.\S+ )",
    reflog=r"(?!expire|delete|drop|write).*",
    remote=r"(-v |--verbose )?((get-url|show) .*)?",
    stash=r"(list|show) .*",
    submodule=r"status .*",
    tag=rf"((-n\d*|--sort=\S+) )*({_GIT_LISTING})?",
    worktree=r"list .*",
    **{"format-patch": r".*--stdout .*", "symbolic-ref": r"((--short|-q) )*HEAD "},
)
_GIT_DISPLAY_CONFIG = r"(?i)(color|log|status|advice)\.|core\.(quotepath|pager=(cat)?$)"
# Variables that make a reading program run other code.
_CODE_VARIABLES = (
    r"(PATH|IFS|(BASH_)?ENV|(LD|DYLD)_\w+|GIT_(CONFIG|EXTERNAL|SSH)\w*|\w*PAGER)=(?!(cat)?$)"
)
# These certainly write their operands, so naming another checkout is refused every time.
_FILE_PROGRAMS = "chmod cp install ln mkdir mv rm rmdir rsync tee touch truncate unlink"
# These change what all checkouts share, and no checkout's files, index or HEAD.
_GIT_SHARED_STATE_COMMANDS = ("branch", "config", "fetch", "push", "remote", "tag", "worktree")
_GIT_VALUE_OPTIONS = ("-C", "-c", "--git-dir", "--work-tree", "--config-env", "--namespace")
_REV_PARSE_OPTIONS = ("--git-common-dir", "--git-dir", "--show-toplevel")
_QUOTED_PATH = r"""['"]((?:\.\.)?/[^'"\n]++)(?=['"])"""
# Programs that run their operands as a command, with their options that take a value.
_WRAPPERS = frozendict(
    **dict.fromkeys(("builtin", "command", "nohup", "time"), ()),
    env=("-u", "--unset", "-C", "--chdir"),
    exec=("-a",),
    nice=("-n",),
    sudo=("-u", "-g"),
    timeout=("-k", "-s"),
    xargs=("-I", "-n", "-P", "-L", "-d"),
)


class Access(IntEnum):
    """What a command does to a path, in ascending order of certainty and harm."""

    NAMES = 1  # The path is an argument, which may only be read.
    MAY_WRITE = 2  # The path is a directory in which the command may write anything.
    WRITES = 3
    REMOVES = 4  # Or disables, with everything below it.


class Target(NamedTuple):
    path: Path
    access: Access


class SimpleCommand(NamedTuple):
    """A program with its arguments, or output redirections alone."""

    directory: Path
    words: tuple[str, ...] = ()
    variables: frozendict[str, str] = frozendict()  # Those that the command line has assigned.
    output_paths: tuple[str, ...] = ()
    stdin: str = UNKNOWN  # A here-document, or one predicted line from a pipe.
    assigned_values: tuple[str, ...] = ()  # Of the variables that are set for this command alone.

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0]) if self.words else ""

    @property
    def operands(self) -> list[str]:
        return list_operands(self.words[1:])

    def find_shell_script(self) -> str | None:
        """Return the text that `eval` or a shell is given to run."""
        if self.program == "eval":
            return " ".join(self.words[1:])
        if self.program not in ("sh", "bash", "dash", "zsh", "ksh"):
            return None
        for option, script in itertools.pairwise(self.words):
            if re.fullmatch(r"-[a-z]*c", option):
                return script
        return None if self.operands else self.stdin


class GitInvocation(NamedTuple):
    directory: Path  # After every `-C`.
    repository_paths: Sequence[Path]  # The directories that select the work tree and the index.
    config_assignments: Sequence[str]  # `KEY=VALUE`
    subcommand: str
    args: Sequence[str]


def list_operands(args: Sequence[str]) -> list[str]:
    return [arg for arg in args if arg and not arg.startswith("-")]


def resolve_operand(directory: Path, operand: str) -> Path | None:
    """Return the path that `operand` names, or its nearest known ancestor, or None."""
    if UNKNOWN in operand and not (operand := os.path.dirname(operand.partition(UNKNOWN)[0])):
        return None
    return Path(os.path.realpath(os.path.join(directory, operand[:4096])))


def unwrap_command(command: SimpleCommand) -> Iterator[SimpleCommand]:
    """Yield the commands that `command` runs through `env`, `xargs`, `find -exec` and the like."""
    directory, variables = command.directory, command.variables
    wrapper, (*words,) = command.program, command.words[1:]
    if wrapper == "find" and (actions := {"-exec", "-execdir"}.intersection(words)):
        start = min(map(words.index, actions))
        end = next((i for i in range(start, len(words)) if words[i] in (";", "+")), len(words))
        for path in predict_outputs(command):
            inner_words = tuple(word.replace("{}", path) for word in words[start + 1 : end])
            yield from unwrap_command(command._replace(words=inner_words))
        yield command._replace(words=("find", *words[:start], *words[end + 1 :]))
    elif wrapper not in _WRAPPERS:
        yield command
    elif command.words[:2] != ("command", "-v"):
        placeholder = ""
        while words and re.match(r"-|\w+=|[\d.]+[smhd]?$", words[0]):
            name, has_value, value = words.pop(0).partition("=")
            if not has_value and name in _WRAPPERS[wrapper] and words:
                value = words.pop(0)
            if name in ("-C", "--chdir"):
                directory = resolve_operand(directory, value) or directory
            elif name.startswith("-I"):
                placeholder = name[2:] or value
            elif name.isidentifier():
                variables |= {name: value}
        if wrapper == "xargs" and words:
            item = command.stdin[:4096]
            words = [w.replace(placeholder, item) for w in words] if placeholder else [*words, item]
        if words:
            yield from unwrap_command(
                SimpleCommand(directory, tuple(words), variables, (), command.stdin)
            )


def parse_git_invocation(command: SimpleCommand) -> GitInvocation | None:
    if command.program != "git":
        return None
    directory, args, config_assignments = command.directory, list(command.words[1:]), []
    locations = {
        "--git-dir": command.variables.get("GIT_DIR"),
        "--work-tree": command.variables.get("GIT_WORK_TREE"),
    }
    while args and args[0].startswith("-"):
        option, has_value, value = args.pop(0).partition("=")
        if option in _GIT_VALUE_OPTIONS and not has_value and args:
            value = args.pop(0)
        if option == "-C":
            directory = resolve_operand(directory, value) or directory
        elif option in ("-c", "--config-env"):
            config_assignments.append(value)
        elif option in locations:
            locations[option] = value
    paths = [
        (path and resolve_operand(directory, path)) or directory for path in locations.values()
    ]
    return GitInvocation(directory, paths, config_assignments, "".join(args[:1]), args[1:])


def parse_wtt_args(command: SimpleCommand) -> Sequence[str]:
    """Return the arguments of `wtt`, which a launcher such as `uvx` or `python -m` may start."""
    if re.fullmatch(r"wtt|uvx?|pipx|poetry|python[\d.]*", command.program):
        for index, word in enumerate(command.words):
            if os.path.basename(word) in ("wtt", "worktree_tools"):
                return command.words[index + 1 :]
    return ()


def predict_variable(name: str, directory: Path) -> str:
    """Return the value of a variable that the command line does not assign."""
    if name == "WTT_SOURCE":  # The agent's shell may have it although the hook does not.
        with suppress(WttError, OSError):
            return str(read_repository_snapshot(directory).source_directory)
    return os.environ.get(name, UNKNOWN)


def predict_outputs(command: SimpleCommand) -> list[str]:
    """Return the paths that `command` may print, for a substitution or a pipe that uses them."""
    directory, operands = command.directory, command.operands
    if git := parse_git_invocation(command):
        directory, operands = git.directory, [git.subcommand, *git.args]
    with suppress(WttError, OSError):
        match command.program, *operands:
            case ("wtt", "env", *_):  # `eval` of its output runs no program.
                return [""]
            case ("pwd",):
                return [str(directory)]
            case ("echo", *words):
                return [" ".join(words)]
            case ("dirname", path) if UNKNOWN not in path:
                return [os.path.dirname(path.rstrip("/")) or "."]
            case ("realpath" | "readlink", path) if UNKNOWN not in path:
                return [str(resolve_operand(directory, path))]
            case ("git", "rev-parse", *_, option) if option in _REV_PARSE_OPTIONS:
                paths = find_plain_work_tree(directory) or read_repository_paths(directory)
                return [str(paths[min(_REV_PARSE_OPTIONS.index(option), len(paths) - 1)])]
            case ("git", "worktree", "list", *_):
                return _list_worktree_paths(directory)
            case ("wtt", "path", name) if UNKNOWN not in name:
                return [str(read_repository_snapshot(directory).resolve_worktree(name).path)]
            case ("find" | "ls" | "grep" | "rg", *words):
                paths = [directory / word for word in words[:100] if UNKNOWN not in word]
                if found_paths := list(filter(os.path.exists, paths)):
                    return [f"{p}/{UNKNOWN}" if os.path.isdir(p) else str(p) for p in found_paths]
    return [command.stdin if command.program in _FILTERS.split() else UNKNOWN]


def is_read_only(command: SimpleCommand) -> bool:
    """Return whether `command` is known to change nothing."""
    if not command.words:
        return not command.output_paths
    if any(
        re.match(_CODE_VARIABLES, f"{name}={value}") for name, value in command.variables.items()
    ):
        return False
    name, args = re.sub(r"^(/usr)?/bin/", "", command.words[0]), command.words[1:]
    if name in _READERS.split():
        return name != "printf" or args[:1] != ("-v",)
    if name in _TOOLCHAINS.split() and args in (("--version",), ("--help",), ("-V",)):
        return True
    if name == "git" and (git := parse_git_invocation(command)):
        return _is_git_query(git)
    if name in _QUERY_PATTERNS:
        return _matches_arguments(_QUERY_PATTERNS[name], args)
    if name == "awk":  # A `>` or `|` in a string literal is no redirection.
        args = tuple(re.sub(r'"(?:[^"\\]|\\.)*+"', '""', arg) for arg in args)
    if name == "sed":  # The commands `w` and `e` write a file and run a program.
        scripts = _list_sed_scripts(command)
        if any(re.search("[wWe]", re.sub(_SED_OPERANDS, "", script)) for script in scripts):
            return False
    pattern = _WRITING_ARGUMENTS.get(name)
    return pattern is not None and not any(
        len(arg) > 4096 or re.match(pattern, arg) for arg in args
    )


def _is_git_query(git: GitInvocation) -> bool:
    if not all(re.match(_GIT_DISPLAY_CONFIG, text) for text in git.config_assignments):
        return False
    if any(re.match(r"-O|--(ou|op|ext-d|upload)", arg) and arg != "--ours" for arg in git.args):
        return False
    pattern = _GIT_QUERY_PATTERNS.get(git.subcommand)
    return (
        _matches_arguments(pattern, git.args) if pattern else git.subcommand in _GIT_QUERIES.split()
    )


def _matches_arguments(pattern: str, args: Sequence[str]) -> bool:
    text = "".join(re.sub(r"\s", "_", arg or "_") + " " for arg in args)
    return len(text) < 4096 and bool(re.fullmatch(pattern, text))


def _list_sed_scripts(command: SimpleCommand) -> list[str]:
    return _list_option_values(command.words, r"-\w*e|--expression") or command.operands[:1]


def list_targets(command: SimpleCommand) -> list[Target]:
    """Return the paths that `command` may write."""
    directory, program = command.directory, command.program
    if is_read_only(command):
        return []
    if not command.words:
        return _resolve_targets(directory, command.output_paths, Access.WRITES)
    if git := parse_git_invocation(command):
        return _list_git_targets(git)
    if wtt_args := parse_wtt_args(command):
        return _list_wtt_targets(directory, wtt_args)
    if program in _FILE_PROGRAMS.split() or (
        program == "sed" and re.search(r" (-\w*i|--in)", " ".join(command.words))
    ):
        return _list_file_targets(command)
    named_paths = _list_named_paths(command)
    return [
        Target(directory, Access.MAY_WRITE),
        *_resolve_targets(directory, named_paths, Access.NAMES),
    ]


def _list_named_paths(command: SimpleCommand) -> list[str]:
    """Return each argument, and the paths in `--to=PATH`, `-oPATH`, `PATH:/app` or inline code."""
    args = command.words[2 if command.program in ("source", ".") else 1 :]
    args += command.assigned_values
    names = [*args, *(part for arg in args for part in re.split(r"^-\w(?=[./])|[=:,]", arg))]
    for text in (*args, command.stdin):
        names += re.findall(_QUOTED_PATH, text)
    # A relative name that does not exist is in the working directory, or is no path at all.
    return [
        name
        for name in dict.fromkeys(names)
        if name.startswith("/") or UNKNOWN in name or os.path.lexists(f"{command.directory}/{name}")
    ]


def _list_file_targets(command: SimpleCommand) -> list[Target]:
    """Return the operands that a file utility changes."""
    program, words = command.program, command.words[1:]
    written, removed = command.operands, []
    if program == "sed":
        scripts = _list_sed_scripts(command)
        written = [word for word in written if word not in scripts]
    elif program == "chmod" and any(re.fullmatch(r"[ugoa]*\+\w+|7\d\d", word) for word in words):
        written = written[1:]
    elif program in ("rm", "rmdir", "unlink", "chmod"):
        written, removed = [], written
    elif program in ("cp", "install", "ln", "mv", "rsync"):
        # The last operand that follows another, since an option's value may come after it.
        operands = [pair[1] for pair in itertools.pairwise(words) if len(list_operands(pair)) == 2]
        directories = (
            [] if program == "rsync" else _list_option_values(words, "-t|--target-directory")
        )
        written = directories or operands[-1:] or written[1:][-1:] or ["."]
        if program == "mv" or "--remove-source-files" in words:
            removed = [word for word in command.operands if word not in written]
    targets = _resolve_targets(command.directory, written, Access.WRITES)
    return targets + _resolve_targets(command.directory, removed, Access.REMOVES)


def _list_git_targets(git: GitInvocation) -> list[Target]:
    operands = list_operands(git.args)
    if git.subcommand == "worktree" and operands[:1] in (["remove"], ["move"]):
        return _resolve_worktree_names(git.directory, operands[1:2], Access.REMOVES)
    is_rename = git.subcommand == "branch" and not {"-m", "-M", "--move"}.isdisjoint(git.args)
    if git.subcommand in _GIT_SHARED_STATE_COMMANDS and not is_rename:
        return []
    output_paths = _list_option_values(git.args, r"-o|--output(-directory)?|--prefix")
    targets = _resolve_targets(git.directory, output_paths, Access.NAMES)
    if git.subcommand in ("rm", "mv", "restore") or (
        git.subcommand == "checkout" and "--" in git.args
    ):
        targets += _resolve_targets(git.directory, operands, Access.WRITES)
    if branches := list_forced_branches(git):
        with suppress(WttError, OSError):
            worktrees = read_repository_snapshot(git.directory).worktrees
            targets += [Target(w.path, Access.WRITES) for w in worktrees if w.branch in branches]
    flags = "".join(arg for arg in git.args if arg.startswith("-"))
    if git.subcommand == "clean" and flags.count("f") > 1:  # It also deletes nested worktrees.
        paths = map(Path, _list_worktree_paths(git.directory))
        targets += [Target(path, Access.REMOVES) for path in paths if git.directory in path.parents]
    return targets + [Target(_find_work_tree(path), Access.WRITES) for path in git.repository_paths]


def list_forced_branches(git: GitInvocation) -> list[str]:
    """Return the branches that git may move even while another worktree has them checked out."""
    if git.subcommand in ("checkout", "switch"):
        return _list_option_values(git.args, "-B|-C|--force-create")
    if git.subcommand != "update-ref":
        return []
    messages = _list_option_values(git.args, "-m")
    refs = [operand for operand in list_operands(git.args) if operand not in messages]
    return [ref.removeprefix("refs/heads/") for ref in refs[:1]]


def _find_work_tree(path: Path) -> Path:
    """Return a path in the checkout that git uses if `path` is its directory or git directory."""
    if path.parent.name == "worktrees" and (path / "gitdir").is_file():
        return (path / os.fsdecode((path / "gitdir").read_bytes().strip())).resolve().parent
    return path.parent if is_task_directory(path) else path


def _list_wtt_targets(directory: Path, args: Sequence[str]) -> list[Target]:
    """Return the worktrees that `wtt ARGS` changes. A merge is checked, so it has no target."""
    separator_index = args.index("--", 1) if "--" in args[1:] else len(args)
    subcommand, own_args, child_args = args[0], args[1:separator_index], args[separator_index + 1 :]
    if subcommand == "run" and "--read-only" not in own_args:
        return _resolve_worktree_names(directory, _list_option_values(own_args, "--in"))
    is_reading = child_args and is_read_only(SimpleCommand(directory, tuple(child_args)))
    if is_reading or subcommand not in ("apply", "exec", "remove", "setup", "sync", "undo"):
        return []
    names = [] if subcommand == "apply" else list_operands(own_args)
    if "--all" in own_args:
        names = _list_worktree_paths(directory)
    return _resolve_worktree_names(directory, names) or [Target(directory, Access.WRITES)]


def _list_worktree_paths(directory: Path) -> list[str]:
    with suppress(WttError, OSError):
        return [str(tree.path) for tree in read_repository_snapshot(directory).user_worktrees]
    return []


def _resolve_worktree_names(
    directory: Path, names: Sequence[str], access: Access = Access.WRITES
) -> list[Target]:
    worktrees = []
    with suppress(WttError, OSError):
        if known_names := {name.rstrip(UNKNOWN) for name in names if UNKNOWN not in name[:-1]}:
            find_worktree = read_repository_snapshot(directory).find_worktree
            worktrees = [
                find_worktree(str(directory / n)) or find_worktree(n) for n in known_names if n
            ]
    return [Target(worktree.path, access) for worktree in worktrees if worktree]


def _resolve_targets(directory: Path, operands: Sequence[str], access: Access) -> list[Target]:
    """Resolve each operand. One that is partly unknown stands for the directory that is known."""
    targets, parents = [], {}
    for operand in operands:
        parent, name = os.path.split(operand)
        if UNKNOWN in operand:
            path = resolve_operand(directory, operand) or directory
            targets.append(Target(path, min(access, Access.MAY_WRITE)))
            continue
        if parent not in parents:  # A command may have thousands of operands in one directory.
            parents[parent] = resolve_operand(directory, parent) or directory
        path = parents[parent] / name
        # Removing a symlink leaves its target alone.
        if name == ".." or (access is not Access.REMOVES and os.path.islink(path)):
            path = Path(os.path.realpath(path))
        targets.append(Target(path, access))
    return targets


def _list_option_values(args: Sequence[str], option_pattern: str) -> list[str]:
    values = []
    for arg, next_arg in itertools.pairwise([*args, ""]):
        option, has_value, value = arg.partition("=")
        if re.fullmatch(option_pattern, option):
            values.append(value if has_value else next_arg)
    return values
