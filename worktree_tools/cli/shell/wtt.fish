# Changes to a worktree. `restore_script` undoes the exports that follow.
function _wtt_enter --argument-names worktree restore_script
    cd $worktree; or return
    eval $_wtt_restore
    set --global _wtt_worktree $worktree
    set --global _wtt_restore $restore_script
    return 0
end

# A worktree's variables must not reach another project.
function _wtt_leave --on-event fish_prompt
    if test (string sub --length (string length -- "$_wtt_worktree/") -- "$PWD/") != "$_wtt_worktree/"
        eval $_wtt_restore
        set --erase _wtt_worktree _wtt_restore
    end
end

function wtt
    set --local start_directory $PWD
    if test "$argv[1]" = cd
        # A shell of its own undoes the exports, so that they remain if the command fails.
        set --local output (env WTT_SHELL=fish WTT_PREVIOUS_DIRECTORY="$_wtt_previous" \
            (status fish-path) --no-config -c "$_wtt_restore"'; exec $argv' -- @PROGRAM@ $argv)
        set --local exit_status $status
        if not string match --quiet -- '_wtt_enter*' "$output[1]"
            string join \n -- $output
            return $exit_status
        end
        string join \n -- $output | source; and set --global _wtt_previous $start_directory
    else if test "$argv[1]" = merge; and set --local output (command @PROGRAM@ path 2>/dev/null)
        # Cleanup keeps a worktree that a shell is in, so wait in the main checkout.
        cd $output; or return
        sh -c 'cd -- "$0" && exec "$@"' $start_directory @PROGRAM@ merge --leave $argv[2..]
        set --local exit_status $status
        test -d $start_directory; and cd $start_directory
        return $exit_status
    else
        command @PROGRAM@ $argv
    end
end
