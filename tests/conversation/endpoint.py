"""A Messages endpoint without threads, for frames and errors that the simulator does not produce."""

import json

import httpx

from session_router import Client

REQUEST_FIELDS = {"model": "claude-sonnet-5", "max_tokens": 100}


def build_text(text):
    return {"type": "text", "text": text}


def build_call(name="work", id="toolu_1", **fields):
    return {"type": "tool_use", "id": id, "name": name, "input": {}, **fields}


def build_frames(*blocks, stop_reason=None):
    """A block with `incomplete` closes with that flag, and the next block reuses its index."""
    frames = []
    index = 0
    for block in blocks:
        content = {name: value for name, value in block.items() if name != "incomplete"}
        frames.append({"type": "content_block_start", "index": index, "content_block": content})
        frames.append({"type": "content_block_stop", "index": index, "incomplete": "incomplete" in block})
        index += "incomplete" not in block
    default_reason = "tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn"
    return [*frames, {"type": "message_delta", "delta": {"stop_reason": stop_reason or default_reason}}]


class Endpoint:
    """Streams the queued replies, then "OK". `validate` returns the message of a 400 for a request body, or None."""

    def __init__(self, *replies, validate=lambda body: None):
        self.replies = list(replies)
        self.validate = validate
        self.bodies = []

    def create_client(self, api_key="dummy", **options):
        return Client(api_key=api_key, transport=httpx.MockTransport(self._handle_request), **options)

    def get_sent_blocks(self):
        """Return the content blocks of the last request."""
        contents = [message["content"] for message in self.bodies[-1]["messages"]]
        return [block for content in contents if isinstance(content, list) for block in content]

    async def _handle_request(self, request):
        body = json.loads(await request.aread())
        self.bodies.append(body)
        if message := self.validate(body):
            error = {"type": "invalid_request_error", "message": message}
            return httpx.Response(400, json={"type": "error", "error": error})
        usage = {"input_tokens": 7 + len(json.dumps(body["messages"])) // 4, "output_tokens": 2}
        start = {"id": f"msg_{len(self.bodies)}", "model": body["model"], "content": [], "usage": usage}
        frames = self.replies.pop(0) if self.replies else build_frames(build_text("OK"))
        frames = [{"type": "message_start", "message": start}, *frames, {"type": "message_stop"}]
        text = "".join(f"event: {frame['type']}\ndata: {json.dumps(frame)}\n\n" for frame in frames)
        return httpx.Response(200, text=text, headers={"content-type": "text/event-stream"})
