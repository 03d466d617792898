"""Composer, Bundler, the build tools and a configured tool, each with the real program."""

import json

import pytest

from tests.ecosystems.helpers import (
    assert_gate_separates_branches,
    commit_on_branch,
    create_ready_worktree,
    find_stale_reason,
    initialize_config,
    list_files_referring_to,
    list_retained_paths,
)
from tests.ecosystems.registry import serve_registry
from tests.support import Checkout, require_program

GEMSPEC = (
    'Gem::Specification.new {{ |s| s.name = "kit"; s.version = "{}"; s.summary = "A kit";'
    ' s.authors = ["Test"]; s.files = ["lib/kit.rb"] }}\n'
)
JAVA_CLASS = "src/main/java/App.java"
POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId><version>1</version>"
    "<packaging>pom</packaging>{}</project>"
)


@pytest.fixture
def repo(tmp_path):
    return Checkout.init(tmp_path / "app")


@pytest.fixture
def library(tmp_path):
    return Checkout.init(tmp_path / "library")


def test_composer_vendor_is_copied_updated_and_checked(repo, library):
    require_program("composer")
    for version in ("1.0.0", "2.0.0"):
        manifest = {"name": "test/kit", "autoload": {"files": ["kit.php"]}}
        library.commit(
            {"composer.json": json.dumps(manifest), "kit.php": f"<?php const KIT = '{version}';"}
        )
        library.run_git("tag", version)
    manifest = {
        "repositories": [{"type": "vcs", "url": str(library.path)}, {"packagist.org": False}],
        "require": {"test/kit": "1.0.0"},
        "autoload": {"psr-4": {"App\\": "src"}},
        "scripts": {"test": "php main.php"},
    }
    app = "<?php namespace App; class Name {{ const VALUE = '{}'; }}"
    main = "<?php require 'vendor/autoload.php'; echo App\\Name::VALUE, ' ', KIT;"
    repo.write_files({"composer.json": json.dumps(manifest), "main.php": main})
    repo.write_files({"src/Name.php": app.format("original"), ".gitignore": "vendor/\n"})
    repo.run_shell("composer install -qn")
    repo.commit()
    assert initialize_config(repo) == ["composer run-script test"]

    worktree = create_ready_worktree(repo, "task")
    worktree.write_files({"src/Name.php": app.format("changed")})
    assert worktree.run_shell("php main.php").stdout == "changed 1.0.0"
    worktree.run_shell("composer require -qn --no-install test/kit:2.0.0")
    assert "composer.lock" in find_stale_reason(worktree)
    assert worktree.run_json("setup")["ready"]
    assert worktree.run_shell("php main.php").stdout == "changed 2.0.0"
    assert repo.run_shell("php main.php").stdout == "original 1.0.0"

    # A class that only a new class map can load.
    manifest["autoload"]["classmap"] = ["legacy"]
    repo.commit({"composer.json": json.dumps(manifest), "legacy/a.php": "<?php class A {}"})
    good_files = {"legacy/b.php": "<?php class B {}", "main.php": f"{main} new B;"}
    assert_gate_separates_branches(repo, {"src/Name.php": "<?php"}, good_files)


@pytest.mark.parametrize("location", ["project", "shared"])
def test_bundler_worktree_gets_gems_of_its_lockfile(repo, library, home, monkeypatch, location):
    require_program("bundle")
    monkeypatch.setenv("GEM_HOME", str(home / "gems"))
    for version in ("1", "2"):
        library.commit({"kit.gemspec": GEMSPEC.format(version), "lib/kit.rb": f"KIT = {version}\n"})
        library.run_git("tag", f"v{version}")
    gemfile = f'gem "kit", git: "{library.path}", tag: "v1"\n'
    repo.write_files({"Gemfile": gemfile, "main.rb": 'require "kit"; print KIT\n'})
    repo.write_files({".gitignore": ".bundle/\nvendor/\n"})
    if location == "project":
        repo.run_shell("bundle config set --local path vendor/bundle")
    repo.run_shell("bundle install --quiet")
    repo.configure('[merge]\nchecks = ["bundle exec ruby main.rb"]')

    worktree = create_ready_worktree(repo, "task")
    assert worktree.run_shell("bundle exec ruby main.rb").stdout == "1"
    assert list_files_referring_to(worktree, repo) == []
    commit_on_branch(repo, "newer", {"Gemfile": gemfile.replace('"v1"', '"v2"')}, "bundle lock")
    worktree = create_ready_worktree(repo, "newer", expect_install=location == "project")
    assert worktree.run_shell("bundle exec ruby main.rb").stdout == "2"
    assert repo.run_shell("bundle exec ruby main.rb").stdout == "1"
    assert_gate_separates_branches(repo, {"main.rb": "exit 1\n"})


def test_trash_retains_only_edited_file_of_composer_package_that_branch_added(repo, library):
    require_program("composer")
    library.commit({"kit.php": "<?php", "edited.php": "<?php"})
    library.run_git("archive", "--prefix=kit/", "--output=kit.zip", "HEAD")
    with serve_registry(lambda url: {"/kit.zip": (library / "kit.zip").read_bytes()}) as url:
        package = {"name": "test/kit", "version": "1.0.0", "require": {"php": ">=7"}}
        package["dist"] = {"type": "zip", "url": f"{url}/kit.zip"}
        manifest = {
            "repositories": [{"type": "package", "package": package}, {"packagist.org": False}],
            "config": {"secure-http": False},
        }
        repo.write_files({"composer.json": json.dumps(manifest)})
        repo.run_shell("composer install -qn")
        repo.commit({".gitignore": "vendor/\n.phpunit.*\n"})
        worktree = create_ready_worktree(repo, "task")
        worktree.run_shell("composer require -qn --no-audit --no-install test/kit")
        worktree.commit()
        assert worktree.run_json("setup")["ready"]
        worktree.write_files({"vendor/test/kit/edited.php": "mine", ".phpunit.result.cache": "{}"})
        assert list_retained_paths(repo, worktree) == ["vendor/test/kit/edited.php"]
        repo.run_wtt("restore")
    assert (worktree / "vendor/test/kit/edited.php").read_text() == "mine"
    assert (worktree / "vendor/test/kit/kit.php").read_text() == "<?php"


@pytest.mark.parametrize(
    ("program", "files", "broken_files"),
    [
        (
            "cmake",
            {
                "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(app C)\n"
                "add_subdirectory(src)\nenable_testing()\nadd_test(NAME app COMMAND app)\n",
                "src/CMakeLists.txt": "add_executable(app main.c)\n",
                "src/main.c": "int main(void) { return 0; }\n",
            },
            {"src/main.c": "int main(void) { return 1; }\n"},
        ),
        (
            "go",
            {"go.mod": "module app\n\ngo 1.19\n", "app.go": "package app\n"},
            {"app.go": 'package app\n\nvar Count int = "text"\n'},
        ),
        (
            "gradle",
            {
                "settings.gradle": "",
                "build.gradle": 'plugins { id "java" }\n',
                JAVA_CLASS: "class App {}\n",
            },
            {JAVA_CLASS: "class App { int count = null; }\n"},
        ),
        (
            # Compiling would need plugins from the network, which `pom` packaging does not.
            "mvn",
            {
                "pom.xml": POM.format(
                    "<artifactId>app</artifactId><modules><module>core</module></modules>"
                ),
                "core/pom.xml": POM.format("<artifactId>core</artifactId>"),
            },
            {"core/pom.xml": POM.format("")},
        ),
    ],
    ids=["cmake", "go", "gradle", "maven"],
)
def test_proposed_checks_of_build_tool_fail_only_on_broken_code(repo, program, files, broken_files):
    require_program(program)
    repo.commit(files | {".gitignore": ".gradle/\nbuild/\n"} if program == "gradle" else files)
    assert initialize_config(repo)
    worktree = create_ready_worktree(repo, "task", expect_install=program == "cmake")
    assert worktree.run_json("check")["passed"]
    worktree.write_files(broken_files)
    assert worktree.run_json("check", status=1)["reason"] == "checks-failed"


def test_configured_tool_is_installed_from_inputs_of_each_branch(repo):
    repo.write_files({".gitignore": "deps/\n", "deps.lock": "1\n", "deps/version": "1\n"})
    repo.configure("""
        [[worktree.dependencies]]
        path = "deps"
        inputs = ["*.lock"]
        install = "mkdir -p deps && cp deps.lock deps/version"
        [merge]
        checks = ["grep -q '^[12]$' deps/version"]
    """)
    assert (
        create_ready_worktree(repo, "same", expect_install=True) / "deps/version"
    ).read_text() == "1\n"
    assert_gate_separates_branches(repo, {"deps.lock": "3\n"})
    worktree = create_ready_worktree(repo, "broken", expect_install=True)
    assert (worktree / "deps/version").read_text() == "3\n"
