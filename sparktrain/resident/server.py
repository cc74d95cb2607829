"""The driver's port, where tasks call in, and the rendezvous where they find each other."""

import queue
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from sparktrain.core.log import log
from sparktrain.net.connection import Connection
from sparktrain.net.mesh import PeerLost
from sparktrain.net.tls import Channel, ConnectionLost, Credentials, Listener


class Arrival(NamedTuple):
    token: str
    index_in_launch: int
    handle: int
    connection: Connection


class DriverServer:
    """Accepts tasks' connections. It makes the credentials that all of a fit's processes share."""

    def __init__(self, host: str, bind: str, ports: range) -> None:
        self.ports = ports
        self.credentials = Credentials.create()
        self.arrivals: queue.Queue[Arrival] = queue.Queue()
        self._listener = Listener(bind, ports, self.credentials, self._greet)
        self.address = (host, self._listener.port)
        if ports[0] not in (0, self._listener.port):
            log.debug("port %d is taken, so workers call port %d", ports[0], self._listener.port)

    def _greet(self, channel: Channel) -> None:
        connection = Connection(channel)
        _, token, index, handle = connection.receive()
        self.arrivals.put(Arrival(token, index, handle, connection))
        if self._listener.is_closed:
            connection.close()

    def close(self) -> None:
        self._listener.close()
        while not self.arrivals.empty():
            self.arrivals.get().connection.close()


class RendezvousStore(dist.Store):
    """torch.distributed's store, carried over the driver's connection so that it needs no port.

    Only `get` and `wait` read the connection, and only while a process group forms.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._known[key] = value.encode() if isinstance(value, str) else bytes(value)
        self._connection.send("set", key, self._known[key])

    def get(self, key: str) -> bytes:
        if key not in self._known:
            self._connection.send("get", key)
            kind, *content = self._connection.receive()
            if kind != "value":
                self._connection.put_back((kind, *content))
                raise PeerLost("the driver has given up on this process group")
            self._known[key] = content[0]
        return self._known[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        # NCCL's monitor polls this from a thread of its own.
        return all(key in self._known for key in keys)

    def clone(self) -> "RendezvousStore":
        return self


class Rendezvous:
    """The driver's side of `RendezvousStore`."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: defaultdict[str, list[Connection]] = defaultdict(list)

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        for connection in self._waiting.pop(key, ()):
            self.get(key, connection)

    def get(self, key: str, connection: Connection) -> None:
        if key in self._values:
            with suppress(ConnectionLost):  # The next read tells which task is gone.
                connection.send("value", self._values[key])
        else:
            self._waiting[key].append(connection)
