"""Changed and removed patch-package patches, which no package manager reverts."""

import pytest

from tests.provision.results import is_ready, read_version, set_scripts

PATCH_PATH = "patches/left+1.0.0.patch"
# Like patch-package, this accepts a patch that is already applied.
APPLY_PATCHES = (
    'for p in patches/*.patch; do test ! -e "$p" || git apply -R --check "$p" || git apply "$p"'
    " || exit 1; done # patch-package"
)


def format_patch(version):
    path = "node_modules/left/index.js"
    return (
        f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1,2 +1,2 @@\n"
        f" #!/usr/bin/env node\n-module.exports = '1.0.0';\n+module.exports = '{version}';\n"
    )


@pytest.fixture
def patched_app(npm_app):
    set_scripts(npm_app, {"postinstall": APPLY_PATCHES}, {PATCH_PATH: format_patch("patched")})
    npm_app.run("npm", "run", "postinstall")
    return npm_app


def remove_patch(checkout):
    checkout.run_shell("git rm -r patches; git commit -m unpatch")


def test_changed_patch_is_applied_at_once(patched_app):
    patched_app.run_wtt("install")
    worktree = patched_app.create_worktree("fix")
    patched_app.commit({PATCH_PATH: format_patch("changed")})
    worktree.run_git("merge", "main")
    assert is_ready(patched_app, "fix")
    assert read_version(worktree) == "changed"


def test_removed_patch_is_reverted_by_setup_without_a_backup(patched_app):
    worktree = patched_app.create_worktree("fix")
    remove_patch(worktree)
    result = worktree.run_json("setup")
    assert (result["ready"], result["findings"]) == (True, [])
    assert read_version(worktree) == "1.0.0"
    assert read_version(patched_app.create_worktree("other", "--from", "fix")) == "1.0.0"


def test_patch_made_in_the_worktree_is_reverted_by_a_switch(npm_app):
    set_scripts(npm_app, {"postinstall": APPLY_PATCHES}, {})
    npm_app.run_wtt("install")
    worktree = npm_app.create_worktree("fix")
    worktree.commit({PATCH_PATH: format_patch("patched")})
    worktree.run_git("apply", PATCH_PATH)
    worktree.run_git("switch", "--detach", "main")
    assert read_version(worktree) == "1.0.0"
