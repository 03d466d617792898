import random
import shlex
import subprocess

import pytest

from worktree_tools.agents.shell.effect import CommandEffect, classify_command

READ_ONLY_COMMANDS = r"""
ls -la src/*.py ~/x
cat a | grep -n "a b" | sort -u | uniq -c | head -20
cd src && git status --short; git log --oneline -5 HEAD~2 || true
git -C ../other --no-pager diff main...HEAD -- '*.py'
git branch -avv
git branch --list 'task-*'
git stash list
git config --get user.name
git log --format=%H 2>/dev/null
rg -n 'foo\(.*\)$' src 2>&1 | wc -l
grep -E "a\|b" é.txt
find . -name '*.py' -type f
sed -n '10,20p' file
sed -n 1,5p a b
wtt list --json
wtt undo --list
gh pr view 12 --json title | jq .title
gh api repos/a/b
python --version
"""
WRITING_COMMANDS = r"""
npm test
./sed -n 1p a
/tmp/ls
PATH=. ls
ls; X=1 cat a
env rm a
cat a > b
cat a >> b
cat a >| b
cat a &> b
cat a >&b
cat a >/dev/null/../x
ls 2>/dev/null -la; rm x
sort a >/dev/null -o b
cat <<< a
cat <(rm a)
echo $(rm a)
echo `rm a`
echo "$(rm a)"
echo "`rm a`"
echo ${x:=1}
echo $((x=1))
ls && rm a
ls | tee a
ls | xargs rm
ls & rm a
ls &
ls; (rm a)
ls; { rm a; }
ls; for a in b; do rm a; done
ls; ls() { rm a; }
ls 'unclosed
uniq in out
uniq -c in out
uniq - out
uniq *
sort -o out in
sort -uo out in
sort --out=out in
sort "-o" out
sort -\o out
sort {-o,out}
sort --compress-program=./x
find . -delete
find . '-'delete
find . -exec rm {} +
find . -fprint out
find *
sed -i s/a/b/ f
sed -n 1p -i f
sed -n 'w out' f
sed -n '1p;w out' f
sed -n '1e rm a' f
rg --pre ./x a
tree -o out
date -s now
printf -v PATH .
git -c core.pager=./x log
git diff --output=out
git diff --out out
git grep -Ovim a
git branch new
git branch -D old
git branch --list -D old
git tag v1
git stash
git config a.b c
git remote add a b
git reflog expire --all
git commit -m a
git
awk '{print > "a"}'
wtt merge
wtt undo
gh pr checkout 12
gh api -X DELETE repos/a/b
python --version x.py
git fetch origin main:main
wtt session delete a --remove-worktree
"""


@pytest.mark.parametrize("command", READ_ONLY_COMMANDS.strip().split("\n"))
def test_read_only_command_is_classified_as_read(command):
    assert classify_command(command) is CommandEffect.READS


@pytest.mark.parametrize(
    "command",
    [
        *WRITING_COMMANDS.strip().split("\n"),
        "",
        "ls\nrm a",
        "ls\rx",
        "sort -\\\no a",
        "ls " + "a" * 20_000,
    ],
    ids=lambda command: command[:40],
)
def test_other_command_is_classified_as_write(command):
    assert classify_command(command) is CommandEffect.WRITES


@pytest.mark.parametrize(
    "command", ["wtt new a --carry", "ls; wtt session release", "git fetch -p origin"]
)
def test_session_command_or_fetch_leaves_files(command):
    assert classify_command(command) is CommandEffect.LEAVES_FILES


def test_commands_classified_as_read_change_no_file_in_bash(tmp_path):
    rng = random.Random(8)
    programs = ["ls", "cat", "echo", "sort", "uniq", "sed", "find", "true"]
    tokens = [*programs, *shlex.split("a a b -n 1p -o -i w -delete . rm touch * 2 /dev/null -")]
    tokens += [*" " * 25, *";|&\n<>'\"\\#(){}$`=!", " && ", " | ", "; ", " '", "' "]
    commands = {
        f"{rng.choice(programs)} {''.join(rng.choices(tokens, k=rng.randint(1, 9)))}"
        for _ in range(6000)
    }
    readers = sorted(
        command for command in commands if classify_command(command) is CommandEffect.READS
    )
    assert len(readers) > 500
    directory = tmp_path / "files"
    directory.mkdir()
    for name in ("a", "b", "-o"):
        (directory / name).write_text("2\n1\n")
    before = {path: path.stat().st_ctime_ns for path in (directory, *directory.iterdir())}
    script = "".join(f"(eval {shlex.quote(command)}) </dev/null\n" for command in readers)
    subprocess.run(["bash"], input=script.encode(), cwd=directory, capture_output=True)
    assert {path: path.stat().st_ctime_ns for path in (directory, *directory.iterdir())} == before
