"""Networks between a side and the server. Each takes the plain server's URL, and yields the URL to use."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from tests.http.servers import create_certificate

from .harness import run_server

type Network = Callable[[str], contextlib.AbstractContextManager[str]]


@contextlib.contextmanager
def serve_with_tls(url: str) -> Iterator[str]:
    """Start another server, whose certificate every side trusts through SSL_CERT_FILE."""
    with tempfile.TemporaryDirectory() as directory:
        certificate = str(create_certificate(Path(directory)))
        with (
            mock.patch.dict(os.environ, SSL_CERT_FILE=certificate),
            run_server("benchmarks.server", certificate) as tls_url,
        ):
            yield tls_url


def serve_with_latency(url: str) -> contextlib.AbstractContextManager[str]:
    return run_server("benchmarks.latency_proxy", url.rpartition(":")[2], "0.05")
