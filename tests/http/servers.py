"""Loopback servers for tests that need real sockets or TLS."""

import contextlib
import datetime
import ipaddress
import ssl

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

EMPTY_RESPONSE = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}"


def create_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1 and its key to one PEM file, and return the path."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.datetime.now(datetime.UTC)
    validity = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - validity, now + validity)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path = directory / "certificate.pem"
    path.write_bytes(certificate.public_bytes(pem) + key_bytes)
    return path


async def send_empty_response(stream):
    await stream.receive()
    await stream.send(EMPTY_RESPONSE)


@contextlib.asynccontextmanager
async def run_server(handle=send_empty_response, certificate=None):
    """Serve each connection with `handle`, over TLS if there is a `certificate`. Yields host:port."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if certificate:
        context.load_cert_chain(certificate)

    async def serve_connection(stream):
        async with stream:
            with contextlib.suppress(ssl.SSLError, anyio.BrokenResourceError, anyio.EndOfStream):
                if certificate:
                    stream = await TLSStream.wrap(stream, ssl_context=context, standard_compatible=False)
                await handle(stream)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve_connection)
        yield f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        tasks.cancel_scope.cancel()
