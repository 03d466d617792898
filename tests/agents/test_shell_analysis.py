import random
import re
import shlex
import subprocess

import pytest

from worktree_tools.agents.programs import is_read_only, list_targets
from worktree_tools.agents.shell import parse_command_line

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
node -v && test -f .env && [[ -d a || b > c ]]
awk -F: 'NR>=10 && NR<=40 {print $1 " > " $2}' a
sed -E 's/w(.)/e/g; /we/d' a
for f in *; do echo "$f"; head -5 "$f"; done
if [ -f a ]; then cat <<< a; else case $x in a|b) ls;; *) pwd;; esac; fi
git log $(git merge-base main HEAD)..HEAD | xargs wc -l &
find . -exec grep -l a {} +
"""
WRITING_COMMANDS = r"""
npm test
./sed -n 1p a
/tmp/ls
PATH=. ls
env rm a
cat a > b
cat a >> b
cat a >| b
cat a &> b
cat a >&b
cat a >/dev/null/../x
ls 2>/dev/null -la; rm x
sort a >/dev/null -o b
cat <(rm a)
echo $(rm a)
echo `rm a`
echo "$(rm a)"
echo "`rm a`"
echo ${x:-$(rm a)}
echo $(($(rm a)))
case a in a) rm a;; esac
ls && rm a
ls | tee a
ls | xargs rm
ls & rm a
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
x="-o a"; sort $x
sed s/a/b/w out
echo rm a | sh
gh pr checkout 12
gh api -X DELETE repos/a/b
python --version x.py
git fetch origin main:main
wtt session delete a --remove-worktree
"""


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "files").mkdir()
    for name in ("a", "b", "-o", "-delete"):
        (tmp_path / "files" / name).write_text("2\n1\n")
    return tmp_path / "files"


def is_reading_line(text, directory):
    return all(map(is_read_only, parse_command_line(text, directory)))


def test_reading_commands_are_recognized(directory):
    lines = READ_ONLY_COMMANDS.strip().split("\n")
    assert [line for line in lines if not is_reading_line(line, directory)] == []


def test_other_commands_may_write(directory):
    lines = WRITING_COMMANDS.strip().split("\n")
    lines += ["ls\nrm a", "ls\rx", "sort -\\\no a", "cat <<E\n$(rm a)\nE", "cat <<E\nE\nrm a"]
    assert [line for line in lines if is_reading_line(line, directory)] == []


@pytest.mark.parametrize(
    "text", ["wtt new a --carry", "ls; wtt session release", "git fetch -p origin"]
)
def test_session_command_or_fetch_has_no_target(text, directory):
    assert not any(map(list_targets, parse_command_line(text, directory)))


@pytest.mark.parametrize(
    "text", ["a=x; " + "a=$a$a; " * 60, "echo " + "{a,b}" * 60, "(" * 5000, "echo 'a"], ids=len
)
def test_malformed_or_explosive_line_is_an_unknown_program_with_its_words(text, directory):
    commands = parse_command_line(f"{text}; rm /x/y", directory)
    assert "/x/y" in [str(target.path) for target in list_targets(commands[-2])]


def test_words_are_expanded_as_bash_expands_them(directory):
    rng = random.Random(3)
    tokens = ["a", "b/", " ", " ", "'c d'", '"$v"', "$v", "${v}", "\\ ", "{x,y}", '"*"', "?"]
    tokens += ["$(echo e)", '"`echo f`"', '"\\"\\$"', "''", " 2>/dev/null ", "\\\n", "'{,}'"]
    words = ["".join(rng.choices(tokens, k=rng.randint(1, 6))) for _ in range(500)]
    lines = [f"v='1 2'; printf '<%s>' z {re.sub(r'\$v(?!\")', '$v/', w)}; echo" for w in words]
    output = subprocess.check_output(["bash"], input="\n".join(lines), cwd=directory, text=True)
    for line, expected in zip(lines, output.splitlines(), strict=True):
        [command] = [c for c in parse_command_line(line, directory) if c.program == "printf"]
        assert "".join(f"<{word}>" for word in command.words[2:]) == expected, line


def test_commands_classified_as_read_change_no_file_in_bash(directory):
    rng = random.Random(8)
    programs = ["ls", "cat", "echo", "sort", "uniq", "sed", "find", "true"]
    tokens = [*programs, *shlex.split("a a b -n 1p -o -i w -delete . rm touch * 2 /dev/null -")]
    tokens += [*" " * 25, *";|&\n<>'\"\\#(){}$`=!", " && ", " | ", "; ", " '", "' "]
    commands = {
        f"{rng.choice(programs)} {''.join(rng.choices(tokens, k=rng.randint(1, 9)))}"
        for _ in range(6000)
    }
    readers = sorted(command for command in commands if is_reading_line(command, directory))
    assert len(readers) > 500
    before = {path: path.stat().st_ctime_ns for path in (directory, *directory.iterdir())}
    script = "".join(f"(eval {shlex.quote(command)}) </dev/null\n" for command in readers)
    subprocess.run(["bash"], input=script.encode(), cwd=directory, capture_output=True)
    assert {path: path.stat().st_ctime_ns for path in (directory, *directory.iterdir())} == before
