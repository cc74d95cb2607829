"""The connection between the driver and one task, and the messages on it."""

import io
import pickle
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparktrain.model.weights import new_memory
from sparktrain.net import pickling
from sparktrain.net.tls import Address, Channel, Credentials

_LENGTH = struct.Struct("!Q")
_LARGE_BYTES = 2**16


@dataclass(frozen=True)
class Message:
    """A pickle, with its large tensors beside it as plain memory.

    `buffers` may be the tensors' own memory, so send a message before they change.
    """

    pickled: bytes | bytearray
    buffers: Sequence[memoryview]

    @staticmethod
    def of(kind: str, *content: Any) -> "Message":
        buffers: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _LARGE_BYTES:
                return True
            buffers.append(raw)
            return False

        _Pickler(file := io.BytesIO(), buffer_callback=stays_inside).dump((kind, *content))
        return Message(file.getvalue(), buffers)

    def open(self) -> tuple[Any, ...]:
        return pickle.loads(self.pickled, buffers=self.buffers)


class _Pickler(pickling.Pickler):
    """torch's own pickling copies a tensor several times at each end."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and _is_plain(value) and value.nbytes >= _LARGE_BYTES:
            memory = value.view(-1).view(torch.uint8).numpy()
            return _tensor, (memory, value.dtype, value.shape)
        return super().reducer_override(value)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_bare = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor))
    return is_dense and is_bare and tensor.is_cpu and tensor.is_contiguous()


def _tensor(memory: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.from_numpy(memory).view(dtype).view(shape)


class Connection:
    """One end of the driver's connection with a task."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._sending = threading.Lock()
        self._put_back: list[tuple[Any, ...]] = []

    @staticmethod
    def to_driver(address: Address, credentials: Credentials) -> "Connection":
        channel = Channel.to(address, credentials)
        channel.timeout = None  # The driver may spend any time in a listener.
        return Connection(channel)

    def fileno(self) -> int:
        return self.channel.fileno()

    def send(self, kind: str, *content: Any) -> None:
        self.send_message(Message.of(kind, *content))

    def send_message(self, message: Message) -> None:
        sizes = " ".join(str(buffer.nbytes) for buffer in message.buffers).encode()
        head = sizes + b"\n" + message.pickled
        with self._sending:
            self.channel.send(_LENGTH.pack(len(head)) + head)
            for buffer in message.buffers:
                self.channel.send(buffer)

    def put_back(self, message: tuple[Any, ...]) -> None:
        """The next `receive` returns it again."""
        self._put_back.append(message)

    def receive(self) -> tuple[Any, ...]:
        if self._put_back:
            return self._put_back.pop()
        (length,) = _LENGTH.unpack(self.channel.receive(_LENGTH.size))
        sizes, _, pickled = self.channel.receive(length).partition(b"\n")
        buffers = [new_memory(int(size)) for size in sizes.split()]
        for buffer in buffers:
            self.channel.receive_into(buffer)
        return Message(pickled, buffers).open()

    def close(self) -> None:
        self.channel.close()
