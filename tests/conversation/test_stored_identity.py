"""The client identity of a stored conversation, and the records stored under its id."""

import pytest

from session_router import ConfigurationError, Context, SessionError, Store, StoreError
from session_router._store.store import get_backend
from session_router.events import _json_fallback
from session_router.testing import Says

from .endpoint import REQUEST_FIELDS, Endpoint
from .support import WORK_REPLY, get_message_texts, get_tool_results

pytestmark = pytest.mark.anyio

NEW_KEY = {"api_key": "other"}
NEW_URL = {"base_url": "https://proxy.test"}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Real time, because a database runs in a thread."""
    return request.param


@pytest.fixture
def store_path(tmp_path, monkeypatch):
    """The path of the default store."""
    monkeypatch.setenv("SESSION_ROUTER_STORE", str(tmp_path / "store.db"))
    return tmp_path / "store.db"


async def send_message(router, endpoint, text, client_options, **options):
    async with endpoint.create_client(**client_options) as client:
        conversation = router.conversation(client, **REQUEST_FIELDS, id="1", threads=False, **options)
        await conversation.send(text)
        return get_message_texts(conversation)[::2]


@pytest.mark.parametrize(
    ("client_options", "is_default_store"),
    [(NEW_KEY, True), (NEW_URL, True), (NEW_KEY | NEW_URL, True), (NEW_KEY | NEW_URL, False)],
    ids=["key", "url", "both", "both in own store"],
)
async def test_ambiguous_client_change_raises_before_sending(router, store_path, client_options, is_default_store):
    store = None if is_default_store else store_path
    endpoint = Endpoint()
    await send_message(router, endpoint, "a", {}, store=store)
    with pytest.raises(ConfigurationError, match="allow_client_change=True"):
        await send_message(router, endpoint, "b", client_options, store=store)
    assert len(endpoint.bodies) == 1
    assert await send_message(router, endpoint, "c", client_options, store=store, allow_client_change=True) == [
        "a",
        "c",
    ]
    assert await send_message(router, endpoint, "d", client_options, store=store) == ["a", "c", "d"]


async def test_key_rotation_then_proxy_change_in_own_store_keeps_the_conversation(router, store_path):
    await send_message(router, Endpoint(), "a", {}, store=store_path)
    await send_message(router, Endpoint(), "b", NEW_KEY, store=store_path)
    assert await send_message(router, Endpoint(), "c", NEW_KEY | NEW_URL, store=store_path) == ["a", "b", "c"]


@pytest.mark.parametrize("conversation_id", ["case-3", None])
async def test_delete_removes_business_keys_and_starts_a_new_generation(
    sim, router, create_conversation, store_path, conversation_id
):
    generations = []

    @router.tool(key="invoice")
    async def pay(invoice: int, ctx: Context) -> str:
        """Pay an invoice."""
        generations.append(ctx.generation)
        return "paid"

    payment = Says(Says.call("pay", {"invoice": 7}))
    sim.messages.reply(payment, payment, "OK", payment, "OK")
    conversation = create_conversation(id=conversation_id)
    await conversation.send("Pay")
    assert len(generations) == 1
    await conversation.delete()
    await conversation.send("Pay")
    assert len(set(generations)) == 2


async def test_resume_uses_a_result_that_the_store_failed_to_save(
    sim, router, create_conversation, store_path, monkeypatch
):
    store = Store(store_path)
    starts = []

    async def raise_disk_full(*args, **kwargs):
        raise StoreError("database or disk is full")

    @router.tool
    async def work() -> str:
        """Do some work."""
        starts.append(None)
        for method in "run_transaction", "save_value", "resolve_claim":
            disk_full.setattr(get_backend(store), method, raise_disk_full)
        return "receipt 1"

    sim.messages.reply(WORK_REPLY)
    conversation = create_conversation(id="1", store=store, grace=0)
    with monkeypatch.context() as disk_full, pytest.raises(StoreError):
        await conversation.send("Go")
    await conversation.resume()
    assert len(starts) == 1
    assert get_tool_results(sim) == [("receipt 1", False)]


async def test_export_and_fork_require_a_loaded_history(create_conversation, store_path):
    await create_conversation(id="1").send("a")
    reopened = create_conversation(id="1")
    for method in reopened.export, reopened.fork:
        with pytest.raises(SessionError, match=r"load\(\)"):
            method()
    await reopened.load()
    assert get_message_texts(reopened.fork()) == ["a", "OK"]


async def test_reopening_does_not_parse_the_whole_history(router, create_conversation, store_path, monkeypatch):
    @router.tool
    async def work() -> str:
        """Do some work."""
        return "done"

    history = [{"role": role, "content": "text"} for role in ["user", "assistant"] * 200]
    await create_conversation(id="1", messages=history).send("a")
    parsed = []
    loads = _json_fallback.parse_json
    monkeypatch.setattr(_json_fallback, "parse_json", lambda data: parsed.append(data) or loads(data))
    await create_conversation(id="1").send("b")
    assert 0 < len(parsed) < 50
