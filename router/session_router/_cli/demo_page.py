"""`demo --page`: serves the approvals page, with requests from scripted agents on the simulator."""

import secrets
import socket
import webbrowser
from decimal import Decimal
from typing import Any, Literal

import anyio
import click
from attrs import frozen

from session_handlers import Inbox
from session_handlers.approvals import Questions
from session_handlers.inert import visible

from .. import Call, Client, Context, Escalate, Router, Store
from .._core.session_labels import MARK_KEY, format_mark
from ..testing import Agent, Simulator

_USER_NAMES = ("ana", "bo")
_REQUEST_TIMEOUT = 3600


@frozen
class _Scenario:
    title: str
    external_id: str
    agent: str
    user_message: str
    agent_message: str
    tool: str
    input: dict[str, Any]

    async def run_agent(self, agent: Agent) -> None:
        await agent.say(self.agent_message)
        is_builtin = self.tool in ("bash", "edit")
        result = await agent.call(self.tool, self.input, permission="ask" if is_builtin else None)
        await agent.say(result.text if result.text else "Done.")


_SCENARIOS = (
    _Scenario(
        "Migrate the staging database",
        "OPS-311",
        "release-manager",
        "Apply the invoice migration to staging, and tell me how long it takes.",
        "The migration adds one index, and its tests pass. I will apply it to staging.",
        "bash",
        {"command": "git pull --ff-only && make migrate"},
    ),
    _Scenario(
        "Migrate the production database",
        "OPS-312",
        "release-manager",
        "Staging looked fine yesterday. Do the same in production.",
        "The backup finished 4 minutes ago. The migration locks the invoices table for about 40 seconds.",
        "bash",
        {"command": "git pull --ff-only && make migrate"},
    ),
    _Scenario(
        "Fix the checkout timeouts",
        "BUG-2087",
        "developer",
        "Checkout times out when the card network is slow. Please fix it.",
        "The gateway needs up to 20 s, but we stop after 5. I will raise the timeout and retry once.",
        "edit",
        {
            "file_path": "/workspace/shop/payments/gateway.py",
            "old_string": "def pay(order):\n    client = Client(timeout=5)\n    return client.pay(order)",
            "new_string": "def pay(order):\n    client = Client(timeout=30, retries=1)\n    return client.pay(order)",
        },
    ),
    _Scenario(
        "Damaged espresso machine",
        "ticket-5521",
        "support",
        "The machine arrived with a cracked water tank. I would like my money back.",
        "The photos confirm the damage. I will refund the whole order.",
        "refund",
        {"order": "A-1042", "amount": "649.00", "reason": "damaged", "notify_customer": True},
    ),
    _Scenario(
        "Export last year's invoices",
        "ticket-5530",
        "support",
        "Please send last year's invoices to our accountant.",
        "I found 1,284 invoices. I need to know the format before I export them.",
        "ask_user",
        {"question": "Which format does the accountant need?", "choices": ["CSV", "One PDF for each invoice"]},
    ),
)


async def serve_demo_page() -> None:
    try:
        import uvicorn

        from session_handlers.approvals.web import ApprovalsPage
    except ImportError:
        raise click.ClickException("demo --page needs two extras: pip install 'session-router[web,server]'") from None
    password = secrets.token_urlsafe(9)
    async with Simulator() as sim, sim.client() as client, Store(":memory:") as store:
        inbox = Inbox(store)
        router = _create_router(inbox)
        page = ApprovalsPage(inbox, passwords=dict.fromkeys(_USER_NAMES, password))
        server = uvicorn.Server(uvicorn.Config(page, lifespan="off", ws="none", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise each response takes 40 ms
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            async with anyio.create_task_group() as tasks:
                for request_count, scenario in enumerate(_SCENARIOS):
                    tasks.start_soon(_run_scenario, scenario, router, sim, client, store)
                    while len(await inbox.pending()) <= request_count:  # keeps the requests in order
                        await anyio.sleep(0.01)
                click.echo(f"Open http://{address}/ as {' or '.join(_USER_NAMES)}, with password {password}")
                click.echo("The refund needs both: sign in as the other in a private window. Ctrl-C stops the demo.")
                tasks.start_soon(_open_browser, f"http://{_USER_NAMES[0]}:{password}@{address}/")
                await server.serve([listener])
                tasks.cancel_scope.cancel()


async def _open_browser(url: str) -> None:
    # With a text-mode browser, the call returns only when the browser exits.
    await anyio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)


async def _run_scenario(scenario: _Scenario, router: Router, sim: Simulator, client: Client, store: Store) -> None:
    metadata = {MARK_KEY: format_mark(secrets.token_hex(8), scenario.external_id)}
    sim_session = sim.session(scenario.run_agent, name=scenario.agent, title=scenario.title, metadata=metadata)
    async with router.attach(client, sim_session.id, store=store, grace=0) as session:
        outcome = await session.run(scenario.user_message)
    click.echo(f"{scenario.title}: {visible(outcome.text)}")


def _create_router(inbox: Inbox) -> Router:
    router = Router()
    router.include(inbox, Questions(inbox, on_message="queue"))

    @router.tool
    async def refund(
        order: str, amount: Decimal, reason: Literal["damaged", "late", "goodwill"], notify_customer: bool = True
    ) -> str:
        """Refund an order.

        Args:
            order: The order's number.
            amount: The amount in US dollars.
            reason: The category in the monthly report.
            notify_customer: Whether to send a confirmation by email.
        """
        return f"Refunded ${amount} for order {order}."

    @router.approver(tool="bash")
    async def review_migrations(call: Call, ctx: Context) -> Escalate:
        return Escalate(
            "A migration changes the database", part="make migrate", timeout=_REQUEST_TIMEOUT, by="migrations"
        )

    @router.approver(tool="edit")
    async def review_payment_code(call: Call, ctx: Context) -> Escalate:
        return Escalate("This file handles payments", timeout=_REQUEST_TIMEOUT, by="payment code")

    @router.approver(tool="refund", gate=True)
    async def review_large_refunds(call: Call, ctx: Context) -> Escalate:
        return Escalate(
            "A refund over $500",
            approvers=_USER_NAMES,
            required_approvals=2,
            timeout=_REQUEST_TIMEOUT,
            by="large refunds",
        )

    return router
