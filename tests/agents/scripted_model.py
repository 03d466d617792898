"""Run an agent's real client against a scripted model, with loopback as the only network.

Started inside a new network namespace, with a JSON job on stdin: the client's `args` and `env`,
and `steps`. Each request of the conversation is answered with the next step, which is a `tool` and
its `input`, after the shell line `before` has run. Prints the requests and the client's output.
"""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = 8123


def build_openai_events(step, request_index):
    if step is None:
        content = [{"type": "output_text", "text": "Done."}]
        item = {"type": "message", "role": "assistant", "content": content}
    elif isinstance(step["input"], str):
        item = {"type": "custom_tool_call", "name": step["tool"], "input": step["input"]}
    else:
        arguments = json.dumps(step["input"])
        item = {"type": "function_call", "name": step["tool"], "arguments": arguments}
    item["call_id"] = f"c{request_index}"
    return [
        {"type": "response.created", "response": {"id": f"r{request_index}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"r{request_index}", "output": [item]}},
    ]


def build_gemini_events(step, request_index):
    part = {"text": "Done."}
    if step:
        part = {"functionCall": {"name": step["tool"], "args": step["input"]}}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]


def build_chat_completion_events(step, request_index):
    delta = {"role": "assistant", "content": "Done."}
    if step:
        function = {"name": step["tool"], "arguments": json.dumps(step["input"])}
        call = {"index": 0, "id": f"c{request_index}", "type": "function", "function": function}
        delta = {"role": "assistant", "tool_calls": [call]}
    choices = [
        {"index": 0, "delta": delta, "finish_reason": None},
        {"index": 0, "delta": {}, "finish_reason": "tool_calls" if step else "stop"},
    ]
    chunk = {"id": f"r{request_index}", "object": "chat.completion.chunk", "model": "scripted"}
    return [{**chunk, "choices": [choice]} for choice in choices]


def build_anthropic_events(step, request_index):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    if step:
        block = {"type": "tool_use", "id": f"c{request_index}", "name": step["tool"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(step["input"])}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"r{request_index}", "type": "message", "role": "assistant", "content": []}
    stop = {"stop_reason": "tool_use" if step else "end_turn"}
    return [
        {"type": "message_start", "message": {**message, "model": "scripted", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


EVENT_BUILDERS = {
    "responses": build_openai_events,
    "completions": build_chat_completion_events,
    "messages": build_anthropic_events,
}


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    job = json.load(sys.stdin)
    requests = []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            step, endpoint = None, self.path.partition("?")[0].rpartition("/")[2]
            if endpoint == "responses" or request.get("tools"):
                requests.append(request)
                step = job["steps"].pop(0) if job["steps"] else None
            if step and "before" in step:
                subprocess.run(step["before"], shell=True, check=True, capture_output=True)
            build_events = EVENT_BUILDERS.get(endpoint, build_gemini_events)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in build_events(step, len(requests)):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", PORT), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = subprocess.run(
            job["args"],
            env=job["env"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=180,
        )
    json.dump(
        {"requests": requests, "output": client.stdout, "status": client.returncode}, sys.stdout
    )


if __name__ == "__main__":
    main()
