# shellcheck shell=sh disable=SC1091,SC2154
# Runs the hook named $wtt_event from the directory that git would use without our core.hooksPath.
wtt_select_user_directory() {
    wtt_selected=$wtt_hooks/../../hooks
    while IFS= read -r wtt_directory; do
        case $wtt_directory in '' | */worktree-tools/forward) ;; *) wtt_selected=$wtt_directory ;; esac
    done
    printf %s "$wtt_selected"
}
wtt_user_hooks=$(git config --type=path --get-all core.hooksPath | wtt_select_user_directory)

# `git worktree add` does not take hooks from the new worktree, which may be untrusted.
case $wtt_event:$wtt_user_hooks in
    *:/* | *:"$wtt_hooks"*) ;;
    post-checkout:*)
        case ${1-} in
            *[!0]*) ;;
            *) . "$wtt_hooks/settings.sh" && wtt_user_hooks=$wtt_source/$wtt_user_hooks ;;
        esac
        ;;
esac
[ ! -x "$wtt_user_hooks/$wtt_event" ] || exec "$wtt_user_hooks/$wtt_event" "$@"
