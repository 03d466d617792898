// Made by worktree-tools. `wtt install --agent opencode` replaces it, and `wtt uninstall` removes it.
import { execFile } from "node:child_process"

const TOOL_NAMES = ["write", "edit", "patch", "apply_patch", "shell", "bash"]
const TURN_END_EVENT = /^session\.(idle|execution\.(succeeded|failed|interrupted))$/

// A missing or failing `wtt` neither blocks nor permits anything.
function runHook(payload) {
  return new Promise((resolve) => {
    const child = execFile("/bin/sh", ["-c", "wtt agent opencode"], { cwd: "/" }, (error, stdout) =>
      resolve(error || !stdout.trim() ? {} : JSON.parse(stdout).hookSpecificOutput),
    )
    child.stdin.on("error", () => {}).end(JSON.stringify(payload))
  })
}

function createClient(cwd, getParentId) {
  const startedIds = new Set()
  const findRootId = async (id) => {
    const parentId = await getParentId(id).catch(() => undefined)
    return parentId ? findRootId(parentId) : id
  }
  const send = async (hook_event_name, id, fields) => {
    const session_id = await findRootId(id) // A subagent works as part of its parent's session.
    const agent_id = session_id === id ? undefined : id
    return runHook({ hook_event_name, session_id, agent_id, cwd, ...fields })
  }
  return {
    async startTurn(id, prompt) {
      const start = startedIds.has(id) ? {} : await send("SessionStart", id)
      startedIds.add(id)
      const turn = await send("UserPromptSubmit", id, { prompt })
      return [start.additionalContext, turn.additionalContext].filter(Boolean).join("\n")
    },
    async reportTool(eventName, id, tool_name, tool_use_id, tool_input) {
      if (!TOOL_NAMES.includes(tool_name)) return
      const response = await send(eventName, id, { tool_name, tool_use_id, tool_input })
      if (response.permissionDecision) throw new Error(response.permissionDecisionReason)
    },
    async reportEvent(type, id) {
      if (TURN_END_EVENT.test(type) && startedIds.has(id)) await send("Stop", id)
    },
    async endSessions() {
      await Promise.all([...startedIds].map((id) => send("SessionEnd", id)))
    },
  }
}

export default {
  id: "worktree-tools",
  // OpenCode 2 calls this.
  async setup({ location, session, tool, event }) {
    const getParentId = async (sessionID) => (await session.get({ sessionID })).parentID
    const client = createClient(location.directory, getParentId)
    await session.hook("prompt", async ({ sessionID, prompt }) => {
      const context = await client.startTurn(sessionID, prompt.text)
      if (context) prompt.text += `\n\n${context}`
    })
    await tool.hook("execute.before", (call) =>
      client.reportTool("PreToolUse", call.sessionID, call.tool, call.id, call.input),
    )
    await tool.hook("execute.after", (call) => {
      const eventName = call.status === "error" ? "PostToolUseFailure" : "PostToolUse"
      return client.reportTool(eventName, call.sessionID, call.tool, call.id, call.input)
    })
    const controller = new AbortController()
    const forwardEvents = async () => {
      for await (const { type, data } of event.subscribe({ signal: controller.signal }))
        await client.reportEvent(type, data?.sessionID)
    }
    forwardEvents().catch(() => {})
    return () => client.endSessions().finally(() => controller.abort())
  },
  // OpenCode 1 calls this.
  async server({ directory, client: { session } }) {
    const getParentId = async (id) => (await session.get({ path: { id } })).data.parentID
    const client = createClient(directory, getParentId)
    return {
      "chat.message": async ({ sessionID }, { parts }) => {
        const part = parts.find(({ type, synthetic }) => type === "text" && !synthetic)
        const context = part && (await client.startTurn(sessionID, part.text))
        if (context) part.text += `\n\n${context}`
      },
      "tool.execute.before": (call, { args }) =>
        client.reportTool("PreToolUse", call.sessionID, call.tool, call.callID, args),
      "tool.execute.after": (call) =>
        client.reportTool("PostToolUse", call.sessionID, call.tool, call.callID, call.args),
      event: ({ event }) => client.reportEvent(event.type, event.properties?.sessionID),
      dispose: client.endSessions,
    }
  },
}
