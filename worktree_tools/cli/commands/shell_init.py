from pathlib import Path

import click
from click.shell_completion import FishComplete, ZshComplete

from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.process.spawning import format_wtt_command

_SCRIPT_DIRECTORY = Path(__file__).parents[1] / "shell"
_ZSH_COMPINIT = "(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i; }\n"
_PROMPT_HOOKS = frozendict(
    bash="[[ ${PROMPT_COMMAND-} = *_wtt_leave* ]] || "
    'PROMPT_COMMAND="_wtt_leave${PROMPT_COMMAND:+;$PROMPT_COMMAND}"\n',
    zsh="autoload -Uz add-zsh-hook && add-zsh-hook precmd _wtt_leave\n",
    fish="",
)


@define_command(
    "shell-init",
    example='eval "$(wtt shell-init bash)"   # in ~/.bashrc\n'
    'eval "$(wtt shell-init zsh)"    # in ~/.zshrc\n'
    "wtt shell-init fish | source    # in ~/.config/fish/config.fish",
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_shell_init(shell: str) -> CommandOutput:
    """Print the shell function for `wtt cd` and `wtt merge`, and tab completion."""
    template = (_SCRIPT_DIRECTORY / ("wtt.fish" if shell == "fish" else "wtt.sh")).read_text()
    script = template.replace("@PROGRAM@", format_wtt_command()) + _PROMPT_HOOKS[shell]
    script += _build_completion_script(shell)
    return CommandOutput({"script": script}, script)


def _build_completion_script(shell: str) -> str:
    if shell == "bash":
        return (_SCRIPT_DIRECTORY / "completion.bash").read_text()
    prefix, completion_type = (_ZSH_COMPINIT, ZshComplete) if shell == "zsh" else ("", FishComplete)
    group = click.get_current_context().find_root().command
    return prefix + completion_type(group, {}, "wtt", "_WTT_COMPLETE").source()
