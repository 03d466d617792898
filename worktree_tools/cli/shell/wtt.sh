# Changes to the worktree $1. The script $2 undoes the exports that follow.
_wtt_enter() {
    cd -- "$1" || return
    eval "${_wtt_restore-}"
    _wtt_worktree=$1 _wtt_restore=$2
}

# Runs before each prompt, so that a worktree's variables do not reach another project.
_wtt_leave() {
    local exit_status=$?
    case $PWD/ in
        "${_wtt_worktree-}"/*) ;;
        *) eval "${_wtt_restore-}"; _wtt_worktree='' _wtt_restore='' ;;
    esac
    return $exit_status
}

wtt() {
    local output exit_status=0 start_directory=$PWD
    if [ "${1-}" = cd ]; then
        output=$(
            eval "${_wtt_restore-}"
            WTT_SHELL=sh WTT_PREVIOUS_DIRECTORY=${_wtt_previous-${OLDPWD-}} command @PROGRAM@ "$@"
        ) || exit_status=$?
        case $output in
            _wtt_enter*) eval "$output" && _wtt_previous=$start_directory || return ;;
            ?*) printf '%s\n' "$output" ;;
        esac
    elif [ "${1-}" = merge ] && output=$(command @PROGRAM@ path 2>/dev/null); then
        # Cleanup keeps a worktree that a shell is in, so wait in the main checkout.
        shift
        cd -- "$output" || return
        (cd -- "$start_directory" && exec env @PROGRAM@ merge --leave "$@") || exit_status=$?
        [ ! -d "$start_directory" ] || cd -- "$start_directory" || return
    else
        command @PROGRAM@ "$@" || exit_status=$?
    fi
    return $exit_status
}
