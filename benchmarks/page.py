"""Measures the approvals page in Chromium, with 500 and 5,000 pending requests in SQLite."""

import shutil
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import anyio
import httpx
import uvicorn
from playwright.async_api import async_playwright

from session_handlers import Inbox
from session_handlers.approvals.web import ApprovalsPage
from session_router import Escalate, Router, Store
from session_router.testing import Simulator

REQUESTS_PER_SESSION = 50
ROUND_COUNT = 5
SEARCH_TEXT = "target-17"
# Records the time from each key press to the end of the next frame.
KEYSTROKE_SCRIPT = """
window.keystrokeTimes = [];
addEventListener("keydown", ({ timeStamp }) => {
  addEventListener("input", () => {
    requestAnimationFrame(() => setTimeout(() => keystrokeTimes.push(performance.now() - timeStamp)));
  }, { once: true });
});
"""


async def create_requests(store, request_count):
    inbox = Inbox(store)
    router = Router()
    router.include(inbox)

    @router.approver(tool="bash")
    async def escalate_command(call, ctx):
        return Escalate("Commands need a review", timeout=3600)

    async with Simulator(fail_fast=False) as sim, sim.client() as client:
        for start in range(0, request_count, REQUESTS_PER_SESSION):
            sim_session = sim.session(title=f"Release {start}", metadata={"tenant": "ana"})
            message = {"type": "text", "text": "Prepare the release, and migrate the staging database."}
            sim_session.emit({"type": "user.message", "content": [message]})
            for index in range(start, start + REQUESTS_PER_SESSION):
                call = {"name": "bash", "input": {"command": f"make target-{index}"}, "evaluated_permission": "ask"}
                sim_session.emit({"type": "agent.tool_use", **call})
            async with router.attach(client, sim_session.id, store=store, grace=0):
                while len(await inbox.seconds_left([sim_session.id])) < REQUESTS_PER_SESSION:
                    await anyio.sleep(0.02)


async def measure_browser(url):
    render_times = []
    load_times = []
    keystroke_times = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.add_init_script(KEYSTROKE_SCRIPT)
        for _ in range(ROUND_COUNT):
            await page.goto(url, wait_until="commit")
            handle = await page.wait_for_function("() => document.querySelector('.row') && performance.now()")
            render_times.append(await handle.json_value())
            handle = await page.wait_for_function("() => !document.title.includes('+') && performance.now()")
            load_times.append(await handle.json_value())
            await page.get_by_role("searchbox").press_sequentially(SEARCH_TEXT, delay=100)
            keystroke_times += await page.evaluate("keystrokeTimes")
            await page.get_by_role("searchbox").clear()
            await page.goto("about:blank")
        await browser.close()
    return {
        "First rows, ms": statistics.median(render_times),
        "Whole list, ms": statistics.median(load_times),
        "Keystroke in search to the next frame, ms": statistics.median(keystroke_times),
    }


async def measure_polls(url, inbox):
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        response = await http.get("/changes")
        list_size = len(response.content)
        while response.json()["hasMore"]:
            response = await http.get("/changes", params={"cursor": response.json()["cursor"]})
            list_size += len(response.content)
        figures = {"Whole list, bytes": list_size}
        for label, has_change in [("Idle poll", False), ("Poll with one change", True)]:
            poll_times = []
            for request in await inbox.pending(limit=21):
                if has_change:
                    await inbox.deny(request.id, by="bo")
                cursor = response.json()["cursor"]
                start_time = time.perf_counter()
                response = await http.get("/changes", params={"cursor": cursor})
                poll_times.append((time.perf_counter() - start_time) * 1000)
            figures |= {f"{label}, bytes": len(response.content), f"{label}, ms": statistics.median(poll_times)}
    return figures


async def measure_page(request_count, location):
    async with Store(location) as store:
        await create_requests(store, request_count)
        app = ApprovalsPage(
            Inbox(location),
            authenticate=lambda request: "ana",
            authorize=lambda user, request: request.metadata["tenant"] == user,
        )
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                return await measure_browser(url) | await measure_polls(url, Inbox(store))
            finally:
                server.should_exit = True
                thread.join()


def main():
    request_counts = [int(argument) for argument in sys.argv[1:]] or [500, 5000]
    with tempfile.TemporaryDirectory() as directory:
        columns = [anyio.run(measure_page, count, Path(directory, f"{count}.db")) for count in request_counts]
    print("| Pending requests |", " | ".join(f"{count:,}" for count in request_counts), "|")
    print("|---|" + "--:|" * len(columns))
    for label in columns[0]:
        print(f"| {label} |", " | ".join(f"{column[label]:,.0f}" for column in columns), "|")


if __name__ == "__main__":
    main()
