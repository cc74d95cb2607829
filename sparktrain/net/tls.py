"""Mutual TLS between the processes of one fit, which all hold the same certificate."""

import contextlib
import errno
import secrets
import select
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

from sparktrain.core.errors import ConfigError

HANDSHAKE_SECONDS = 10

Address = tuple[str, int]


class ConnectionLost(Exception):
    """The other end is gone or silent, is not of this fit, or its bytes were altered."""


@contextlib.contextmanager
def as_connection_lost() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _lost(error) from error


def _lost(error: Exception) -> ConnectionLost:
    """From OpenSSL 3.4 on, Python may leave the error in this thread's queue, where it would fail
    the next wait on a healthy connection. A refused list of ciphers empties that queue."""
    with contextlib.suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
    return ConnectionLost(str(error) or "the connection was closed")


@dataclass(frozen=True)
class Credentials:
    """A self-signed certificate, which is the only identity and the only root of trust.

    `ssl` reads a key only from a file, so the key is encrypted, and its password stays in memory.
    """

    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    password: bytes = field(repr=False)

    @staticmethod
    def create() -> "Credentials":
        # Imported here, because executors need not have it.
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives import serialization as pem
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sparktrain")])
        # Always valid, so that no machine's clock matters. The key ends with the fit.
        period = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
        certificate = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), *period
        ).sign(key, hashes.SHA256())
        password = secrets.token_hex(32).encode()
        encryption = pem.BestAvailableEncryption(password)
        return Credentials(
            certificate.public_bytes(pem.Encoding.PEM),
            key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption),
            password,
        )


@lru_cache(maxsize=4)
def _context(credentials: Credentials, server_side: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=credentials.certificate.decode())
    if server_side:
        context.num_tickets = 0  # They would make a socket readable when no message has come.
    with tempfile.NamedTemporaryFile() as file:
        file.write(credentials.certificate + credentials.key)
        file.flush()
        context.load_cert_chain(file.name, password=credentials.password)
    return context


class Channel:
    """A TLS stream. One thread may send while another receives.

    Read each piece whole, as it was sent. TLS then holds nothing back, and `select` can be trusted.

    Attributes:
        timeout: The longest pause within `send` and `receive`; None for no limit.
    """

    def __init__(self, plain: socket.socket, credentials: Credentials, server_side: bool) -> None:
        self.timeout: float | None = HANDSHAKE_SECONDS
        self._lock = threading.Lock()  # OpenSSL takes one call at a time.
        with plain, as_connection_lost():
            # Otherwise small messages stall for 40 ms.
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.settimeout(HANDSHAKE_SECONDS)
            self.local_address: str = plain.getsockname()[0]
            self._socket = _context(credentials, server_side).wrap_socket(plain, server_side)
        self._socket.setblocking(False)

    @staticmethod
    def to(address: Address, credentials: Credentials) -> "Channel":
        with as_connection_lost():
            return Channel(socket.create_connection(address, HANDSHAKE_SECONDS), credentials, False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest := self.send_some(rest):
            self._wait(select.POLLOUT)

    def receive(self, size: int) -> bytearray:
        self.receive_into(memoryview(data := bytearray(size)))
        return data

    def receive_into(self, rest: memoryview) -> None:
        while rest := self.receive_some(rest):
            self._wait(select.POLLIN)

    def send_some(self, rest: memoryview) -> memoryview:
        """What is left when the socket is full. The next call must be given just that."""
        return self._advance(self._socket.write, rest)

    def receive_some(self, rest: memoryview) -> memoryview:
        """What is left to fill when nothing more has come."""
        return self._advance(lambda view: self._socket.read(len(view), view), rest)  # type: ignore[arg-type,return-value]

    def _advance(self, move: Callable[[memoryview], int], rest: memoryview) -> memoryview:
        try:
            with self._lock:
                while rest:
                    if not (count := move(rest[: 2**30])):
                        raise ConnectionError
                    rest = rest[count:]
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except (OSError, ValueError) as error:  # The second is for a socket that we have closed.
            raise _lost(error) from error
        return rest

    def _wait(self, event: int) -> None:
        if (descriptor := self.fileno()) >= 0:
            (poll := select.poll()).register(descriptor, event)
            if not poll.poll(poll_milliseconds(self.timeout)):
                raise ConnectionLost(f"nothing moved for {self.timeout:g} s")

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        """Wakes any thread that waits on it."""
        with contextlib.suppress(OSError):
            # `SSLSocket.shutdown` would let the socket go on without TLS.
            socket.socket.shutdown(self._socket, how)

    def close(self) -> None:
        self.shut_down()
        with self._lock:
            self._socket.close()


class Listener:
    """A port that hands each caller of this fit to `greet`, and drops any other.

    Each caller has a thread of its own, so a silent one holds up nobody.
    """

    def __init__(
        self, bind: str, ports: range, credentials: Credentials, greet: Callable[[Channel], None]
    ) -> None:
        self._server = _listen(bind, ports)
        self._server.settimeout(0.25)  # Not every system wakes accept when the socket is shut.
        self.port: int = self._server.getsockname()[1]
        self.is_closed = False
        self._credentials = credentials
        self._greet = greet
        self._thread = threading.Thread(target=self._accept, name="sparktrain port", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while not self.is_closed:
            try:
                caller, _ = self._server.accept()
            except OSError:
                threading.Event().wait(0 if self.is_closed else 0.01)
                continue
            try:
                threading.Thread(target=self._shake_hands, args=(caller,), daemon=True).start()
            except RuntimeError:  # The process may have no more threads for now.
                caller.close()

    def _shake_hands(self, caller: socket.socket) -> None:
        with contextlib.suppress(ConnectionLost):
            channel = Channel(caller, self._credentials, server_side=True)
            try:
                self._greet(channel)
            except BaseException:
                channel.close()
                raise

    def close(self) -> None:
        self.is_closed = True
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._server.close()


def poll_milliseconds(seconds: float | None) -> float | None:
    """`poll` refuses more than fits in an int."""
    return seconds and min(seconds * 1000, 2**31 - 1)


def port_range(first: int, retries: int) -> range:
    """Like Spark, we try the next ports if one is taken. Port 0 is any that is free."""
    return range(first, min(first + retries + 1, 2**16) if first else 1)


def _listen(bind: str, ports: range) -> socket.socket:
    family = socket.AF_INET6 if ":" in bind else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((bind, port), family=family, backlog=4096)
        except OSError as error:
            cause = error
            if error.errno != errno.EADDRINUSE:
                break
    tried = f"port {port}" if port == ports[0] else f"the ports {ports[0]} to {port}"
    raise ConfigError(
        f"{socket.gethostname()} cannot listen on {bind} {tried}: {cause.strerror}. Choose another "
        "Cluster(port=), raise spark.port.maxRetries, or use transport='spark', which needs none."
    ) from cause
