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
    return [
        {"type": "response.created", "response": {"id": f"r{request_index}"}},
        {"type": "response.output_item.done", "item": {**item, "call_id": f"c{request_index}"}},
        {"type": "response.completed", "response": {"id": f"r{request_index}"}},
    ]


def build_gemini_events(step, request_index):
    part = {"text": "Done."}
    if step:
        part = {"functionCall": {"name": step["tool"], "args": step["input"]}}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    job = json.load(sys.stdin)
    requests = []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            step = None
            if self.path.endswith("/responses") or request.get("tools"):
                requests.append(request)
                step = job["steps"].pop(0) if job["steps"] else None
            if step and "before" in step:
                subprocess.run(step["before"], shell=True, check=True, capture_output=True)
            build_events = (
                build_openai_events if self.path.endswith("/responses") else build_gemini_events
            )
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in build_events(step, len(requests)):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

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
