wtt() {
    local output exit_status=0 start_directory=$PWD
    if [ "${1-}" = cd ]; then
        output=$(WTT_PREVIOUS_DIRECTORY=${_wtt_previous-${OLDPWD-}} command @PROGRAM@ "$@") ||
            exit_status=$?
        case $output in
            /*) cd -- "$output" && _wtt_previous=$start_directory || return ;;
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
