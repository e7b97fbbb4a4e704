"""An httpx client without cookies. The API uses none, and extracting them takes 5% of a request's CPU time."""

from typing import Any

import httpx


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        pass


class CookielessClient(httpx.AsyncClient):
    cookies = _NoCookies()  # type: ignore[assignment, override, unused-ignore]

    def _init_proxy_transport(self, proxy: httpx.Proxy, *args: Any, **options: Any) -> httpx.AsyncBaseTransport:
        # Otherwise httpcore ignores `verify` for the proxy, and builds an SSL context for each connection to it.
        # httpx has no public hook for a proxy that comes from the environment.
        if proxy.url.scheme == "https" and proxy.ssl_context is None:
            proxy = httpx.Proxy(proxy.url, ssl_context=options["verify"], auth=proxy.auth, headers=proxy.headers)
        return super()._init_proxy_transport(proxy, *args, **options)
