"""A dataclass in a business key is the same key whether a default value is omitted or given."""

import dataclasses
import itertools
import sqlite3
from contextlib import closing

import anyio
import pytest

from session_router import Call

from .support import build_custom_call, get_content_text, real_clock

pytestmark = [pytest.mark.anyio, real_clock]

OMITTED = {"number": 7}
PARTIAL = {"number": 7, "currency": "EUR"}
EXPLICIT = {"number": 7, "currency": "EUR", "payee": {"country": "DE"}}


@dataclasses.dataclass(frozen=True)
class Payee:
    country: str = "DE"


@dataclasses.dataclass
class Invoice:
    number: int
    currency: str = "EUR"
    payee: Payee = Payee()


@pytest.fixture
def idempotency_keys(router):
    keys = []

    @router.tool(key="invoice", key_scope="store", key_lifetime=3600)
    async def pay(invoice: Invoice, call: Call):
        keys.append(call.idempotency_key)
        return f"receipt {len(keys)}"

    return keys


@pytest.fixture
def pay_invoice(sim, client, router, tmp_path):
    async def pay_in_new_session(invoice):
        sim_session = sim.session()
        async with router.attach(client, sim_session.id, store=tmp_path / "store.db"):
            sim_session.emit(build_custom_call("pay", input={"invoice": invoice}))
            await sim.until(lambda: not sim_session.open_calls)
        return get_content_text(sim_session.received[0])

    return pay_in_new_session


@pytest.mark.parametrize("first", [OMITTED, PARTIAL, EXPLICIT], ids=["omitted", "partial", "explicit"])
async def test_equivalent_inputs_run_once(pay_invoice, idempotency_keys, first):
    for invoice in [first, OMITTED, PARTIAL, EXPLICIT]:
        assert (await pay_invoice(invoice)).startswith("receipt 1")
    assert await pay_invoice({"number": 7, "currency": "USD"}) == "receipt 2"


async def test_concurrent_equivalent_inputs_run_once(pay_invoice, idempotency_keys):
    async with anyio.create_task_group() as task_group:
        for invoice in [OMITTED, PARTIAL, EXPLICIT]:
            task_group.start_soon(pay_invoice, invoice)
    assert len(idempotency_keys) == 1


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations([OMITTED, EXPLICIT])))
async def test_record_without_alias_is_found(pay_invoice, idempotency_keys, tmp_path, first, second):
    await pay_invoice(first)
    # The first release wrote no alias records.
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection, connection:
        cursor = connection.execute("DELETE FROM session_router_records WHERE kind = 'key' AND value NOT LIKE '{%'")
        assert cursor.rowcount == 1
    assert (await pay_invoice(second)).startswith("receipt 1")
