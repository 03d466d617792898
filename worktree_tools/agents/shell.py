"""The parser that lists the simple commands of a bash command line. It runs nothing.

Every branch of a conditional counts as taken, so no syntax tree is needed: reserved words are
skipped, and each command is expanded where it is read. A value with alternatives, such as a loop
variable, is covered by parsing the line again for each alternative.
"""

import itertools
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
lazy import glob

from worktree_tools.agents.programs import (
    UNKNOWN,
    SimpleCommand,
    predict_outputs,
    predict_variable,
    resolve_operand,
    unwrap_command,
)

_MAX_PASS_COUNT = 500
_MAX_GLOB_MATCH_COUNT = 1000
_MAX_GLOB_DEPTH = 3  # Of the path components that have a wildcard.
_MAX_COST = 6_000_000  # In characters, since `a=$a$a` and `{a,b}{a,b}` grow exponentially.
_TOKEN_COST = 40

_RESERVED_WORDS = r"(?:if|then|elif|else|fi|while|until|do|done|esac|function +[\w-]+|[!{}])"
_ARITHMETIC = r"\(\((?:(?!\$\()[^()`]|\([^()`]*+\))*+\)\)"
_BLANKS = r"(?:[ \t]|\\\n)*+(?:#.*)?"
_NON_COMMAND = rf"{_RESERVED_WORDS}(?![^ \t\n;&|()<>])|(?:for *)?{_ARITHMETIC}"
_OPERATOR = r"&&|\|[|&]?|;;&?|;&|\( *\)|[;\n()]|&(?!>)|\Z"
_REDIRECT = r"\d*+(<<[<-]?|<[>&]|>[>&|]|[<>](?!\()|&>>?)[ \t]*"
_ASSIGNMENT = r"([A-Za-z_]\w*+)\+?="
_WORD_PART = r"""(?s)[^ \t\n;&|()<>'"\\$`]+|\$?'|\$?"|\\.?|[<>]\(|[$`]"""
_QUOTED_PART = r"""(?s)[^"\\$`]+|\\.?|[$`"]|\Z"""
_PARAMETER = rf"([A-Za-z_]\w*)|[\d@*#?$!-]|{_ARITHMETIC}"
# Until a word has been split and globbed, its quoted special characters are private-use characters.
_QUOTE = {ord(character): 0xF0000 + ord(character) for character in "*?[{},~ \t\n"}
_UNQUOTE = {quoted: plain for plain, quoted in _QUOTE.items()}
_UNQUOTE_IN_GLOB = _UNQUOTE | {_QUOTE[ord(character)]: f"[{character}]" for character in "*?["}
_compile_pattern = cache(re.compile)  # Faster than the cache in `re`.


class _UnsupportedSyntaxError(Exception):
    """The command line is malformed, or too large to expand."""


class _Shell:
    """The state of one shell process."""

    def __init__(self, directory: Path, variables: frozendict[str, str] = frozendict()) -> None:
        self.directory = self.previous_directory = directory
        self.variables = variables


class _Pass:
    """One evaluation of the command line, which takes the alternative at `index` of each value."""

    def __init__(self, index: int, cost: int) -> None:
        self.index, self.cost = index, cost
        self.alternative_count = 1
        self.commands: list[SimpleCommand] = []

    def select_alternative(self, values: Sequence[str]) -> str:
        self.alternative_count = max(self.alternative_count, len(values))
        return values[self.index % len(values)] if values else UNKNOWN

    def add_cost(self, size: int) -> None:
        self.cost += size + _TOKEN_COST
        if self.cost > _MAX_COST:
            raise _UnsupportedSyntaxError


def parse_command_line(text: str, directory: Path) -> list[SimpleCommand]:
    """Return the simple commands in order. The last is empty, and has the shell's final state."""
    # JSON allows these lone surrogates, and no path does.
    text = re.sub(r"[\ud800-\udc7f\udd00-\udfff]", "?", text)
    commands: list[SimpleCommand] = []
    current_pass, pass_count = _Pass(0, 0), 1
    while current_pass.index < min(pass_count, _MAX_PASS_COUNT):
        shell = _Shell(directory)
        try:
            _Parser(text, shell, current_pass).parse_list()
            pass_count = max(pass_count, current_pass.alternative_count)
        except _UnsupportedSyntaxError, RecursionError:
            current_pass.commands.append(build_opaque_command(text, shell.directory))
            pass_count = 0
        known_commands = set(commands)
        commands += [command for command in current_pass.commands if command not in known_commands]
        current_pass = _Pass(current_pass.index + 1, current_pass.cost + len(text))
    return [*commands, SimpleCommand(shell.directory, variables=shell.variables)]


def build_opaque_command(text: str, directory: Path) -> SimpleCommand:
    """Represent `text`, which cannot be parsed, as an unknown program that is given its words."""
    return SimpleCommand(directory, (UNKNOWN, *re.findall(r"""[^\s;&|()<>'"]+""", text)))


class _Parser:
    def __init__(self, text: str, shell: _Shell, current_pass: _Pass) -> None:
        self._text, self._shell, self._pass = text, shell, current_pass
        self._position = 0
        self._here_documents: tuple[int, int] | None = None  # Their span after the current line.

    def parse_list(self, stdin: str = UNKNOWN, *, is_subshell: bool = False) -> str:
        """Parse to the end of the text or of the subshell, and return the predicted output."""
        output, pipe = UNKNOWN, stdin
        while True:
            command, operator = self._parse_command(pipe)
            if operator == "(":
                output = self._parse_subshell(pipe)
            if operator.startswith("(") and operator != "(":  # The name of a function.
                continue
            if command.words or command.output_paths:
                output = self._evaluate_command(command, must_succeed=operator == "&&")
            else:
                self._shell.variables = command.variables
            if operator in ("", ")"):
                if is_subshell != (operator == ")"):
                    raise _UnsupportedSyntaxError
                return output
            if operator in (";;", ";&", ";;&") or command.program == "case":
                self._consume(r"(?!\s*esac\b)\s*+\(?[^()`]{0,500}\)")  # A pattern.
            pipe = output if operator in ("|", "|&") else stdin

    def _parse_subshell(self, stdin: str = UNKNOWN) -> str:
        parent = self._shell
        self._shell = _Shell(parent.directory, parent.variables)
        output = self.parse_list(stdin, is_subshell=True)
        self._shell = parent
        return output

    def _parse_command(self, stdin: str) -> tuple[SimpleCommand, str]:
        """Return the next command, and the operator that ends it."""
        words: list[str] = []
        output_paths, variables, operator = [], self._shell.variables, ""
        while words[:3:2] != ["case", "in"]:
            self._consume(_BLANKS)
            is_in_test = words[:1] == ["[["] and words[-1] != "]]"
            if is_in_test and self._consume(r"[&|()<>\n]"):
                continue
            if not words and self._consume(_NON_COMMAND):
                continue
            if match := self._consume(_OPERATOR):
                operator = match[0]
                break
            if match := self._consume(_REDIRECT):
                if match[1] in ("<<", "<<-"):
                    stdin = self._parse_here_document()
                elif match[1] == "<<<":
                    stdin = self._parse_word().translate(_UNQUOTE)
                else:
                    path = " ".join(self._expand_word(self._parse_word()))
                    is_descriptor = match[1] == ">&" and re.fullmatch(r"\d+|-", path)
                    is_device = re.fullmatch(r"/dev/(null|std\w+|tty|fd/\d+)", path)
                    if ">" in match[1] and not (is_descriptor or is_device):
                        output_paths.append(path)
            elif words[:1] in ([], ["export"], ["local"], ["declare"], ["readonly"]) and (
                match := self._consume(_ASSIGNMENT)
            ):
                variables |= {match[1]: self._parse_value()}
                self._pass.add_cost(len(variables))
            else:
                words += self._expand_word(self._parse_word())
        else:
            operator = ";"
        if operator == "\n" and self._here_documents:
            if self._position != self._here_documents[0]:
                raise _UnsupportedSyntaxError
            self._position, self._here_documents = self._here_documents[1], None
        command = SimpleCommand(self._shell.directory, tuple(words), variables, tuple(output_paths))
        return command._replace(stdin=stdin), operator

    def _evaluate_command(self, command: SimpleCommand, *, must_succeed: bool) -> str:
        """Record `command` or apply it to the shell, and return its predicted output."""
        shell, output = self._shell, UNKNOWN
        if command.output_paths:
            self._pass.commands.append(command._replace(words=(), stdin=UNKNOWN))
        for inner in unwrap_command(command._replace(output_paths=())):
            self._pass.add_cost(sum(map(len, inner.words)) + 10 * len(inner.variables))
            match inner.words:
                case ("for", name, _, *values):
                    shell.variables |= {name: self._pass.select_alternative(values)}
                case ("read", *names):
                    shell.variables |= dict.fromkeys(names, self._find_loop_input(inner))
                case () | ("export" | "local" | "declare" | "readonly" | "case", *_):
                    shell.variables = inner.variables
                case ("cd" | "pushd" | "popd", *_):
                    self._change_directory(inner, must_succeed)
                case _ if (script := inner.find_shell_script()) is not None:
                    is_eval = inner.program == "eval"
                    child = shell if is_eval else _Shell(inner.directory, inner.variables)
                    output = _Parser(script, child, self._pass).parse_list()
                case _:
                    assignments = sorted(inner.variables.items() - shell.variables.items())
                    values = [value for name, value in assignments if name != "PATH"]
                    self._pass.commands.append(inner._replace(assigned_values=tuple(values)))
                    output = self._pass.select_alternative(predict_outputs(inner))
        return output

    def _find_loop_input(self, command: SimpleCommand) -> str:
        """Return a line for `read`, from its pipe or from a later `done < <(COMMAND)`."""
        self._pass.add_cost(len(self._text))
        match = _compile_pattern(r"\bdone *< *<\(").search(self._text, self._position)
        if command.stdin != UNKNOWN or not match:
            return command.stdin
        return _Parser(self._text[match.end() :], self._shell, self._pass)._parse_subshell()

    def _change_directory(self, command: SimpleCommand, must_succeed: bool) -> None:
        shell = self._shell
        operands = (arg for arg in command.words[1:] if not re.fullmatch(r"-[-LPe]+", arg))
        operand = next(operands, os.path.expanduser("~") if command.program == "cd" else "-")
        directory = resolve_operand(shell.directory, operand)
        directory = shell.previous_directory if operand == "-" else directory
        self._pass.add_cost(len(str(directory)) * 10)
        # After a failed `cd`, the shell stays where it is. An earlier command may create the path.
        if directory and (must_succeed or os.path.isdir(directory)):
            shell.previous_directory, shell.directory = shell.directory, directory

    def _parse_here_document(self) -> str:
        source = self._require(r"""(?:'[^']*'|"[^"]*"|[^\s;&|()<>'"])+""")[0]
        delimiter = re.sub(r"""['"\\]""", "", source)
        line_end = self._text.find("\n", self._position) + 1 or len(self._text)
        first_start, start = self._here_documents or (line_end, line_end)
        pattern = re.compile(rf"(?m)^\t*{re.escape(delimiter)}(?:\n|(?=\))|\Z)|\Z")
        end = pattern.search(self._text, start)
        assert end
        self._here_documents = (first_start, end.end())
        body = self._text[start : end.start()]
        if source != delimiter:
            return body
        return _Parser(body, self._shell, self._pass)._parse_quoted_text(terminator="")

    def _parse_value(self) -> str:
        """Parse the right side of an assignment. An array's items are alternatives."""
        if not self._consume(r"\("):
            return os.path.expanduser(self._parse_word(may_be_empty=True)).translate(_UNQUOTE)
        items = []
        while not self._consume(r"\s*\)"):
            self._consume(r"\s*")
            items += self._expand_word(self._parse_word())
        return self._pass.select_alternative(items)

    def _parse_word(self, *, may_be_empty: bool = False) -> str:
        """Return the word with its parameters substituted and its quoted characters masked."""
        parts = []
        while match := self._consume(_WORD_PART):
            match match[0]:
                case "'":
                    part = self._require(r"([^']*)'")[1].translate(_QUOTE)
                case "$'":
                    part = self._require(r"((?:[^'\\]|\\.)*+)'")[1].translate(_QUOTE)
                case '"' | '$"':
                    part = self._parse_quoted_text(terminator='"').translate(_QUOTE)
                case "<(" | ">(":
                    self._parse_subshell()
                    part = "/dev/fd/63"
                case "$" | "`":
                    part = self._parse_substitution(match[0])
                case text if text.startswith("\\"):
                    part = text[1:].replace("\n", "").translate(_QUOTE)
                case text:
                    part = text
            parts.append(part)
        if not (parts or may_be_empty):
            raise _UnsupportedSyntaxError
        return "".join(parts)

    def _parse_quoted_text(self, terminator: str) -> str:
        parts = []
        while (text := self._require(_QUOTED_PART)[0]) != terminator:
            if not text:
                raise _UnsupportedSyntaxError
            if text in ("$", "`"):
                text = self._parse_substitution(text)
            elif re.fullmatch(r'\\[$`"\\\n]', text):
                text = text[1].strip("\n")
            parts.append(text)
        return "".join(parts)

    def _parse_substitution(self, prefix: str) -> str:
        shell = self._shell
        if prefix == "`":
            script = re.sub(r"\\([$`\\])", r"\1", self._require(r"(?s)((?:[^`\\]|\\.)*+)`")[1])
            subshell = _Shell(shell.directory, shell.variables)
            value = _Parser(script, subshell, self._pass).parse_list()
        elif match := self._consume(_PARAMETER):
            value = self._get_variable(match[1]) if match[1] else UNKNOWN
        elif self._consume(r"\("):
            value = self._parse_subshell()
        elif match := self._consume(r"\{(\w*)(?:\[[@*]\])?((?:[^{}]|\{[^{}]*+\})*+)\}"):
            value = self._get_variable(match[1])
            operand = _Parser(match[2], shell, self._pass)._parse_quoted_text(terminator="")
            if operand.startswith(":-"):
                value = operand[2:] if value in ("", UNKNOWN) else value
            elif operand not in ("", "%/") and not operand.startswith(":?"):
                value = UNKNOWN
        else:
            value = "$"
        self._pass.add_cost(len(value))
        return value

    def _get_variable(self, name: str) -> str:
        shell = self._shell
        directories = {"PWD": str(shell.directory), "OLDPWD": str(shell.previous_directory)}
        value = shell.variables.get(name, directories.get(name))
        return predict_variable(name, shell.directory) if value is None else value

    def _expand_word(self, word: str) -> list[str]:
        """Apply brace expansion, field splitting, and tilde and pathname expansion."""
        fields, pending = [], [word]
        while pending:
            field = pending.pop()
            self._pass.add_cost(len(field))
            if match := re.search(r"\{([^{},]*+,[^{}]*+)\}", field):
                before, after = field[: match.start()], field[match.end() :]
                self._pass.add_cost(len(field) * match[1].count(","))
                pending += [before + item + after for item in reversed(match[1].split(","))]
                continue
            for part in re.findall(r"[^ \t\n]+", field) or [""]:
                pattern = part if UNKNOWN in part else os.path.expanduser(part)
                fields += self._expand_glob(pattern) or [pattern.translate(_UNQUOTE)]
        return fields

    def _expand_glob(self, field: str) -> list[str]:
        depth = len(re.findall(r"[*?[][^/]*", field))
        if UNKNOWN in field or len(field) > 4096 or not 0 < depth <= _MAX_GLOB_DEPTH:
            return []
        matches = glob.iglob(field.translate(_UNQUOTE_IN_GLOB), root_dir=self._shell.directory)
        paths = sorted(itertools.islice(matches, _MAX_GLOB_MATCH_COUNT))
        self._pass.add_cost(_TOKEN_COST * (len(paths) + 10))
        return paths

    def _consume(self, pattern: str) -> re.Match[str] | None:
        match = _compile_pattern(pattern).match(self._text, self._position)
        if match and match[0]:
            self._position = match.end()
            self._pass.add_cost(0)
        return match

    def _require(self, pattern: str) -> re.Match[str]:
        if match := self._consume(pattern):
            return match
        raise _UnsupportedSyntaxError
