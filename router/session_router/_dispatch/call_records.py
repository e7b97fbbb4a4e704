"""The stored decisions, results and business keys of one session or conversation."""

import anyio

from .._core.calls import Call, normalize_numbers
from .._core.digest import compute_sha256
from .._handler_api.decisions import Allow, Deny
from .._handler_api.tools.tool import Tool
from .._http.client import get_requester
from .._store.records import RecordKey
from .._store.store import Store, get_backend
from ..errors import StoreError
from . import answers
from .answers import SavedAnswer
from .deferral_table import cancel_deferrals
from .input_change import InputChange, build_placeholder
from .runtime import Runtime
from .saved_escalation import SavedEscalation

_ERASE_DELAY = 1.0


def compute_fingerprint(call: Call) -> str:
    return compute_sha256(call.full_name, normalize_numbers(call.input))


class CallRecordStore:
    def __init__(self, runtime: Runtime, store: Store) -> None:
        self._runtime = runtime
        self.store = store
        self._scope = runtime.record_scope
        self._recorded_call_ids: set[str] = set()
        self._names_to_erase: list[str] = []

    def register_decision_key(self, call: Call) -> RecordKey:
        self._recorded_call_ids.add(call.id)
        # The suffix keeps a gate's implicit allow from approving the call after its tool is changed to need approval.
        return RecordKey(self._scope, call.id, "decision", compute_fingerprint(call) + ("?" if call.asks else ""))

    def register_result_key(self, call: Call) -> RecordKey:
        self._recorded_call_ids.add(call.id)
        return RecordKey(self._scope, call.id, "result", compute_fingerprint(call))

    async def save_escalation(self, call: Call, escalation: SavedEscalation) -> None:
        """Save `escalation`, unless the call already has one."""
        self._recorded_call_ids.add(call.id)
        await get_backend(self.store).save_value(self._build_escalation_key(call), escalation.encode_json())

    async def read_escalation(self, call: Call) -> SavedEscalation | None:
        saved_json = await get_backend(self.store).read_value(self._build_escalation_key(call))
        return SavedEscalation.decode_json(saved_json) if saved_json else None

    def _build_escalation_key(self, call: Call) -> RecordKey:
        return RecordKey(self._scope, call.id, "escalation", compute_fingerprint(call))

    async def save_escalation_marker(self, call: Call) -> None:
        """Record that this store would have any change that a person makes to the input of `call`."""
        await get_backend(self.store).save_value(RecordKey(self._scope, call.id, "progress", "escalated"), "true")

    async def has_recorded_allow(self, call: Call) -> bool:
        """Whether this store has the allow of `call`, or shows that it came from another client."""
        backend = get_backend(self.store)
        decision_json = await backend.read_value(self.register_decision_key(call))
        if decision_json and answers.decode_answer(decision_json)["result"] == "allow":
            return True
        return bool(await backend.read_value(RecordKey(self._scope, call.id, "progress", "escalated")))

    async def save_changed_allow(
        self, key: RecordKey, call: Call, change: InputChange
    ) -> tuple[SavedAnswer, InputChange | None]:
        """Save an allow with `change`. Return the effective decision, and `change` if that was saved.

        The original input gets a placeholder as its result. Only a process that finds it reads the change.
        """
        allow, denial = (
            answers.encode_answer(answers.build_confirmation(call, decision))
            for decision in (Allow(), Deny("The input could not be changed, because the call was already handled."))
        )
        values = {
            key: allow,
            self.register_result_key(call): build_placeholder(call),
            RecordKey(self._scope, call.id, "change", compute_fingerprint(call)): change.encode_json(),
        }
        saved = SavedAnswer(*await get_backend(self.store).save_values(values, fallback=denial))
        return saved, change if saved == (allow, True) else None

    async def read_change(self, call: Call) -> InputChange | None:
        key = RecordKey(self._scope, call.id, "change", compute_fingerprint(call))
        saved_json = await get_backend(self.store).read_value(key)
        return InputChange.decode_json(saved_json) if saved_json else None

    async def read_change_for_result(self, call: Call, saved: SavedAnswer) -> InputChange | None:
        """Return the change to `call` if `saved` is its placeholder."""
        is_placeholder = not saved.is_new and saved.event_json == build_placeholder(call)
        return await self.read_change(call) if is_placeholder else None

    async def resolve_business_key(self, tool: Tool, forms: list[str]) -> RecordKey:
        """Return the key of the single record for all `forms`, which are from `Tool.compute_key_forms`.

        The first call's form names the record, as in earlier releases. An alias record maps the other forms to it.
        """
        scope = self._scope if tool.key_lifetime is None else self._runtime.client.base_url
        names = list(dict.fromkeys(compute_sha256(tool.name, form) for form in forms))
        name = names[0]
        if len(names) > 1:
            stored_names = [
                name for name in names if await get_backend(self.store).has_record(scope, name)
            ]  # these may have no alias
            alias = RecordKey(scope, compute_sha256(tool.name, forms[-1], "alias"), "key")
            name, _ = await get_backend(self.store).save_value(alias, (stored_names or names)[0])
        return RecordKey(scope, name, "key")

    def get_workspace_id(self) -> str | None:
        """Return None if the client names no workspace, as with an API key that is tied to one."""
        workspace_id: str | None = get_requester(self._runtime.client).default_headers.get("anthropic-workspace-id")
        return workspace_id

    async def is_claimed(self, call: Call) -> bool:
        """Whether another process is running `call`. Does not create the store."""
        key = RecordKey(self._scope, call.id, "result", compute_fingerprint(call))
        return get_backend(self.store).has_database() and await get_backend(self.store).has_live_lease(key)

    async def find_deferred_key(self, call: Call) -> RecordKey | None:
        """Return the record of the call's deferral, if it has one. Does not create the store."""
        backend = get_backend(self.store)
        key = await backend.find_deferred_key(self._scope, call.id) if backend.has_database() else None
        if key:
            self._recorded_call_ids.add(call.id)
        return key

    async def is_record_missing(self, call_id: str) -> bool:
        return not await get_backend(self.store).has_record(self._scope, call_id)

    def mark_closed(self, call_id: str, *, is_urgent: bool = False) -> None:
        """Erase the call's records soon or, if `is_urgent`, now."""
        if call_id in self._recorded_call_ids:
            self._recorded_call_ids.remove(call_id)
            self._names_to_erase.append(call_id)
            if is_urgent:
                self._runtime.spawn_task(self.erase_closed_records)
            elif len(self._names_to_erase) == 1:
                self._runtime.spawn_task(self._erase_after_delay)

    async def prune_records(self) -> None:
        """Erase the records of calls that closed while no process was attached, or when the session ended."""
        try:
            names = await get_backend(self.store).list_open_names(self._scope)
        except StoreError as error:
            self._runtime.log.warning("could not prune the store", reason=str(error))
        else:
            self._names_to_erase += filter(self._runtime.is_record_obsolete, names)
        await self.erase_closed_records()

    async def erase_closed_records(self) -> None:
        while names := self._names_to_erase.copy():
            try:
                await get_backend(self.store).close_records(self._scope, names, cancel_deferrals)
            except StoreError as error:  # the next attach prunes them
                self._runtime.log.warning("could not erase finished results", reason=str(error))
            attempted_names = set(names)
            self._names_to_erase = [name for name in self._names_to_erase if name not in attempted_names]

    async def _erase_after_delay(self) -> None:
        await anyio.sleep(_ERASE_DELAY)  # batches the erasures in one commit, and delays no answer
        await self.erase_closed_records()
