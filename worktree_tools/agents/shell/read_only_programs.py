"""The programs that only read, and the arguments that make them write."""

import re
from collections.abc import Callable, Sequence

type Words = Sequence[str]

# No argument makes these write or start another program.
ALWAYS_READ_ONLY = frozenset(
    """basename cat cd cmp comm cut df diff dirname du echo egrep false fgrep fold grep head id jq
    ls md5sum nl od paste ps pwd readlink realpath rev seq sha1sum sha256sum shasum sleep stat
    strings tac tail tr true uname wc which whoami""".split()  # noqa: SIM905
)
_GIT_QUERIES = frozenset(
    """blame cat-file check-attr check-ignore cherry count-objects describe diff diff-files
    diff-index diff-tree for-each-ref grep log ls-files ls-tree merge-base name-rev range-diff
    rev-list rev-parse shortlog show show-branch show-ref status version""".split()  # noqa: SIM905
)
# Git commands that write unless their arguments, joined by spaces, have this form.
_GIT_LISTINGS = {
    "branch": r"((-[arv]+|--(all|remotes|verbose|show-current|no-color|(sort|format)=\S+)) )*"
    r"((--list|--contains|--merged|--no-merged) ([^-\s]\S* )*)?",
    "tag": r"((-n\d*|--sort=\S+) )*((-l|--list|--contains|--points-at) ([^-\s]\S* )*)?",
    "remote": r"(-v |--verbose |get-url \S+ )?",
    "config": r"(--(global|local|show-origin) )*"
    r"(-l |--list |list |(--get(-all|-regexp)?|get) \S+ )",
    "reflog": r"(show .*|(-\S+ (\d+ )?)*)",
    "stash": r"(list|show) .*",
    "worktree": r"list .*",
    "submodule": r"status .*",
}
_VERSIONED_PROGRAMS = frozenset(
    """bun cargo clang cmake deno docker gcc gh git glab go java make mypy node npm pip pip3 pnpm
    poetry pytest python python3 ruby ruff rustc tsc uv yarn""".split()  # noqa: SIM905
)
_FETCH_ARGUMENT = r"-[pqtv]+|--(all|prune|quiet|tags|no-tags|verbose|dry-run)|\w[\w./-]*"
_FORGE_QUERY = (
    r"(pr|mr|issue|run|release|repo|workflow|label|auth|ci) (view|list|status|diff|checks) "
    r"|search |status "
)
_FIND_ACTIONS = ("-delete", "-exec", "-ok", "-fprint", "-fls")
_SED_ADDRESS = r"(\d+|\$|/[^/\\\[\n]*/)"
_SED_PRINT = rf"({_SED_ADDRESS}(,\+?{_SED_ADDRESS})?)?[pq=]"


def is_read_only(words: Words) -> bool:
    name, args = re.sub(r"^(/usr)?/bin/", "", words[0]), words[1:]
    if name in _VERSIONED_PROGRAMS and list(args) == ["--version"]:
        return True
    return name in ALWAYS_READ_ONLY or (name in _ARGUMENT_RULES and _ARGUMENT_RULES[name](args))


def leaves_files_unchanged(words: Words) -> bool:
    """Return whether `words` only manages sessions, creates a worktree or fetches."""
    match list(words):
        case ["wtt", "session", *args]:
            return "--remove-worktree" not in args
        case ["wtt", "new", *_]:
            return True
        case ["git", "fetch", *args]:  # A refspec with a colon can move a local branch.
            return all(re.fullmatch(_FETCH_ARGUMENT, arg) for arg in args)
    return False


def _lacks_options(args: Words, short_options: str, *long_options: str) -> bool:
    """Return whether no given option occurs, even clustered, abbreviated or with a value."""
    for arg in args:
        if arg.startswith("--"):
            name = arg[2:].partition("=")[0]
            if name and any(option.startswith(name) for option in long_options):
                return False
        elif arg.startswith("-") and set(arg) & set(short_options):
            return False
    return True


def _is_git_query(args: Words) -> bool:
    while args and args[0] in ("-C", "-P", "--no-pager", "--no-optional-locks"):
        args = args[2 if args[0] == "-C" else 1 :]
    if not args:
        return False
    name, rest = args[0], args[1:]
    if name in _GIT_LISTINGS:
        is_query = bool(re.fullmatch(_GIT_LISTINGS[name], "".join(f"{arg} " for arg in rest)))
        is_query = is_query and not any(re.search(r"\s", arg) or not arg for arg in rest)
    else:
        is_query = name in _GIT_QUERIES
    return is_query and _lacks_options(rest, "O", "output", "open-files-in-pager", "ext-diff")


def _is_sed_print(args: Words) -> bool:
    """Accept only scripts such as `10,20p`, since `w` writes a file and `e` runs a command."""
    script, *names = [arg for arg in args if arg not in ("-n", "-E", "-r")] or [""]
    is_print_script = re.fullmatch(rf"{_SED_PRINT}(; ?{_SED_PRINT})*;?", script)
    return bool(is_print_script) and not any(name.startswith("-") for name in names)


def _is_uniq_to_stdout(args: Words) -> bool:
    # A second operand is the output file.
    return sum(not re.fullmatch(r"-[cdiu]+", arg) for arg in args) <= 1 and (
        not args or all(arg.startswith("-") for arg in args[:-1])
    )


def _is_forge_query(args: Words) -> bool:
    if list(args[:1]) == ["api"]:  # These options select a method other than GET.
        return _lacks_options(args, "XfF", "method", "field", "raw-field", "input", "form")
    return bool(re.match(_FORGE_QUERY, "".join(f"{arg} " for arg in args[:2])))


def _is_wtt_query(args: Words) -> bool:
    queries = ("conflicts", "diff", "env", "list", "log", "notes", "path", "--help", "--version")
    is_listing = list(args[:2]) == ["session", "list"] or (
        args[:1] and args[0] == "undo" and "--list" in args
    )
    return "".join(args[:1]) in queries or bool(is_listing)


_ARGUMENT_RULES: dict[str, Callable[[Words], bool]] = {
    "date": lambda args: all(arg == "-u" or arg.startswith("+") for arg in args),
    "file": lambda args: _lacks_options(args, "C", "compile"),
    "find": lambda args: not any(arg.startswith(_FIND_ACTIONS) for arg in args),
    "gh": _is_forge_query,
    "git": _is_git_query,
    "glab": _is_forge_query,
    "printf": lambda args: _lacks_options(args[:1], "v"),
    "rg": lambda args: _lacks_options(args, "z", "pre", "hostname-bin", "search-zip"),
    "sed": _is_sed_print,
    "sort": lambda args: _lacks_options(
        args, "oT", "output", "compress-program", "temporary-directory"
    ),
    "tree": lambda args: _lacks_options(args, "oR"),
    "uniq": _is_uniq_to_stdout,
    "wtt": _is_wtt_query,
}
KNOWN_PROGRAMS = ALWAYS_READ_ONLY | _VERSIONED_PROGRAMS | _ARGUMENT_RULES.keys()
