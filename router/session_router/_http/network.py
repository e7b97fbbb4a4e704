"""Validates the proxy and TLS settings, from arguments and from the variables that httpx reads."""

import importlib.util
import os
import ssl
import urllib.request

import httpx

from ..errors import ConfigurationError
from .settings import has_valid_port


def parse_proxy(url: str, source: str, *, aiohttp: bool) -> httpx.Proxy:
    """`source` names the argument or variable. No error quotes `url`, which may hold a password."""
    try:
        proxy = httpx.Proxy(url)
        # An unescaped delimiter in the password ends the authority early, and the user name becomes the host.
        is_valid = proxy.url.host and has_valid_port(proxy.url) and "@" not in str(proxy.url)
    except ValueError, httpx.InvalidURL:
        is_valid = False
    if not is_valid:
        raise ConfigurationError(
            f"The proxy must look like http://user:password@host:port. Check {source}, "
            "and percent-encode any of # / ? @ in the user name and password."
        )
    if proxy.url.scheme.startswith("socks"):
        if aiohttp:
            raise ConfigurationError(f"{source} is a SOCKS proxy, which aiohttp=True does not support.")
        if not importlib.util.find_spec("socksio"):
            raise ConfigurationError(f'{source} is a SOCKS proxy, which needs: pip install "httpx[socks]"')
    return proxy


def validate_proxy_variables(*, aiohttp: bool) -> None:
    proxies = urllib.request.getproxies()
    if "*" in map(str.strip, proxies.get("no", "").split(",")):
        return
    for scheme in "http", "https", "all":
        if url := proxies.get(scheme):
            variable = f"{scheme}_proxy" if os.environ.get(f"{scheme}_proxy") else f"{scheme.upper()}_PROXY"
            parse_proxy(url if "://" in url else f"http://{url}", variable, aiohttp=aiohttp)


def create_ssl_context(*, trust_env: bool) -> ssl.SSLContext:
    env = os.environ if trust_env else {}
    file = env.get("SSL_CERT_FILE")
    directories = env.get("SSL_CERT_DIR")
    if directories and not file and not any(map(os.path.isdir, directories.split(os.pathsep))):  # OpenSSL ignores it
        raise ConfigurationError(f"SSL_CERT_DIR is {directories!r}, which is not a directory. Correct or unset it.")
    try:
        return httpx.create_ssl_context(trust_env=trust_env)
    except OSError as error:
        is_key_log = error.filename and error.filename == os.environ.get("SSLKEYLOGFILE")
        if not (file or is_key_log):
            raise
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        # The value is not quoted: it may be a PEM bundle with a private key, set by mistake instead of a path.
        variable = "SSLKEYLOGFILE" if is_key_log else "SSL_CERT_FILE"
        raise ConfigurationError(f"The file in {variable} cannot be used: {reason}. Correct or unset it.") from None
