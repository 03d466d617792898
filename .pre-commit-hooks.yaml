- id: worktree-tools
  name: install the worktree-tools git hooks
  description: Installs the git hooks of worktree-tools in this clone, and keeps them in place.
  entry: wtt hook worktree-tools
  language: python
  language_version: python3.15
  stages: [pre-commit]
  always_run: true
  pass_filenames: false
  minimum_pre_commit_version: "3.2.0"

- id: worktree-setup
  name: set up a new worktree
  description: Copies dependencies and .env files into the worktree that `git worktree add` made.
  entry: wtt hook worktree-setup
  language: python
  language_version: python3.15
  stages: [post-checkout]
  always_run: true
  pass_filenames: false
  verbose: true
  minimum_pre_commit_version: "3.2.0"

- id: record-branch-switch
  name: record a branch switch
  description: Records the switch for `wtt log` and for agents that work in this directory.
  entry: wtt hook record-branch-switch
  language: python
  language_version: python3.15
  stages: [post-checkout]
  always_run: true
  pass_filenames: false
  verbose: true
  minimum_pre_commit_version: "3.2.0"

- id: merge-checks
  name: check a merge
  description: Refuses a merge into the target branch unless its result passes the checks.
  entry: wtt hook merge-checks
  language: python
  language_version: python3.15
  stages: [prepare-commit-msg, post-merge]
  always_run: true
  pass_filenames: false
  verbose: true
  minimum_pre_commit_version: "3.2.0"

- id: cleanup-merged
  name: clean up merged worktrees
  description: Moves worktrees whose branches are merged to the trash.
  entry: wtt hook cleanup-merged
  language: python
  language_version: python3.15
  stages: [post-merge, post-rewrite]
  always_run: true
  pass_filenames: false
  verbose: true
  minimum_pre_commit_version: "3.2.0"
