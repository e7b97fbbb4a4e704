"""Describes a connection failure without the exception's message, which can quote headers and bodies."""

import errno
import os
import re
import socket
import ssl
from collections.abc import Iterator

import httpx

CONNECTION_LIMIT_HINT = (
    "Pass a function that makes a transport, such as transport=lambda: httpx.AsyncHTTPTransport(verify=ssl_context), "
    "or raise its connection limit."
)
_MAX_CAUSE_DEPTH = 16
_ADDRESS_HINT = "Check base_url, the proxy settings and the network."
_HTTP_STATUS = re.compile(r"[1-5]\d\d\b")


def describe_cause(error: BaseException) -> str:
    """Return the cause of a transport's exception, and the fix if one is known."""
    for cause in _iter_causes(error):
        if description := _describe_socket_error(cause):
            return description
    match error:
        case httpx.PoolTimeout():
            return f"every connection is in use. Streams can exhaust a single transport=. {CONNECTION_LIMIT_HINT}"
        case httpx.ProxyError():
            status = _HTTP_STATUS.match(str(error))
            suffix = f" with status {status[0]}" if status else ""
            return f"the proxy refused the tunnel{suffix}. Check proxy= or HTTPS_PROXY, and its credentials."
        case httpx.ConnectTimeout():
            return f"the connection attempt timed out. {_ADDRESS_HINT}"
        case httpx.ConnectError():
            return f"no connection could be established. {_ADDRESS_HINT}"
        case httpx.TimeoutException() | TimeoutError():
            return "the request timed out."
        case httpx.RemoteProtocolError():
            return "the server closed the connection before the end of its response, or the response is not HTTP."
        case httpx.DecodingError():
            return "the response body does not match its content-encoding."
    return "the connection was lost."


def _describe_socket_error(error: BaseException) -> str | None:
    match error:
        case ssl.SSLCertVerificationError():
            detail = getattr(error, "verify_message", None) or "verification failed"
            return (
                f"the TLS certificate of the server or proxy is not trusted ({detail.rstrip('.')}). "
                "For a private certificate authority, pass verify= or set SSL_CERT_FILE."
            )
        case ssl.SSLError():  # its errno is OpenSSL's, and a would-block error has no reason
            reason = getattr(error, "reason", None)
            return reason and f"TLS failed ({reason}). Check the scheme and port of base_url and of the proxy."
        case socket.gaierror():
            return f"the DNS lookup of the server or proxy failed. {_ADDRESS_HINT}"
        case ConnectionRefusedError():
            return f"the server or proxy refused the connection. {_ADDRESS_HINT}"
        case OSError(errno=int(code)) if code in errno.errorcode:
            return f"{os.strerror(code)} ({errno.errorcode[code]})."
    return None


def _iter_causes(error: BaseException, depth: int = 0) -> Iterator[BaseException]:
    """Yield the chain of causes, starting with the root cause."""
    # httpcore re-raises `from None`, and keeps the original exception as its argument.
    nested = error.exceptions if isinstance(error, BaseExceptionGroup) else (error.__cause__, *error.args)
    cause = next((candidate for candidate in nested if isinstance(candidate, BaseException)), None)
    if cause is not None and depth < _MAX_CAUSE_DEPTH:
        yield from _iter_causes(cause, depth + 1)
    yield error
