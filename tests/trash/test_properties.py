"""Random installs, edits, clock steps, removals, restores and kills on a real virtualenv.

Every edit writes a unique token. Each token must be in the worktree after every restore.
"""

import base64
import hashlib
import os
import random
import re
import zipfile

import pytest

from tests.cleanup.scenarios import read_files, run_until_killed
from tests.support import require_program

pytestmark = pytest.mark.usefixtures("no_worker")

CLOCK_SHIFT_MODULE = """
import os, time
offset, get_time, get_time_ns = int(os.environ["CLOCK_OFFSET"]), time.time, time.time_ns
time.time, time.time_ns = lambda: get_time() + offset, lambda: get_time_ns() + offset * 10**9
"""
EDITS = [
    'echo "# $TOKEN" >> $SITE/alpha/__init__.py',
    'echo "# $TOKEN" >> $SITE/alpha/data.py; touch -r $SITE/alpha $SITE/alpha/data.py',
    'echo "# $TOKEN" >> .venv/bin/activate',
    "mkdir -p $SITE/notes; echo $TOKEN > $SITE/notes/$TOKEN",
    'uv pip install -q gamma; echo "# $TOKEN" >> $SITE/gamma/__init__.py',
    "echo KEY=$TOKEN >> .env",
    "echo $TOKEN >> README",
]
INSTALLS = [
    "uv pip install -q beta; echo beta >> requirements.txt; git commit -qm beta requirements.txt",
    "uv pip install -q gamma",
    "uv pip install -q --reinstall alpha",
    "cd ../../app; uv pip install -q --reinstall alpha",
    "cd ../../app; uv pip install -q gamma",
]


def build_wheel(directory, name):
    metadata = f"{name}-1.dist-info"
    files = {
        f"{name}/__init__.py": f"name = {name!r}\n",
        f"{name}/data.py": "value = 1\n",
        f"{metadata}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{metadata}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{metadata}/RECORD,,\n"
    with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
            record += f"{path},sha256={digest.decode()},{len(text)}\n"
            wheel.writestr(path, text)
        wheel.writestr(f"{metadata}/RECORD", record)


def find_tokens(worktree):
    """Return the pairs of a token and its file."""
    return {
        (token, path)
        for path, (_, content) in read_files(worktree).items()
        for token in re.findall(rb"token-\d+", os.fsencode(content))
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("WTT_TEST_SEEDS", 4))))
def test_every_written_byte_is_in_place_or_restorable(repo, tmp_path, monkeypatch, seed):
    require_program("uv")
    generator = random.Random(seed)
    for name in ("alpha", "beta", "gamma"):
        build_wheel(tmp_path, name)
    (tmp_path / "sitecustomize.py").write_text(CLOCK_SHIFT_MODULE)
    variables = {"UV_FIND_LINKS": tmp_path, "UV_OFFLINE": 1, "UV_LINK_MODE": "copy"}
    for name, value in {**variables, "PYTHONPATH": tmp_path, "CLOCK_OFFSET": 0}.items():
        monkeypatch.setenv(name, str(value))
    repo.commit({"requirements.txt": "alpha\n"})
    repo.run_shell("uv venv -q; uv pip install -q -r requirements.txt; echo KEY=1 > .env")
    [site] = (path.relative_to(repo) for path in repo.path.glob(".venv/lib/*/site-packages"))

    def run_with_clock_step(max_event_number, *args):
        monkeypatch.setenv("CLOCK_OFFSET", str(generator.choice([0, -3600, 600, 40 * 86400])))
        if generator.random() < 0.6:
            run_until_killed(repo, generator.randint(1, max_event_number), *args)
        else:
            repo.run_wtt(*args, status=None)

    worktree = repo.create_worktree("fix")
    for round_number in range(3):
        scripts = generator.sample(INSTALLS, 2) + generator.sample(EDITS, generator.randint(1, 2))
        generator.shuffle(scripts)
        for index, script in enumerate(scripts):
            worktree.run_shell(
                script, env={"TOKEN": f"token-{round_number}{index}", "SITE": str(site)}
            )
        if not (expected_tokens := find_tokens(worktree)):
            continue  # A reinstall has overwritten the only edit.
        run_with_clock_step(40, "remove", "--force", "fix")
        if worktree.path.exists():
            repo.run_wtt("remove", "--force", "fix")
        run_with_clock_step(60, "setup", "--wait")
        run_with_clock_step(150, "restore", "fix")
        repo.run_wtt("setup", "--wait")
        if not worktree.path.exists():
            repo.run_wtt("restore", "fix")
        repo.run_wtt("setup", worktree)
        assert expected_tokens <= find_tokens(worktree)
        worktree.run(".venv/bin/python", "-c", "import alpha.data")
