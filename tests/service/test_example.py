import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "service.py"


@pytest.mark.slow
def test_example_streams_a_refund_and_accepts_its_approval():
    with subprocess.Popen([sys.executable, EXAMPLE, "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url, password = re.fullmatch(r"Open (\S+) as ana, with password (\S+)\n", server.stdout.readline()).groups()
            with httpx.Client(base_url=url, auth=("ana", password), timeout=30, trust_env=False) as client:
                assert client.get("/health").json() == {"ok": True}
                assert client.post("/sessions", json={"text": "Refund"}, auth=("ana", "guess")).status_code == 401
                session_id = client.post("/sessions", json={"text": "Refund"}).json()["id"]
                with client.stream("GET", f"/sessions/{session_id}/events") as feed:
                    events = (json.loads(line[6:]) for line in feed.iter_lines() if line.startswith("data: "))
                    assert next(event for event in events if "name" in event)["name"] == "refund"
                    while not (pending := client.get("/approvals/requests").json()["pending"]):
                        time.sleep(0.05)
                    response = client.post(
                        f"/approvals/requests/{pending[0][0]}", json={"answer": "allow"}, headers={"Origin": url}
                    )
                    assert response.is_success
                    assert next(events)["content"][0]["text"] == "Refunded 4900 cents for A-17."
                assert client.get(f"/sessions/{session_id}/outcome").json()["kind"] == "Done"
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
        finally:
            server.kill()
