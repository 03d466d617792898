"""A simulated agent, which sends each agent's documented payloads to the real `wtt`."""

import itertools
import json
import os
import subprocess
import sys

from tests.support import BIN_DIRECTORY, run_program

AGENT_NAMES = ("claude", "codex", "gemini", "cursor")
# Tests use Claude's event names, which Codex shares.
_EVENT_NAMES = {
    "SessionStart": {"cursor": "sessionStart"},
    "UserPromptSubmit": {"gemini": "BeforeAgent", "cursor": "beforeSubmitPrompt"},
    "PreToolUse": {"gemini": "BeforeTool", "cursor": "preToolUse"},
    "PostToolUse": {"gemini": "AfterTool", "cursor": "postToolUse"},
    "Stop": {"gemini": "AfterAgent", "cursor": "stop"},
    "SessionEnd": {"cursor": "sessionEnd"},
}
_DECISION_KEYS = ("permissionDecision", "decision", "permission")
_TEXT_KEYS = (
    *("additionalContext", "additional_context"),
    *("permissionDecisionReason", "reason", "agent_message"),
)
_CALL_IDS = itertools.count()


def start_idle_process(cwd="/"):
    """Start a substitute for an agent's process. It exits when its stdin is closed."""
    args = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    return subprocess.Popen(args, stdin=subprocess.PIPE, cwd=cwd)


class HookClient:
    """Methods return the text that the model receives: context, or the reason for a refusal."""

    def __init__(self, directory, session_id, name="claude", env=None, **extra_fields):
        self.directory, self.session_id, self.name = directory, session_id, name
        self.env, self.extra_fields = env, extra_fields
        self.decision = None

    def build_payload(self, event, **fields):
        directory = os.fspath(self.directory)
        identity = {"session_id": self.session_id, "cwd": directory}
        if self.name == "cursor":
            identity = {
                "conversation_id": self.session_id,
                "workspace_roots": [directory],
                "cursor_version": "3",
            }
        event = _EVENT_NAMES.get(event, {}).get(self.name, event)
        return json.dumps({**identity, "hook_event_name": event, **self.extra_fields, **fields})

    def send_event(self, event, **fields):
        cwd = self.directory if os.path.isdir(self.directory) else "/"
        payload = self.build_payload(event, **fields)
        result = run_program(
            BIN_DIRECTORY / "wtt", "agent", self.name, cwd=cwd, input=payload, env=self.env
        )
        assert not result.stderr
        assert result.stdout or self.name in ("claude", "codex")
        response = json.loads(result.stdout or "{}")
        response = response.get("hookSpecificOutput", response)
        self.decision = next((response[key] for key in _DECISION_KEYS if key in response), None)
        assert self.decision in (None, "deny", "ask")
        return next((response[key] for key in _TEXT_KEYS if key in response), "")

    def start_session(self):
        return self.send_event("SessionStart")

    def start_turn(self, prompt="Go on"):
        return self.send_event("UserPromptSubmit", prompt=prompt)

    def end_turn(self, **fields):
        return self.send_event("Stop", **fields)

    def end_session(self, **fields):
        return self.send_event("SessionEnd", **fields)

    def build_edit_call(self, path):
        if self.name == "codex":
            patch = f"*** Begin Patch\n*** Add File: {path}\n+x\n*** End Patch"
            return {"tool_name": "apply_patch", "tool_input": {"command": patch}}
        tool_name = "write_file" if self.name == "gemini" else "Write"
        return {"tool_name": tool_name, "tool_input": {"file_path": os.fspath(path)}}

    def build_shell_call(self, command, **options):
        tool_name = {"gemini": "run_shell_command", "cursor": "Shell"}.get(self.name, "Bash")
        call = {"tool_name": tool_name, "tool_input": {"command": command, **options}}
        return call if self.name == "gemini" else {**call, "tool_use_id": f"t{next(_CALL_IDS)}"}

    def edit_file(self, path, text="edited\n"):
        """Write the file, unless the hook refuses."""
        call = self.build_edit_call(path)
        refusal = self.send_event("PreToolUse", **call)
        if not self.decision:
            with open(os.path.join(self.directory, path), "w") as file:
                file.write(text)
            self.send_event("PostToolUse", **call)
        return refusal

    def run_command(self, command, **options):
        """Run the command, unless the hook refuses."""
        call = self.build_shell_call(command, **options)
        refusal = self.send_event("PreToolUse", **call)
        if not self.decision:
            run_program("sh", "-ec", command, cwd=self.directory)
            self.send_event("PostToolUse", **call)
        return refusal

    def is_command_allowed(self, command, **options):
        self.send_event("PreToolUse", **self.build_shell_call(command, **options))
        return self.decision is None
