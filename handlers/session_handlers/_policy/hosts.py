"""The hosts of URLs, and the patterns that match them."""

import ipaddress
import re

import httpx
from attrs import frozen

from .errors import PolicyError

# URL parsers disagree about these, so the parsed host might not be the one fetched.
_AMBIGUOUS_CHARACTER = re.compile(r"[\x00-\x20\x7f]|^[^?#]*\\")
_DOMAIN_NAME = re.compile(r"(?:[a-z0-9_-]++\.)*+(?!0x[0-9a-f]*$|[0-9]+$)[a-z0-9_-]++")


def parse_host(url: str) -> str | None:
    """Return the canonical host of an HTTP or HTTPS URL, or None if `url` is invalid or ambiguous."""
    try:
        parsed_url = httpx.URL(url)
        host = parsed_url.raw_host.decode().lower().removesuffix(".")
    except httpx.InvalidURL, ValueError:
        return None
    if parsed_url.scheme not in ("http", "https") or _AMBIGUOUS_CHARACTER.search(url):
        return None
    if _DOMAIN_NAME.fullmatch(host):
        return host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return str(getattr(address, "ipv4_mapped", None) or address)


@frozen
class HostPattern:
    """The host in a rule such as `WebFetch(domain:example.com)`."""

    host: str
    includes_host: bool
    includes_subdomains: bool

    @classmethod
    def parse_pattern(cls, text: str, *, is_allow_rule: bool) -> HostPattern:
        match = re.fullmatch(r"domain: *(\*\.)?([^/:@?#]+|\[[^/]+\])", text)
        host = parse_host(f"https://{match[2]}") if match else None
        if not match or not host:
            raise PolicyError(
                "give only a host name, as in WebFetch(domain:example.com) or WebFetch(domain:*.example.com)."
            )
        return cls(host, includes_host=not match[1], includes_subdomains=bool(match[1]) or not is_allow_rule)

    def matches_host(self, host: str) -> bool:
        return self.includes_host if host == self.host else self.includes_subdomains and host.endswith(f".{self.host}")
