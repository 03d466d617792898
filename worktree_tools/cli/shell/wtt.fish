function wtt
    set --local start_directory $PWD
    if test "$argv[1]" = cd
        set --local output (WTT_PREVIOUS_DIRECTORY="$_wtt_previous" command @PROGRAM@ $argv)
        set --local exit_status $status
        if not string match --quiet -- '/*' "$output[1]"
            string join \n -- $output
            return $exit_status
        end
        cd $output[1]; and set --global _wtt_previous $start_directory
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
