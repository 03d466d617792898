# shellcheck shell=sh disable=SC1091,SC2034,SC2154,SC3013
# Functions that the shims share. A shim is sourced, with $wtt_hooks set to its directory, often at
# the top of a user's hook. So it uses `return`, `exit` only to refuse, and only wtt_* names.

. "$wtt_hooks/settings.sh"
wtt_git_directory=${GIT_DIR:-.git}

# Returns 127 if the program is missing.
wtt_run_program() {
    if [ -x "$wtt_python" ]; then
        # -E and -P keep the checkout, which may be untrusted, off the import path.
        "$wtt_python" -E -P -c 'try: from worktree_tools.cli.main import main
except ImportError: raise SystemExit(127)
main()' "$@" </dev/null && return 0
        [ $? = 127 ] || return 1
    fi
    command -v wtt >/dev/null || return 127
    wtt "$@" </dev/null
}

wtt_report_missing_program() {
    printf '%s\n' "worktree-tools: $1, because wtt is gone from ${wtt_python%/*} and is not on PATH." \
        "Install worktree-tools again, then run \`wtt install\`." >&2
}

# For the hooks that follow an operation, and so must never fail it.
wtt_run_observer() {
    wtt_run_program hook "$@" || [ $? != 127 ] || wtt_report_missing_program "the $1 hook did nothing"
}

# Adapts to a changed config, a moved repository, or a hook manager that has replaced our line.
wtt_refresh_hooks() {
    if wtt_changed "$wtt_hooks/settings.sh" || ! [ "$wtt_home" -ef "$wtt_hooks" ]; then
        wtt_run_program hook refresh || :
        . "$wtt_hooks/settings.sh"
    fi
}

# Sets $wtt_head to the ref that HEAD names, or to an empty string. It usually starts no process.
wtt_read_head() {
    if [ -f "$wtt_git_directory/HEAD" ] && [ ! -d "$wtt_git_directory/reftable" ]; then
        read -r _ wtt_head <"$wtt_git_directory/HEAD" || :
    else
        wtt_head=$(git symbolic-ref -q HEAD) || :
    fi
}

# `wtt doctor` tests whether git reaches the shim. Exiting here keeps the user's hook from running.
case ${WTT_PROBE-} in
    '') ;;
    program) wtt_run_program hook --help >/dev/null && echo wtt-reached; exit 0 ;;
    *) echo wtt-reached; exit 0 ;;
esac
