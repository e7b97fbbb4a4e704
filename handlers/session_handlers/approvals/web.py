"""A web page that answers approval requests."""

import annotationlib
import inspect
from collections.abc import Awaitable, Callable, Mapping
from importlib.resources import files
from itertools import batched
from pathlib import PurePath
from typing import Literal, cast
from urllib.parse import urlsplit

import anyio
import msgspec

from session_router import ConfigurationError, Log, StoreError

from ..inert import visible
from ._errors import AnswerError, InputChangedError, InvalidAnswerError, NotEligibleError, NotPendingError
from ._filters import RequestFilters
from ._inbox import Inbox
from ._page_access import Authorize, UserAccess
from ._page_form import apply_form_changes, unescape_text
from ._page_json import describe_request, summarize_request
from ._request import Request as ApprovalRequest
from ._request import RequestState

try:
    from starlette.exceptions import HTTPException
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route, Router
    from starlette.types import Receive, Scope, Send
except ImportError as error:
    raise ImportError("The approvals page needs an extra: pip install 'session-router[web]'") from error

from ._bodies import BodyTimeoutError, read_bounded_body
from ._passwords import PasswordAuthenticator, RateLimitError

type Authenticate = Callable[[Request], Awaitable[str | None] | str | None]
type _View = Callable[[Request, UserAccess], Awaitable[Response]]

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_STATUS_CODES = {NotPendingError: 409, InputChangedError: 409, NotEligibleError: 403}
_HISTORY_PAGE_SIZE = 100
_SUMMARIES_PER_CHECKPOINT = 200


class _AnswerBody(msgspec.Struct, forbid_unknown_fields=True):
    answer: Literal["allow", "allow_for_session", "deny", "reply", "revoke"]
    reason: str = ""
    text: str = ""
    """The reply to a question. A choice is escaped, as the page shows it."""
    changes: dict[str, str] = {}
    """The text of each edited form field, by its key."""
    input_version: int = 0
    """The version that the user saw. The default is the agent's, so an allow never covers a change by accident."""
    person: str | None = None
    """The user for whom the page was loaded. Another user may have signed in since, in another tab."""


class ApprovalsPage:
    """An ASGI app that lists an inbox's requests and accepts answers. Pass either `passwords` or `authenticate`.

    Args:
        inbox: The inbox whose requests to answer.
        passwords: A password for each user name, for HTTP Basic authentication. After 20 wrong passwords in a minute
            from one client, or 100 from all, the response is 429. Browsers that are signed in are counted separately.
        authenticate: A sync or async function that takes a Starlette request, and returns the name of a user who
            may answer, or None.
        authorize: A sync or async function that takes a user's name and an inbox `Request`, and returns whether the
            user may see and answer it. An exception means no. By default, every user sees every request.

    Raises:
        ConfigurationError: If both or neither of `passwords` and `authenticate` are given, or if `passwords` is
            empty or has an empty name or password, or if `authorize` does not take two arguments.
    """

    def __init__(
        self,
        inbox: Inbox,
        *,
        passwords: Mapping[str, str] | None = None,
        authenticate: Authenticate | None = None,
        authorize: Authorize | None = None,
    ) -> None:
        if (passwords is None) == (authenticate is None):
            raise ConfigurationError("The approvals page needs exactly one of passwords= and authenticate=.")
        if passwords is not None and not (passwords and all(passwords) and all(passwords.values())):
            raise ConfigurationError("passwords= needs at least one name, and a password for each.")
        if authorize is not None:
            try:
                inspect.signature(authorize, annotation_format=annotationlib.Format.STRING).bind(None, None)
            except TypeError:
                raise ConfigurationError("authorize= must be a function that takes (user, request).") from None
        self._inbox = inbox
        self._authorize = authorize
        self._password_authenticator = PasswordAuthenticator(passwords or {})
        self._authenticate: Authenticate = authenticate or self._password_authenticator.authenticate_request
        self._challenge_headers = {"WWW-Authenticate": 'Basic realm="Approvals", charset="UTF-8"'} if passwords else {}
        views: dict[str, _View] = {
            **_build_file_views(),
            "/changes": _list_changes,
            "/history": _list_history,
            "/grants": _list_grants,
            "/requests": _list_pending,
            "/requests/{id}": _get_request,
        }
        routes = [self._build_route("GET", path, view) for path, view in views.items()]
        self._app = Router([*routes, self._build_route("POST", "/requests/{id}", _answer_request)])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection."""
        await self._app(scope, receive, send)

    def _build_route(self, method: str, path: str, view: _View) -> Route:
        """Wrap `view` with authentication, error responses and the security headers."""

        async def handle_request(request: Request) -> Response:
            try:
                response = await self._call_view(view, request)
            except RateLimitError as error:
                response = JSONResponse({"message": str(error)}, 429, {"Retry-After": str(error.retry_after)})
            except StoreError as error:
                Log().error("the approvals page cannot use the store", reason=str(error))
                response = JSONResponse({"message": "The store is unavailable."}, 503)
            except HTTPException as error:
                if "app" in request.scope:  # mounted: the host app's exception handlers may redirect to its login
                    raise
                response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            response.headers.update(_SECURITY_HEADERS)
            return response

        return Route(path, handle_request, methods=[method])

    async def _call_view(self, view: _View, request: Request) -> Response:
        user_name = self._authenticate(request)
        if inspect.isawaitable(user_name):
            user_name = await user_name
        if not (isinstance(user_name, str) and user_name.strip()):
            return JSONResponse({"message": "Sign in to see approvals."}, 401, self._challenge_headers)
        response = await view(request, UserAccess(self._inbox, user_name, self._authorize))
        if self._challenge_headers:
            self._password_authenticator.set_cookie(request, response, user_name)
        return response


async def _list_changes(request: Request, access: UserAccess) -> Response:
    cursor = request.query_params.get("cursor")
    changes = await access.read_changes(cursor)
    # A change can make `authorize` refuse the open request. The feed omits it then, so it is checked separately.
    open_id = request.query_params.get("open") if access.is_restricted and changes.cursor != cursor else None
    return await _build_list_response(
        access,
        changes.requests,
        cursor=changes.cursor,
        hasMore=changes.has_more,
        isReset=changes.is_reset,
        isRestricted=access.is_restricted,
        **({"unavailableId": open_id} if open_id and await access.get_request(open_id) is None else {}),
    )


async def _list_history(request: Request, access: UserAccess) -> Response:
    after = request.query_params.get("after")
    try:
        requests = await access.list_history(_HISTORY_PAGE_SIZE + 1, after, _parse_filters(request))
    except ValueError as error:
        return _build_response(access, 400, message=visible(str(error)))
    has_more = len(requests) > _HISTORY_PAGE_SIZE
    return await _build_list_response(access, requests[:_HISTORY_PAGE_SIZE], hasMore=has_more)


async def _list_grants(request: Request, access: UserAccess) -> Response:
    try:
        return await _build_list_response(access, await access.list_grants(_parse_filters(request)))
    except ValueError as error:
        return _build_response(access, 400, message=visible(str(error)))


async def _list_pending(request: Request, access: UserAccess) -> Response:
    requests = await access.list_pending(_parse_filters(request).get("search"))
    return _build_response(access, pending=[(item.id, round(item.seconds_left, 1)) for item in requests])


async def _get_request(request: Request, access: UserAccess) -> Response:
    approval = await access.get_request(request.path_params["id"])
    if approval is None:
        return _build_refusal(access, NotPendingError(None))
    return _build_response(access, **describe_request(approval, access.user_name))


async def _answer_request(request: Request, access: UserAccess) -> Response:
    if not _is_same_origin_json(request):
        return _build_response(access, 403, message="Answers are accepted only from the approvals page.")
    try:
        body = msgspec.json.decode(await read_bounded_body(request) or b"", type=_AnswerBody)
    except msgspec.DecodeError, UnicodeError:
        return _build_response(access, 400, message="The request body is malformed or too large.")
    except BodyTimeoutError as error:
        return JSONResponse({"message": error.detail}, error.status_code, error.headers)
    if body.person not in (None, visible(access.user_name)):
        return _build_response(access, 403, message="Another user has signed in. Reload the page.")
    try:
        async with access.inbox.store:
            approval = await _record_answer(access, request.path_params["id"], body)
    except AnswerError as error:
        return _build_refusal(access, error)
    return _build_response(access, message=approval.status, **describe_request(approval, access.user_name))


async def _record_answer(access: UserAccess, id: str, body: _AnswerBody) -> ApprovalRequest:
    inbox = access.inbox
    by = access.user_name
    approval = await access.get_request(id)
    if approval is None:
        raise NotPendingError(None)
    if body.answer == "revoke":
        return await inbox.revoke_grant(id, by=by)
    if approval.state is not RequestState.PENDING:
        raise NotPendingError(approval)
    if body.answer == "deny":
        return await inbox.deny(id, body.reason, by=by)
    if body.answer == "reply":
        return await inbox.answer(id, unescape_text(body.text) if approval.choices else body.text, by=by)
    if body.input_version != approval.input_version:  # `changes` is relative to the version that the user saw
        raise InputChangedError(approval, "The input has changed since it was shown. Review it again.")
    try:
        return await inbox.allow(
            id,
            by=by,
            for_session=body.answer == "allow_for_session",
            updated_input=apply_form_changes(approval, body.changes) if body.changes else None,
            input_version=body.input_version,
        )
    except AnswerError:
        raise
    except ValueError as error:  # the changed input cannot be encoded as JSON
        raise InvalidAnswerError(approval, visible(str(error))) from None


def _parse_filters(request: Request) -> RequestFilters:
    values = {name: request.query_params.get(name) for name in ("search", "tool", "agent", "state")}
    return cast(RequestFilters, {name: unescape_text(value) for name, value in values.items() if value})


def _build_response(access: UserAccess, status_code: int = 200, /, **content: object) -> Response:
    """The script recognizes this app's responses by `person`, which a login proxy's do not have."""
    return JSONResponse({"person": visible(access.user_name), **content}, status_code)


async def _build_list_response(access: UserAccess, requests: list[ApprovalRequest], **content: object) -> Response:
    summaries = []
    for batch in batched(requests, _SUMMARIES_PER_CHECKPOINT, strict=False):
        summaries += [summarize_request(request, access.user_name) for request in batch]
        await anyio.lowlevel.checkpoint()  # a router may share this event loop
    return _build_response(access, requests=summaries, **content)


def _build_refusal(access: UserAccess, error: AnswerError) -> Response:
    if error.request is None:
        return _build_response(access, 404, message=str(error))
    status_code = _ERROR_STATUS_CODES.get(type(error), 422)
    return _build_response(access, status_code, message=str(error), **describe_request(error.request, access.user_name))


def _build_file_views() -> dict[str, _View]:
    def build_view(content: bytes, media_type: str) -> _View:
        async def serve_file(request: Request, access: UserAccess) -> Response:
            return Response(content, media_type=media_type)

        return serve_file

    return {
        "/" if file.name == "page.html" else f"/{file.name}": build_view(file.read_bytes(), media_type)
        for file in (files(__package__) / "static").iterdir()
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }


def _is_same_origin_json(request: Request) -> bool:
    """Guard against cross-site request forgery.

    A form cannot send JSON. A script can if the host app's CORS policy allows it, but the browser then reports
    the script's origin.
    """
    headers = request.headers
    if headers.get("content-type") != "application/json":
        return False
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")
