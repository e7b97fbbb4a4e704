"""HTTP Basic authentication, with a rate limit on wrong passwords.

A rate-limited client must be refused even with the right password, or it could keep guessing. A signed-in
browser gets a cookie with a separate limit, so that other clients' failures cannot lock its user out.
"""

import base64
import hashlib
import hmac
import ipaddress
import math
from collections import deque
from collections.abc import Mapping

import anyio
from starlette.requests import Request
from starlette.responses import Response

_WINDOW_SECONDS = 60.0
_MAX_FAILURES_PER_CLIENT = 20
_MAX_TOTAL_FAILURES = 100
_COOKIE_NAME = "session_router_approvals"
_COOKIE_MAX_AGE_SECONDS = 30 * 86400


class RateLimitError(Exception):
    """The password was not checked, and will not be for `retry_after` seconds."""

    def __init__(self, retry_after: int) -> None:
        super().__init__(f"Too many wrong passwords. Try again in {retry_after} s.")
        self.retry_after = retry_after


class PasswordAuthenticator:
    """Checks passwords. It stores at most 100 failures, and 40 more for each name in `passwords`."""

    def __init__(self, passwords: Mapping[str, str]) -> None:
        self._passwords = dict(passwords)
        self._cookie_values: dict[str, str] = {}
        self._last_addresses: dict[str, str] = {}
        self._failures: deque[tuple[float, str]] = deque()
        """The expiry time and the client key of each failure, oldest first."""

    def authenticate_request(self, request: Request) -> str | None:
        """Return the user's name, or None if the credentials are missing or wrong. Raises RateLimitError."""
        credentials = _parse_credentials(request)
        if credentials is None:
            return None
        name, password = credentials
        address = _get_address(request)
        has_cookie = self._has_cookie(request, name)
        client_key = f"cookie {name}" if has_cookie else address
        self._check_limits(client_key, is_known_client=has_cookie or self._last_addresses.get(name) == address)
        if hmac.compare_digest(password.encode(), self._passwords.get(name, "").encode()) and name in self._passwords:
            self._last_addresses[name] = address
            return name
        self._failures.append((anyio.current_time() + _WINDOW_SECONDS, client_key))
        return None

    def set_cookie(self, request: Request, response: Response, name: str) -> None:
        """Mark the browser as one that has signed in as `name`. The cookie does not replace the password."""
        if not self._has_cookie(request, name):
            response.set_cookie(
                _COOKIE_NAME,
                self._get_cookie_value(name),
                max_age=_COOKIE_MAX_AGE_SECONDS,
                path=None,  # the browser's default is the page's directory, whatever prefix a proxy has removed
                secure=request.scope.get("scheme") == "https",
                httponly=True,
                samesite="strict",
            )

    def _check_limits(self, client_key: str, *, is_known_client: bool) -> None:
        now = anyio.current_time()
        while self._failures and self._failures[0][0] <= now:
            self._failures.popleft()
        expiry_times = [expiry_time for expiry_time, key in self._failures if key == client_key]
        if len(expiry_times) >= _MAX_FAILURES_PER_CLIENT:
            raise RateLimitError(math.ceil(expiry_times[0] - now))
        if len(self._failures) >= _MAX_TOTAL_FAILURES and not is_known_client:
            raise RateLimitError(math.ceil(self._failures[-_MAX_TOTAL_FAILURES][0] - now))

    def _has_cookie(self, request: Request, name: str) -> bool:
        cookie = request.cookies.get(_COOKIE_NAME)
        if not cookie or name not in self._passwords:
            return False
        return hmac.compare_digest(cookie.encode(), self._get_cookie_value(name).encode())

    def _get_cookie_value(self, name: str) -> str:
        """Derive the value from the password, so that every replica accepts it. scrypt makes it slow to reverse."""
        if name not in self._cookie_values:
            salt = f"{_COOKIE_NAME} {name}".encode()
            digest = hashlib.scrypt(self._passwords[name].encode(), salt=salt, n=2**14, r=8, p=1, dklen=32)
            self._cookie_values[name] = digest.hex()
        return self._cookie_values[name]


def _parse_credentials(request: Request) -> tuple[str, str] | None:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    try:
        name, _, password = base64.b64decode(encoded, validate=True).decode().partition(":")
    except ValueError:
        return None
    return (name, password) if scheme.lower() == "basic" else None


def _get_address(request: Request) -> str:
    """Return the client's IPv4 address, or its IPv6 /64 network, in which one host can use any address."""
    try:
        address = ipaddress.ip_address(request.client.host if request.client else "")
    except ValueError:
        return "unknown"
    if isinstance(address, ipaddress.IPv6Address):
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return str(address)
