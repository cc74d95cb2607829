"""Collectives over TLS: their results, and what strangers and altered bytes do to them."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
import torch

from sparktrain.core import watchdog
from sparktrain.net import mesh
from sparktrain.net.mesh import PeerLost, PeerSilent
from sparktrain.net.tls import Channel, ConnectionLost, Credentials
from tests.support.peers import gloo_groups, in_threads, meshes, open_port

SECRET = b"a row that nobody else may read."


def terms_of(size, length):
    return torch.randn(size, length, generator=torch.Generator().manual_seed(size))


@pytest.mark.parametrize("length", [0, 1, 5, 700_001])
@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_process_gets_the_sum_in_rank_order(monkeypatch, size, length):
    monkeypatch.setattr(mesh, "_PIECE_BYTES", 2**18)
    terms = terms_of(size, length)
    in_threads(mesh.Mesh.all_reduce, meshes(size), totals := list(terms.clone()))
    for total in totals:
        assert torch.equal(total, reduce(torch.add, terms))


@pytest.mark.parametrize("connect", [meshes, gloo_groups])
def test_each_transport_keeps_the_contract(connect):
    def sent_by(rank, to):
        return torch.full([(rank + 2 * to) % 3 * 50_000], 10 * rank + to)

    def take_part(transport):
        ranks = range(transport.size)
        received = [torch.empty_like(sent_by(peer, transport.rank)) for peer in ranks]
        transport.all_to_all(received, [sent_by(transport.rank, peer) for peer in ranks])
        gathered = torch.empty(transport.size, 2)
        transport.all_gather(list(gathered), torch.full([2], float(transport.rank)))
        largest = torch.tensor([transport.rank, -(2**60) - transport.rank])
        transport.all_reduce(largest, takes_maximum=True)
        return received, gathered.tolist(), largest.tolist()

    for rank, (received, gathered, largest) in enumerate(in_threads(take_part, connect(3))):
        torch.testing.assert_close(received, [sent_by(peer, rank) for peer in range(3)])
        assert (gathered, largest) == ([[0, 0], [1, 1], [2, 2]], [2, -(2**60)])


@contextlib.contextmanager
def through_a_wire(alter=lambda data: data):
    """Two peers, and all that passes between them."""
    recording = bytearray()

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                recording.extend(data)
                sink.sendall(alter(data))
            sink.shutdown(socket.SHUT_RDWR)

    with open_port() as first, open_port() as second, ThreadPoolExecutor(4) as threads:
        with socket.create_server(("127.0.0.1", 0)) as wire:
            addresses = [wire.getsockname(), ("127.0.0.1", second.number)]
            met = [threads.submit(p.meet, "m", r, addresses) for r, p in enumerate([first, second])]
            ends = wire.accept()[0], socket.create_connection(("127.0.0.1", first.number))
        threads.submit(carry, *ends)
        threads.submit(carry, *reversed(ends))
        with ends[0], ends[1], contextlib.ExitStack() as stack:
            yield [stack.enter_context(contextlib.closing(m.result())) for m in met], recording


def secrets():
    return torch.frombuffer(bytearray(SECRET * 4096), dtype=torch.uint8)


def test_nothing_on_the_wire_can_be_read():
    with through_a_wire() as (peers, recording):
        received = torch.zeros(2, 2, len(secrets()), dtype=torch.uint8)
        in_threads(lambda peer: peer.all_gather(list(received[peer.rank]), secrets()), peers)
    assert (received == secrets()).all()
    assert len(recording) > 2 * len(secrets())
    assert SECRET not in recording


def test_an_altered_byte_is_a_lost_peer():
    has_met = threading.Event()

    def flip(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if has_met.is_set() else data

    def take_part(peer):
        with pytest.raises(PeerLost, match=r"record mac|record layer|closed|reset|pipe|EOF"):
            peer.all_reduce(torch.ones(1000))

    with through_a_wire(flip) as (peers, _):
        has_met.set()
        in_threads(take_part, peers)


def test_strangers_are_dropped_and_hold_up_nobody():
    with open_port() as first, open_port() as second, contextlib.ExitStack() as strangers:
        addresses = [("127.0.0.1", port.number) for port in (first, second)]
        strangers.enter_context(socket.create_connection(addresses[0]))
        talker = strangers.enter_context(socket.create_connection(addresses[0], 5))
        talker.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(ConnectionLost, match="certificate"):
            Channel.to(addresses[0], Credentials.create())
        peers = in_threads(
            lambda port, rank: port.meet("m", rank, addresses), [first, second], [0, 1]
        )
        with contextlib.suppress(ConnectionResetError):
            assert talker.recv(100) == b""
    in_threads(mesh.Mesh.all_reduce, peers, totals := [torch.ones(1), torch.ones(1)])
    assert totals == [2, 2]


def test_a_closed_port_is_named():
    with open_port() as closed:
        addresses = [("127.0.0.1", closed.number), ("127.0.0.1", 0)]
    with open_port() as port, pytest.raises(PeerLost, match=f"127.0.0.1:{closed.number}"):
        port.meet("m", 1, addresses)


def test_the_driver_can_end_a_wait_for_a_peer():
    waiting, _silent = meshes(2)
    waiting.interrupt, to_task = os.pipe()
    os.write(to_task, b"reset")
    with pytest.raises(PeerLost, match="the driver"):
        waiting.all_reduce(torch.ones(1))


def test_a_time_limit_may_be_longer_than_poll_takes():
    peers = meshes(2)
    for peer in peers:
        peer.timeout = 1e12
    totals = [torch.ones(2**20), torch.ones(2**20)]
    in_threads(mesh.Mesh.all_reduce, peers, totals)
    assert all((total == 2).all() for total in totals)


def test_a_frozen_peer_is_told_from_a_slow_one():
    peers, heartbeats = meshes(2), meshes(2)

    def slowly(rank):
        with peers[rank].watched(heartbeats[rank], timeout=1, stall_timeout=60):
            threading.Event().wait(1.5 * rank)
            peers[rank].all_reduce(total := torch.ones(1))
        return total

    assert in_threads(slowly, [0, 1]) == [2, 2]
    heartbeats = meshes(2)
    with pytest.raises(PeerSilent), peers[0].watched(heartbeats[0], 0.1, stall_timeout=60):
        peers[0].all_reduce(torch.ones(1))


@pytest.mark.parametrize("has_ended", [False, True], ids=["both wait", "one has ended"])
def test_peers_whose_bytes_are_dropped_do_not_wait_for_ever(has_ended):
    # Each sends to an end that never answers.
    links, heartbeats = [meshes(2), meshes(2)], meshes(2)

    def exchange(rank):
        if rank and has_ended:
            return heartbeats[rank].close()
        cut_off = links[rank][rank]
        watched = cut_off.watched(heartbeats[rank], timeout=60, stall_timeout=0.3)
        with watched, pytest.raises(PeerSilent, match="waited for each other"):
            cut_off._transfer(*[torch.ones(2).split(1)] * 2)

    # The threads stand for processes, but share one record of whether they wait.
    with watchdog.waiting():
        in_threads(exchange, [0, 1])
