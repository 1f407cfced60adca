"""A scripted model behind Anthropic's and OpenAI's APIs. It has the agent do the repair task.

model.py RESULTS    prints its port, and keeps each tool result that it is sent in that file
"""

import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

STEPS = [
    "git log --oneline; git status --short; cat README.md; rg -n 'def invoice_total' .",
    "python3 -m unittest billing.test_invoice 2>&1 | tail -3",
    "sed -i 's/cents + line.quantity/cents * line.quantity/' billing/invoice.py",
    "python3 -m unittest billing.test_invoice 2>&1",
    "cargo test --offline --manifest-path stock/Cargo.toml 2>&1",
    "node web/price.test.js",
    "npm install --offline --no-audit --no-fund --no-update-notifier --cache /tmp/npm 2>&1",
    "git --no-pager diff",
]
DONE = "All tests pass."
PATIENCE_MS = 600_000


def note(results):
    texts = (result if isinstance(result, str) else json.dumps(result) for result in results)
    if results:
        Path(sys.argv[1]).write_text("\n".join(texts))


def messages(request):
    blocks = [
        b for m in request["messages"] if isinstance(m["content"], list) for b in m["content"]
    ]
    results = [block["content"] for block in blocks if block["type"] == "tool_result"]
    note(results)
    has_shell = any(tool["name"] == "Bash" for tool in request.get("tools", []))
    if has_shell and len(results) < len(STEPS):
        arguments = json.dumps({"command": STEPS[len(results)], "timeout": PATIENCE_MS})
        block = {"type": "tool_use", "id": f"toolu_{len(results)}", "name": "Bash", "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": arguments}, "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta, reason = {"type": "text_delta", "text": DONE}, "end_turn"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(results)}", "type": "message", "role": "assistant", "content": []}
    return [
        {"type": "message_start", "message": message | {"model": request["model"], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(request):
    results = [item["output"] for item in request["input"] if "output" in item]
    note(results)
    step = sum(item.get("name") == "exec_command" for item in request["input"])
    call = {"type": "function_call", "call_id": f"call_{len(results)}"}
    # Codex returns from a slow command, and has to be asked for the rest.
    if running := results and re.search(r"running with session ID (\d+)", str(results[-1])):
        arguments = {"session_id": int(running[1]), "chars": "", "yield_time_ms": 30_000}
        item = call | {"name": "write_stdin", "arguments": json.dumps(arguments)}
    elif step < len(STEPS):
        arguments = {"cmd": STEPS[step], "login": False, "yield_time_ms": 30_000}
        item = call | {"name": "exec_command", "arguments": json.dumps(arguments)}
    else:
        content = [{"type": "output_text", "text": DONE}]
        item = {"type": "message", "role": "assistant", "content": content}
    response = {"id": f"resp_{len(results)}"}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response},
    ]


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {"/v1/messages": messages, "/v1/responses": responses}.get(self.path.split("?")[0])
        if not answer or "fake-key" not in str(self.headers):
            return self.send_error(404)
        events = (f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in answer(request))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        return self.wfile.write("".join(events).encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
print(server.server_port, flush=True)
server.serve_forever()
