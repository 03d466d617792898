import json
import re
import tomllib

import pytest

from tests.support import Checkout, run_on_terminal
from worktree_tools.filetree.copy import can_clone_between

FILE = ".worktree-tools.toml"


def run_init(repo):
    repo.run_wtt("init")
    return tomllib.loads((repo / FILE).read_text())


def build_package_json(**fields):
    return {"package.json": json.dumps(fields)}


def test_init_without_project_writes_nothing(repo):
    assert "nothing was written" in repo.run_wtt("init").stdout
    assert not (repo / FILE).exists()


def test_init_proposes_scripts_as_approved_checks(repo):
    repo.commit(
        build_package_json(
            scripts={"test": "true", "lint": "true", "build": "true", "dev": "serve"}
        )
    )
    assert run_init(repo) == {
        "worktree": {"setup": []},
        "merge": {"checks": ["npm run lint", "npm test", "npm run build"]},
    }
    assert repo.run_json("check")["passed"]


def test_init_skips_placeholder_and_fixing_scripts(repo):
    scripts = {"test": 'echo "Error: no test specified" && exit 1', "lint": "eslint --fix ."}
    repo.commit(build_package_json(scripts=scripts))
    assert run_init(repo)["merge"]["checks"] == []


def build_workspace(root, **members):
    files = {
        f"libs/{name}/package.json": json.dumps({"name": name, **fields})
        for name, fields in members.items()
    }
    return files | build_package_json(workspaces=["libs/*"], **root)


def test_init_proposes_to_fetch_only_submodules_that_are_not_populated(repo, tmp_path):
    library = Checkout.init(tmp_path / "library")
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library)
    repo.commit({"Makefile": "test:\n"})
    assert repo.run_json("init")["setup"] == []
    repo.run_shell("git submodule deinit -q library; rm .worktree-tools.toml")
    assert repo.run_json("init")["setup"] == ["git submodule update --init --recursive"]


def test_init_builds_only_libraries_that_are_imported_from_their_output(repo):
    built = {"main": "./dist/index.js", "scripts": {"build": "tsc", "test": "vitest run"}}
    typed = {"exports": {".": {"types": "./dist/index.d.ts", "default": "./src/index.ts"}}}
    files = build_workspace(
        {},
        a=built | {"dependencies": {"b": "*"}},
        b=built,
        typed=built | typed,
        server=built | {"dependencies": {"a": "*", "typed": "*"}},
    )
    workspace = "packages:\r\n  - 'libs/*' # all\r\ncatalog:\r\n  a: 1\r\n"
    repo.commit(files | {"pnpm-lock.yaml": "", "pnpm-workspace.yaml": workspace})
    builds = [{"run": f"cd libs/{n} && pnpm run build", "paths": [f"libs/{n}/**"]} for n in "ba"]
    assert run_init(repo) == {
        "worktree": {"setup": builds},
        "merge": {"checks": ["pnpm --recursive run test"]},
    }


def test_init_proposes_build_of_application_only_as_check(repo):
    repo.commit(
        build_package_json(main="dist/main.js", scripts={"build": "tsc", "start": "node ."})
    )
    assert run_init(repo) == {"worktree": {"setup": []}, "merge": {"checks": ["npm run build"]}}


def test_init_follows_root_scripts_into_members(repo):
    scripts = {name: f"npm run {name} --workspaces" for name in ("lint", "test")}
    web = {
        "scripts": {"lint": "biome check --write", "test": "npm run e2e", "e2e": "playwright test"}
    }
    repo.commit(build_workspace({"scripts": scripts}, web=web, api={"scripts": {"test": "jest"}}))
    assert run_init(repo)["merge"]["checks"] == ["cd libs/api && npm test"]


def test_init_runs_tests_of_uv_member_in_that_member(repo):
    repo.commit(
        {
            "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]\n',
            "uv.lock": 'source = { editable = "packages/api" }\n',
            "packages/api/pyproject.toml": '[dependency-groups]\ntest = ["pytest"]\n',
            "packages/api/tests/test_api.py": "",
            "packages/api/scripts/test.sh": "set -e\nAPP_ENV=test coverage run -m pytest\n",
        }
    )
    expected = "cd packages/api && APP_ENV=test uv run --locked --group test pytest"
    assert run_init(repo)["merge"]["checks"] == [expected]


MIGRATION_PROJECTS = {
    "alembic": (
        {"requirements.txt": "alembic", "alembic.ini": "", "db/script.py.mako": ""},
        {"run": "python3 -m alembic upgrade head", "paths": ["db/versions/**"]},
    ),
    "django": (
        {"requirements.txt": "django", "src/manage.py": "import django"},
        {"run": "cd src && python3 manage.py migrate --noinput", "paths": ["src/**/migrations/**"]},
    ),
    "prisma": (
        {"package.json": "{}", "db/schema.prisma": "", "db/migrations/1/migration.sql": ""},
        {"run": "npx --no prisma migrate deploy", "paths": ["db/migrations/**"]},
    ),
    "drizzle": (
        build_package_json(scripts={"migrate": "dotenv -- drizzle-kit migrate"})
        | {"drizzle.config.ts": "", "drizzle/meta/_journal.json": ""},
        {"run": "npm run migrate", "paths": ["drizzle/**"]},
    ),
    "rails": (
        {"Gemfile": "", "bin/rails": ""},
        {"run": "SCHEMA=/dev/null bin/rails db:migrate", "paths": ["db/migrate/**"]},
    ),
    "laravel": (
        {"composer.json": "{}", "artisan": ""},
        {"run": "php artisan migrate --no-interaction", "paths": ["database/migrations/**"]},
    ),
}


@pytest.mark.parametrize("tool", MIGRATION_PROJECTS)
def test_init_proposes_migrations_only_for_isolated_database(repo, tool):
    files, expected = MIGRATION_PROJECTS[tool]
    repo.commit(files | {".gitignore": ".env\n*.db\n"})
    assert run_init(repo)["worktree"]["setup"] == []
    (repo / FILE).unlink()
    repo.write_files({".env": "DATABASE_URL=sqlite:///dev.db\n", "dev.db": ""})
    assert run_init(repo)["worktree"]["setup"] == [expected]


def test_init_proposes_django_tests_unless_pytest_is_set_up_for_them(repo):
    repo.commit({"requirements.txt": "django\npytest\n", "src/manage.py": "import django"})
    assert run_init(repo)["merge"]["checks"] == ["cd src && python3 manage.py test --noinput"]
    (repo / FILE).unlink()
    repo.commit({"requirements.txt": "django\npytest-django\n", "src/shop/tests.py": ""})
    assert run_init(repo)["merge"]["checks"] == ["python3 -m pytest"]


def test_init_proposes_port_for_loopback_urls_without_secrets(repo):
    lines = [
        '\ufeffPORT="3000"',
        "APP_URL=http://localhost:3000/app",
        "MAIL=http://localhost:30001",
    ]
    lines += ["HOOK=http://localhost:3000/?token=secret", "ADMIN=http://me:secret@localhost:3000"]
    repo.write_files({".env": "\r\n".join(lines), "web/.env.local": "API=ws://127.0.0.1:3000\n"})
    repo.commit({"web/index.html": ""})
    assert run_init(repo)["worktree"]["env"] == {
        "PORT": "{port}",
        "APP_URL": "http://localhost:{port}/app",
        "API": "ws://127.0.0.1:{port}",
    }


def test_init_names_ignored_paths_that_are_not_copied(repo):
    repo.commit({".gitignore": "*.bin\n", "licence.bin": ""})
    assert "`/licence.bin` to .worktreeinclude" in repo.run_wtt("init").stdout


def test_verification_comments_out_commands_that_fail_hang_or_write(repo):
    scripts = {
        "build": "false",
        "check": "sleep 600",
        "lint": "echo x >README",
        "typecheck": "false",
    }
    repo.commit(build_package_json(main="dist/a.js", scripts=scripts | {"test": "true"}))
    repo.write_files({".git/worktree-tools/config.toml": "[merge]\ntimeout = 15\n"})
    repo.run_wtt("init")  # Verification replaces a file that has not been edited.
    result = repo.run_json("init", "--verify")
    assert (result["setup"], result["checks"]) == ([], ["npm test"])
    assert len(result["rejected"]) == 4
    text = (repo / FILE).read_text()
    for name, reason in [("check", "timed out"), ("lint", "changed"), ("typecheck", "exit 1")]:
        assert re.search(f'# "npm run {name}",  # .*{reason}', text)
    assert (repo / "README").read_text() == "hello\n"


def test_init_checks_each_project_in_its_directory_and_skips_fixtures(repo):
    repo.commit(
        {
            "the api/pyproject.toml": '[dependency-groups]\ndev = ["pytest>=8"]\n',
            "the api/uv.lock": "",
            "the api/test_api.py": "",
            "engine/Cargo.toml": "[workspace]\n",
            "tests/fixtures/demo/package.json": '{"scripts": {"test": "false"}}',
        }
    )
    assert run_init(repo)["merge"]["checks"] == [
        "cd 'the api' && uv run --locked pytest",
        "cd engine && cargo test --workspace",
    ]


def test_init_keeps_shows_and_approves_existing_config(repo):
    text = '[merge]\nchecks = ["echo mine"]  # Mine.\n'
    repo.commit(build_package_json(scripts={"test": "false"}) | {FILE: text})
    assert "echo mine" in repo.run_wtt("init").stdout
    assert (repo / FILE).read_text() == text
    assert repo.run_json("check")["passed"]


def test_init_in_linked_worktree_writes_to_main_checkout(repo):
    repo.commit({"Makefile": "test:\n\ttrue\n"})
    assert repo.add_worktree("side").run_json("init")["checks"] == ["make test"]
    assert (repo / FILE).exists()


def test_init_proposes_check_script_without_the_scripts_that_it_runs(repo):
    scripts = {"check": "npm run lint && tsc", "lint": "eslint .", "test": "vitest run"}
    repo.commit(build_package_json(scripts=scripts))
    assert run_init(repo)["merge"]["checks"] == ["npm run check", "npm test"]


def test_init_proposes_ruff_without_fixes(repo):
    repo.commit({"pyproject.toml": "[tool.ruff]\nfix = true\n", "requirements-dev.txt": "ruff\n"})
    assert run_init(repo)["merge"]["checks"] == ["python3 -m ruff check --no-fix"]


def test_init_proposes_to_keep_cargo_target_between_checks(repo):
    repo.commit({"Cargo.toml": ""})
    assert run_init(repo)["merge"] == {"checks": ["cargo test"], "cache": ["target"]}


def test_verification_ignores_the_approval_of_a_deleted_file(repo):
    repo.configure('[worktree]\nsetup = ["false"]\n')
    (repo / FILE).unlink()
    repo.commit({"Makefile": "test:\n\ttrue\n"})
    assert repo.run_json("init", "--verify")["checks"] == ["make test"]


@pytest.mark.parametrize(("answer", "expected"), [("y", []), ("n", ["make test"])])
def test_init_on_terminal_offers_verification(repo, answer, expected):
    repo.commit({"Makefile": "test:\n\ttouch ran; false\n"})
    run_on_terminal("wtt", "init", cwd=repo, input=f"{answer}\n")
    assert run_init(repo)["merge"]["checks"] == expected
    assert not (repo / "ran").exists()


def test_init_on_terminal_offers_install_method_where_files_cannot_be_cloned(repo):
    repo.commit({"package.json": "{}", "pnpm-lock.yaml": "", "node_modules/a/index.js": "a" * 5000})
    local_config = repo / ".git/worktree-tools/config.toml"
    repo.write_files({local_config: "[worktree] # mine\nspares = 0\n"})
    can_clone = can_clone_between(repo / ".git", repo.path.parent)
    output = run_on_terminal("wtt", "init", cwd=repo, input="y\n")
    assert ("Use it in this clone?" in output) != can_clone
    expected = {"spares": 0} if can_clone else {"spares": 0, "method": "install"}
    assert tomllib.loads(local_config.read_text()) == {"worktree": expected}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"Gemfile": "", "Rakefile": 'task "spec" do\nend\n'}, "bundle exec rake spec"),
        ({"Gemfile": 'gem "rspec"\n', "spec/a_spec.rb": ""}, "bundle exec rspec"),
        ({"composer.json": '{"require-dev": {"phpunit/phpunit": "*"}}'}, "composer exec phpunit"),
        ({"pom.xml": "", "mvnw": ""}, "sh mvnw --batch-mode verify"),
    ],
)
def test_init_proposes_test_runner_of_project(repo, files, expected):
    repo.commit(files)
    assert run_init(repo)["merge"]["checks"] == [expected]
