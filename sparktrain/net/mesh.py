"""Collectives over TLS, with a connection between every two processes."""

import contextlib
import queue
import select
import struct
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparktrain.core import watchdog
from sparktrain.net.tls import (
    HANDSHAKE_SECONDS,
    Address,
    Channel,
    ConnectionLost,
    Credentials,
    Listener,
    poll_milliseconds,
)

_HELLO = struct.Struct("!32sI")
# Up to here, latency counts for more than bytes, so each process sends all its terms to all.
_SMALL_BYTES = 2**16
# A larger tensor is summed piece by piece, which bounds the memory that terms take.
_PIECE_BYTES = 2**22


class PeerLost(Exception):
    """Another worker died, hung or could not be reached."""


class PeerSilent(PeerLost):
    """Its connection is open, but nothing comes."""


class Port:
    """Where a process waits for its peers. Open it first, tell them `number`, and then `meet`."""

    def __init__(self, bind: str, ports: range, credentials: Credentials) -> None:
        self._credentials = credentials
        self._callers: dict[bytes, queue.Queue[tuple[int, Channel]]] = {}
        self._listener = Listener(bind, ports, credentials, self._greet)
        self.number = self._listener.port

    def _greet(self, channel: Channel) -> None:
        name, rank = _HELLO.unpack(channel.receive(_HELLO.size))
        self._callers.setdefault(name, queue.Queue()).put((rank, channel))
        if self._listener.is_closed:
            channel.close()

    def meet(self, name: str, rank: int, addresses: Sequence[Address]) -> "Mesh":
        """Call the lower ranks, and await the higher. `name` tells this mesh from any other."""
        hello = _HELLO.pack(name.encode(), rank)
        callers = self._callers.setdefault(_HELLO.unpack(hello)[0], queue.Queue())
        channels: dict[int, Channel] = {}
        with contextlib.ExitStack() as undo:
            undo.callback(Mesh(rank, channels).close)
            for peer, (host, port) in enumerate(addresses[:rank]):
                try:
                    channels[peer] = Channel.to((host, port), self._credentials)
                    channels[peer].send(hello)
                except ConnectionLost as error:
                    raise PeerLost(f"no connection to {host}:{port}: {error}") from error
            while missing := set(range(len(addresses))) - {rank, *channels}:
                try:
                    channels.update([callers.get(timeout=HANDSHAKE_SECONDS)])
                except queue.Empty:
                    host = addresses[min(missing)][0]
                    raise PeerLost(f"no call came from {host} to port {self.number}") from None
            undo.pop_all()
        return Mesh(rank, channels)

    def close(self) -> None:
        self._listener.close()
        for callers in list(self._callers.values()):
            while not callers.empty():
                callers.get()[1].close()


class Mesh:
    """A transport for tensors on the CPU. Sums are taken in rank order.

    Attributes:
        interrupt: A file descriptor that ends any wait when it can be read.
        timeout: The longest wait without a byte; None for no limit.
    """

    def __init__(self, rank: int, channels: dict[int, Channel]) -> None:
        self.rank = rank
        self.size = len(channels) + 1
        self.interrupt: int | None = None
        self.timeout: float | None = None
        self._channels = channels
        self._silence: PeerSilent | None = None

    def all_to_all(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
        received[self.rank].copy_(sent[self.rank])
        with watchdog.waiting():
            self._transfer(received, sent)

    def all_gather(self, received: Sequence[Tensor], sent: Tensor) -> None:
        self.all_to_all(received, [sent] * self.size)

    def all_reduce(self, tensor: Tensor, takes_maximum: bool = False) -> None:
        join = torch.maximum if takes_maximum else torch.add
        is_whole = self.size == 2 or tensor.nbytes * self.size <= _SMALL_BYTES
        for piece in tensor.view(-1).split(_PIECE_BYTES * self.size // tensor.itemsize):
            # Otherwise each process sums one slice, and hands that sum to all.
            slices = [piece] * self.size if is_whole else piece.tensor_split(self.size)
            own = slices[self.rank]
            terms = [own if r == self.rank else torch.empty_like(own) for r in range(self.size)]
            with watchdog.waiting():
                self._transfer(terms, slices)
            for term in terms[1:-1]:
                join(terms[0], term, out=terms[0])
            join(terms[0], terms[-1], out=own)
            if not is_whole:
                with watchdog.waiting():
                    self._transfer(slices, [own] * self.size)

    def _transfer(self, received: Sequence[Tensor], sent: Sequence[Tensor]) -> None:
        """With all peers at once, or two that only sent would wait for each other."""
        rests = {
            channel.fileno(): (peer, _memory(sent[peer]), _memory(received[peer]))
            for peer, channel in self._channels.items()
        }
        poll = select.poll()
        if self.interrupt is not None:
            poll.register(self.interrupt, select.POLLIN)
        ready = list(rests)
        while True:
            for descriptor in ready:
                if descriptor == self.interrupt:
                    raise PeerLost("the driver has given up on this exchange")
                peer, to_send, to_receive = rests.pop(descriptor)
                channel = self._channels[peer]
                try:
                    to_send = channel.send_some(to_send)
                    to_receive = channel.receive_some(to_receive)
                except ConnectionLost as error:
                    raise self._silence or PeerLost(f"task {peer}: {error}") from error
                events = select.POLLOUT * bool(to_send) | select.POLLIN * bool(to_receive)
                poll.register(descriptor, events)
                if events:
                    rests[descriptor] = (peer, to_send, to_receive)
                else:
                    poll.unregister(descriptor)
            if not rests:
                return
            if not (ready := [found for found, _ in poll.poll(poll_milliseconds(self.timeout))]):
                peer = min(peer for peer, *_ in rests.values())
                raise PeerSilent(f"task {peer} was silent for {self.timeout:g} s")

    @contextlib.contextmanager
    def watched(self, heartbeats: "Mesh", timeout: float, stall_timeout: float) -> Iterator[None]:
        """Where no driver watches the peers: break this mesh if one is silent on `heartbeats`.

        Also if all only wait for `stall_timeout`, as they do behind a link that drops their bytes.
        """
        over = threading.Event()
        heartbeats.timeout = timeout

        def beat() -> None:
            own = watchdog.Watchdog(stall_timeout)
            busy_at = time.monotonic()
            are_all_there = True
            try:
                while not over.wait(min(1.0, timeout / 5, stall_timeout / 5)):
                    is_busy = torch.tensor([own.has_moved() or not watchdog.is_waiting()])
                    are_busy = is_busy.repeat(self.size)
                    are_all_there = are_all_there and heartbeats._share(are_busy, is_busy)
                    if are_busy.any():
                        busy_at = time.monotonic()
                    elif time.monotonic() - busy_at > stall_timeout:
                        raise PeerSilent(f"all waited for each other for {stall_timeout:g} s")
            except PeerSilent as silence:
                self._silence = silence
                self._shut_down()

        thread = threading.Thread(target=beat, name="sparktrain heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            heartbeats._shut_down()
            thread.join()

    def _share(self, of_all: Tensor, own: Tensor) -> bool:
        """False if a peer has ended, which shows on the other mesh if more is expected of it."""
        try:
            self._transfer(of_all.split(1), [own] * self.size)
        except PeerSilent:
            raise
        except PeerLost:
            return False
        return True

    def _shut_down(self) -> None:
        for channel in self._channels.values():
            channel.shut_down()

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()


def _memory(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
