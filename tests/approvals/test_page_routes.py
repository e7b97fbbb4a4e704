"""The page's routes: `authorize=`, the change feed, forms and diffs."""

import random
from datetime import date
from decimal import Decimal
from typing import Any, Literal

import httpx
import pydantic
import pytest

from session_handlers import Inbox
from session_handlers.approvals._page_diff import compute_diff
from session_handlers.approvals.web import ApprovalsPage
from session_router import ConfigurationError

from ..session.support import build_custom_call
from .support import ESCAPED_TEXT, UNSAFE_TEXT, asyncio_only, on_each_database, wait_for_result
from .team_support import TEAM, attach_team_router, request_refund

pytestmark = pytest.mark.anyio


def create_client(approval_harness, user_name="ana", **options):
    page = ApprovalsPage(approval_harness.inbox, authenticate=lambda request: user_name, **options)
    return httpx.AsyncClient(transport=httpx.ASGITransport(page), base_url="http://approvals.test")


def is_same_tenant(user, request):
    return request.metadata["tenant"] == user


async def raise_for_other_tenants(user, request):
    if not is_same_tenant(user, request):
        raise RuntimeError(request.input)
    return True


@pytest.mark.parametrize("authorize", [True, lambda request: True])
def test_invalid_authorize_raises_configuration_error(authorize):
    with pytest.raises(ConfigurationError, match="authorize="):
        ApprovalsPage(Inbox(), passwords={"ana": "sesame"}, authorize=authorize)


@pytest.mark.parametrize("authorize", [is_same_tenant, raise_for_other_tenants])
async def test_no_route_reveals_another_tenants_request(approval_harness, authorize, caplog):
    inbox = approval_harness.inbox
    async with create_client(approval_harness, authorize=authorize) as http:
        cursor = (await http.get("/changes")).json()["cursor"]
        ids = {}
        for tenant, text in [("ana", "visible"), ("bo", "secret")]:
            sim_session = approval_harness.sim.session(title=text, metadata={"tenant": tenant})
            async with approval_harness.attach_router(sim_session=sim_session):
                results = [
                    await approval_harness.create_request(sim_session=sim_session, command=f"{text} {index}")
                    for index in range(2)
                ]
            ids[tenant] = [request.id for _, request in results]
            await inbox.allow(ids[tenant][1], by=tenant, for_session=True)

        for path in ("/changes", f"/changes?cursor={cursor}", "/history", "/grants", "/requests", "/requests?search=0"):
            text = (await http.get(path)).text
            assert any(id in text for id in ids["ana"])
            assert not any(marker in text for marker in (*ids["bo"], "secret"))
        assert (await http.get("/history?search=secret")).json() == {"person": "ana", "requests": [], "hasMore": False}

        async def read_responses(id):
            responses = [await http.get(f"/requests/{id}"), await http.get(f"/history?after={id}")]
            for answer in ("allow", "allow_for_session", "deny", "reply", "revoke"):
                responses.append(await http.post(f"/requests/{id}", json={"answer": answer}))
            return [(response.status_code, response.text) for response in responses]

        for id in ids["bo"]:
            assert await read_responses(id) == await read_responses("0" * 20)
        assert [(await inbox.get(id)).status for id in ids["bo"]] == [
            "pending",
            "allowed by bo for the rest of the session",
        ]
        assert (await http.post(f"/requests/{ids['ana'][0]}", json={"answer": "allow"})).status_code == 200
        assert "secret" not in caplog.text


@pytest.mark.slow
@asyncio_only
@on_each_database
async def test_poll_returns_only_changes_and_history_is_paged(approval_harness):
    async def list_all_requests():
        requests = await approval_harness.inbox.pending()
        return len(requests) == 230 and requests

    async with approval_harness.attach_router():
        for index in range(230):
            approval_harness.emit_call(command=f"make {index}")
        requests = await wait_for_result(list_all_requests)
    visible_ids = {request.id for request in requests[::2]}
    async with create_client(approval_harness, authorize=lambda user, request: request.id in visible_ids) as http:
        first_page = (await http.get("/changes")).json()
        second_page = (await http.get("/changes", params={"cursor": first_page["cursor"]})).json()
        assert (first_page["hasMore"], second_page["hasMore"]) == (True, False)
        assert sorted(item["id"] for item in first_page["requests"] + second_page["requests"]) == sorted(visible_ids)
        assert not any(request.id in first_page["cursor"] for request in requests[1::2])
        cursor = second_page["cursor"]
        await approval_harness.inbox.deny(requests[0].id, by="bo")
        changes = (await http.get("/changes", params={"cursor": cursor})).json()
        assert [(item["id"], item["state"]) for item in changes["requests"]] == [(requests[0].id, "denied")]
        assert (await http.get("/changes", params={"cursor": changes["cursor"]})).json()["requests"] == []

        for request in requests[1:]:
            await approval_harness.inbox.deny(request.id, by="bo")
        first_page = (await http.get("/history")).json()
        second_page = (await http.get("/history", params={"after": first_page["requests"][-1]["id"]})).json()
        assert (first_page["hasMore"], second_page["hasMore"]) == (True, False)
        assert sorted(item["id"] for item in first_page["requests"] + second_page["requests"]) == sorted(visible_ids)


@asyncio_only
async def test_allow_must_name_the_changed_input_version(approval_harness):
    async with attach_team_router(approval_harness, **TEAM), create_client(approval_harness) as http:
        _, request = await request_refund(approval_harness)
        await approval_harness.inbox.allow(request.id, by="bo", updated_input={"order": "B2", "cents": 1})
        for expected_status, body in [(409, {}), (409, {"changes": {'["cents"]': "1"}}), (200, {"input_version": 1})]:
            response = await http.post(f"/requests/{request.id}", json={"answer": "allow"} | body)
            assert response.status_code == expected_status


class Address(pydantic.BaseModel):
    city: str
    floor: int | None = 1


class Payment(pydantic.BaseModel):
    account: int
    amount: Decimal
    rate: float
    note: str
    speed: Literal["slow", "fast"]
    is_final: bool
    address: Address
    extra: list[Any]
    reference: int | str
    due_date: date | None


@asyncio_only
async def test_form_changes_only_the_edited_fields_and_keeps_numbers_exact(approval_harness):
    payment = {
        "account": 2**53 + 1,
        "amount": 1.5,
        "rate": 1.0,
        "note": f"{UNSAFE_TEXT[:-1]}\r\n⟨U+0041⟩",
        "speed": "slow",
        "is_final": False,
        "address": {"city": "Bern", "floor": 2},
        "extra": [2**60 + 1, 1.0],
        "reference": 7,
        "due_date": "2027-01-31",
    }
    router = approval_harness.create_router()
    received_payments = []

    @router.tool
    async def pay(payment: Payment, memo: str = "") -> str:
        """Pay."""
        received_payments.append(payment)
        return "Paid"

    async with approval_harness.attach_router(router), create_client(approval_harness) as http:
        call, request = await approval_harness.create_request(build_custom_call("pay", input={"payment": payment}))
        path = f"/requests/{request.id}"
        form = {field["label"].removeprefix("payment."): field for field in (await http.get(path)).json()["form"]}
        controls = [form[name]["control"] for name in ("account", "note", "speed", "is_final", "address.city", "extra")]
        assert controls == ["number", "text", "select", "select", "text", "json"]
        assert form["account"]["value"] == str(2**53 + 1)
        assert form["note"]["value"].startswith(ESCAPED_TEXT.removesuffix("⟨U+0000⟩"))

        async def post_changes(texts):
            changes = {form[name]["key"]: text for name, text in texts.items()}
            return await http.post(path, json={"answer": "allow", "changes": changes})

        invalid_texts = [("rate", "0.12345678901234567891"), ("rate", "1e999"), ("rate", "1,5"), ("account", "")]
        for name, text in [*invalid_texts, ("account", "1.5"), ("extra", "[NaN]"), ("extra", "[")]:
            response = await post_changes({name: text})
            assert response.status_code == 422
            assert name in response.json()["message"]
        amount = "0.12345678901234567891"
        texts = {"amount": amount, "note": form["note"]["value"] + "!", "is_final": "true", "address.floor": ""}
        assert (await post_changes(texts | {"reference": "INV-7", "due_date": ""})).status_code == 200
        await approval_harness.sim.until(lambda: call.result, timeout=30)
    changes = {
        "amount": amount,
        "note": payment["note"] + "!",
        "is_final": True,
        "reference": "INV-7",
        "due_date": None,
    }
    assert received_payments == [Payment(**payment | changes | {"address": {"city": "Bern", "floor": None}})]


@pytest.mark.parametrize("max_line_count", [6, 1500])
def test_diff_contains_both_texts(max_line_count):
    generator = random.Random(0)
    for _ in range(600 // max_line_count + 5):
        line_counts = [generator.randrange(max_line_count) for _ in range(2)]
        old, new = ("\n".join(generator.choices(["", "a", "ab", "aab", "\tb"], k=count)) for count in line_counts)
        lines = compute_diff(old, new)
        assert "\n".join("".join(line[1:]) for line in lines if line.sign != "+") == old
        assert "\n".join("".join(line[1:]) for line in lines if line.sign != "-") == new
