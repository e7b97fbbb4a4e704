"""Resolves the base URL and the default headers from arguments and the ANTHROPIC_* variables."""

import re
from collections.abc import Iterable, Mapping

import httpx

from ..errors import ConfigurationError

CREDENTIAL_HEADERS = frozenset({"authorization", "x-api-key"})
_SESSIONS_BETA = "managed-agents-2026-04-01"
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9a-z]+")


def resolve_base_url(base_url: str | None, env: Mapping[str, str]) -> str:
    text = (base_url or env.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com").strip()
    source = "base_url=" if base_url else "ANTHROPIC_BASE_URL"
    try:
        url = httpx.URL(text)
        is_valid = url.scheme in ("http", "https") and url.host and has_valid_port(url)
    except ValueError, httpx.InvalidURL:
        is_valid = False
    if not is_valid or url.query or url.fragment:
        raise ConfigurationError(f"The base URL must look like https://host or https://host/path. Check {source}.")
    if url.userinfo:  # httpx would log it, and send it instead of the key
        raise ConfigurationError(f"{source} must not hold a user or password. Pass them in headers= or auth=.")
    return str(url).rstrip("/?#")


def has_valid_port(url: httpx.URL) -> bool:
    return url.port is None or 0 < url.port < 2**16


def build_default_headers(
    secret: str | None,
    workspace_id: str | None,
    argument_headers: Mapping[str, str],
    env: Mapping[str, str],
    *,
    has_auth: bool,
) -> httpx.Headers:
    lines = (line.partition(":") for line in env.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines())
    env_headers = _normalize_headers({name: value for name, colon, value in lines if colon}, "ANTHROPIC_CUSTOM_HEADERS")
    argument_headers = _normalize_headers(argument_headers, "headers=")
    secret_source = "api_key= or auth_token="
    # Other credentials imply another platform, which must not receive the environment's API key.
    if secret is None and not (has_auth or CREDENTIAL_HEADERS & {*env_headers, *argument_headers}):
        secret_source = "ANTHROPIC_API_KEY" if env.get("ANTHROPIC_API_KEY", "").strip() else "ANTHROPIC_AUTH_TOKEN"
        secret = env.get(secret_source, "")
    headers = {
        "anthropic-version": "2026-10-21",
        "content-type": "application/json",
        "user-agent": "session-router",
        **env_headers,
    }
    if secret is not None:
        if not secret.strip():
            raise ConfigurationError("There is no API key. Set ANTHROPIC_API_KEY, or pass api_key= or auth=.")
        headers |= _normalize_headers({"authorization": f"Bearer {secret.strip()}"}, secret_source)
    if workspace_id:
        headers |= _normalize_headers({"anthropic-workspace-id": workspace_id}, "workspace_id=")
    headers |= argument_headers
    headers["anthropic-beta"] = _join_betas(
        _SESSIONS_BETA, env_headers.get("anthropic-beta", ""), argument_headers.get("anthropic-beta", "")
    )
    return httpx.Headers(headers)


def merge_headers(headers: httpx.Headers, overrides: Mapping[str, str | None]) -> httpx.Headers:
    """Return the headers of one request. None removes a header, and `anthropic-beta` values are joined."""
    merged = headers.copy()
    for name, value in overrides.items():
        if value is None:
            merged.pop(name, None)
            continue
        merged.update(_normalize_headers({name: value}, "extra_headers=, betas= or workspace_id="))
        if name == "anthropic-beta":
            # The memory store routes reject a request that has both their own beta and the sessions beta.
            client_betas = headers[name].replace(_SESSIONS_BETA, "") if "agent-memory-" in value else headers[name]
            merged[name] = _join_betas(client_betas, value)
    return merged


def build_messages_headers(headers: httpx.Headers, betas: Iterable[str]) -> httpx.Headers:
    """Return `headers` for the Messages API, with `betas` instead of the Managed Agents beta."""
    headers = headers.copy()
    client_betas = [beta for beta in headers.pop("anthropic-beta").split(",") if beta != _SESSIONS_BETA]
    if joined := ",".join(dict.fromkeys([*client_betas, *betas])):
        headers["anthropic-beta"] = joined
    return headers


def _join_betas(*values: str) -> str:
    return ",".join(dict.fromkeys(filter(None, map(str.strip, ",".join(values).split(",")))))


def _normalize_headers(headers: Mapping[str, str], source: str) -> dict[str, str]:
    """Validate `headers` and lower-case their names. `source` names the argument or variable in an error."""
    normalized = {}
    for name, value in headers.items():
        name = name.strip().lower()
        if not _HEADER_NAME.fullmatch(name):  # not quoted: it may be a whole header line, including the key
            raise ConfigurationError(f"A header's name in {source} is empty, or has a space or a separator in it.")
        if not isinstance(value, str):
            raise ConfigurationError(f"The {name!r} header in {source} must be a str, got {type(value).__name__}.")
        value = value.strip()
        if not (value.isascii() and value.isprintable()):
            raise ConfigurationError(
                f"The {name!r} header has a line break or a character outside ASCII. Remove it from {source}."
            )
        normalized[name] = value
    return normalized
