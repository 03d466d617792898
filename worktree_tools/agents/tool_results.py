"""Recording what a completed tool call has changed."""

from worktree_tools.agents.adapters.base import ToolCall
from worktree_tools.agents.change_tracking import is_on_recorded_branch, record_edit, record_head
from worktree_tools.agents.guards import tool_analysis
from worktree_tools.agents.session_context import SessionContext
from worktree_tools.agents.sessions import list_containing_scopes
lazy from worktree_tools.agents.notes import attribute_operands
lazy from worktree_tools.agents.sessions import record_worktrees_created_since
lazy from worktree_tools.agents.shell.effect import CommandEffect
lazy from worktree_tools.agents.shell.git_commands import may_create_worktree, may_switch_to
lazy from worktree_tools.git.refs import read_head


def record_edit_result(context: SessionContext, call: ToolCall) -> None:
    for path in call.paths:
        for scope in list_containing_scopes(path, context.caller_scope):
            record_edit(scope, context.session.id, path)


def record_command_result(context: SessionContext, call: ToolCall) -> None:
    session, caller_scope = context.session, context.caller_scope
    start_time = session.store.record_command_end(session.id, call.id)
    if tool_analysis.classify_shell_call(context, call) is CommandEffect.READS:
        return
    commands = tool_analysis.parse_shell_call(call)
    for scope in tool_analysis.list_command_scopes(context, commands):
        start_time = scope.store.record_command_end(session.id, call.id) or start_time
        if start_time:
            attribute_operands(scope, session.id, commands, start_time)
        if scope.git_directory and not is_on_recorded_branch(
            scope, session.id, context.caller.subagent_id
        ):
            head = read_head(scope.git)
            # Any other switch during the command was made by another process, and is reported.
            if any(may_switch_to(command, head.branch) for command in commands):
                record_head(scope, session.id, head, context.caller.subagent_id)
    is_checkout = caller_scope and caller_scope.git_directory
    if start_time and caller_scope and is_checkout and any(map(may_create_worktree, commands)):
        record_worktrees_created_since(caller_scope, session.id, start_time)
