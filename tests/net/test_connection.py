"""Messages between the two ends of a connection, over real sockets on loopback. Needs no JVM."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sparktrain.net.connection import Connection, Message
from sparktrain.net.tls import ConnectionLost
from sparktrain.resident.server import DriverServer

LARGE = torch.arange(300_000.0).view(500, 600)


@pytest.fixture
def ends():
    with connected() as pair:
        yield pair


@contextlib.contextmanager
def connected():
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            contextlib.closing(DriverServer("127.0.0.1", "127.0.0.1", range(1)))
        )
        worker = stack.enter_context(
            contextlib.closing(Connection.to_driver(server.address, server.credentials))
        )
        worker.send("hello", "token", 0, 0)
        yield (
            worker,
            stack.enter_context(contextlib.closing(server.arrivals.get(timeout=5).connection)),
        )


def carried(ends, *content):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ends[0].send, "done", *content)
        return ends[1].receive()[1:]


@pytest.mark.parametrize(
    "tensor",
    [
        LARGE,
        LARGE.bfloat16(),
        LARGE > 7,
        LARGE.long()[100:],
        LARGE.T,
        LARGE.to_sparse(),
        torch.complex(LARGE, LARGE).conj(),
        LARGE.clone().requires_grad_(),
        torch.tensor(3),
        torch.empty(0, 4),
    ],
    ids=[
        "float",
        "bf16",
        "bool",
        "slice",
        "transposed",
        "sparse",
        "conjugate",
        "leaf",
        "scalar",
        "empty",
    ],
)
def test_a_tensor_arrives_as_it_was_sent(ends, tensor):
    received, array, text = carried(ends, tensor, LARGE.numpy(), "two\nlines")
    torch.testing.assert_close(received, tensor, rtol=0, atol=0)
    assert received.requires_grad == tensor.requires_grad
    np.testing.assert_array_equal(array, LARGE.numpy())
    assert text == "two\nlines"


def test_a_large_tensor_is_sent_from_its_own_memory():
    message = Message.of("done", {"weight": LARGE})
    assert len(message.pickled) < 1000
    assert np.shares_memory(message.buffers[0], LARGE.numpy())


@pytest.mark.parametrize("stalls", [False, True])
def test_half_a_tensor_is_a_lost_connection(ends, stalls):
    class Torn(bytes):
        nbytes = LARGE.nbytes

    worker, driver = ends
    driver.channel.timeout = 0.05
    worker.send_message(Message(Message.of("done", LARGE).pickled, [Torn(100)]))
    if not stalls:
        worker.close()
    with pytest.raises(ConnectionLost):
        driver.receive()


def test_a_lost_connection_leaves_the_others_of_its_thread_alone(ends):
    with connected() as (ours, theirs):
        theirs.close()
        with pytest.raises(ConnectionLost):
            while True:
                ours.send("alive")
        assert len(ends[0].channel.receive_some(memoryview(bytearray(8)))) == 8
