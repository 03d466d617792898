# shellcheck shell=sh disable=SC1091,SC2154
# Functions for the shims that can refuse a git command.

. "$wtt_hooks/common.sh"
wtt_refresh_hooks

# The pattern ignores case, as some file systems do. The program makes the exact comparison.
wtt_may_be_target() {
    # shellcheck disable=SC2254
    [ -n "$wtt_gated" ] && case $1 in refs/heads/$wtt_gated_pattern) ;; *) false ;; esac
}

# Tests the commit that a rebase starts from, so that `git pull --rebase` starts no gate.
wtt_is_in_upstream() {
    git merge-base --is-ancestor -- "$1" "$wtt_gated@{upstream}" 2>/dev/null
}

# Under pre-commit, the gate applies only while its id is listed.
wtt_is_gate_enabled() {
    [ -n "$wtt_pre_commit" ] || return 0
    for wtt_name in .pre-commit-config.yaml .pre-commit-config.yml prek.toml; do
        ! grep -Eqs "$wtt_pre_commit" "$wtt_name" "$wtt_source/$wtt_name" || return 0
    done
    return 1
}

wtt_is_id_skipped() {
    [ -n "$wtt_pre_commit" ] && [ -n "${SKIP-}" ] &&
        case ,$(printf %s "$SKIP" | tr -d ' '), in *,merge-checks,*) ;; *) false ;; esac
}

# Usage: wtt_run_gate NEW_COMMIT HOOK ARGUMENT...  NEW_COMMIT is empty for a merge.
wtt_run_gate() {
    wtt_new_commit=$1
    shift
    wtt_is_gate_enabled || return 0
    if wtt_is_id_skipped; then # The program only records the event.
        (WTT_SKIP=1 wtt_run_program hook "$@") || :
        return 0
    fi
    wtt_run_program hook "$@" && return 0
    wtt_status=$?
    [ "${WTT_SKIP:-0}" = 0 ] || return 0
    [ "$wtt_status" = 127 ] || exit 1
    [ -n "$wtt_gated" ] && wtt_takes_in_other_branch "$wtt_new_commit" || return 0
    wtt_report_missing_program "the merge was refused: its checks cannot run"
    exit 1
}

# Approximates the program's decision for the case that the program is missing.
# shellcheck disable=SC2086
wtt_takes_in_other_branch() {
    wtt_tips="refs/heads/$wtt_gated $(git rev-parse -q --verify "$wtt_gated@{upstream}" 2>/dev/null)" || :
    if [ -n "$1" ]; then
        [ "$(git rev-list --count "$1" --not $wtt_tips -- 2>/dev/null)" != \
            "$(git rev-list --count "$1" --not $wtt_tips --branches -- 2>/dev/null)" ]
    else
        wtt_read_head
        wtt_may_be_target "$wtt_head" || return 1
        wtt_heads=$(env | sed -n 's/^GITHEAD_\([0-9a-f]*\)=.*/\1/p')
        [ "$(git rev-list --count ${wtt_heads:-MERGE_HEAD} --not $wtt_tips -- 2>/dev/null)" != 0 ]
    fi
}
