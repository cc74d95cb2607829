"""Keeping a large optimizer state out of the driver's memory, which only passes it on.

It lies in a file that has no name, so the system frees it however the process ends. The file is
encrypted, under a key that never leaves this process's memory.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from sparktrain.core.log import log
from sparktrain.model.weights import memory_of, new_memory

# A smaller state is not worth the time.
_LEAST_BYTES = 2**27
_LEAST_TENSOR_BYTES = 2**16
# Of the disk's free space, which checkpoints and Spark may need too.
_MOST_SHARE = 0.1
_PIECE_BYTES = 2**20
_TAG_BYTES = 16


def worth_spilling(entries: Mapping[str, object]) -> list[str]:
    sizes = {
        name: entry.nbytes
        for name, entry in entries.items()
        if type(entry) is Tensor and entry.layout == torch.strided and entry.is_contiguous()
    }
    large = [name for name, size in sizes.items() if size >= _LEAST_TENSOR_BYTES]
    return large if sum(sizes.values()) >= _LEAST_BYTES else []


class SpillFile:
    """Is opened by the first `put`, and closed when the last of its tensors is dropped."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._room = 0.0
        self._end = 0

    def put(self, tensor: Tensor) -> "Tensor | Spilled":
        """The tensor itself, if the disk cannot take it."""
        start = self._end
        try:
            file = self._file or self._open()
            if start + tensor.nbytes > self._room:
                return tensor
            for piece in _pieces(memory_of(tensor)):
                self._end += file.write(self._cipher.encrypt(_nonce(self._end), piece, None))
            file.flush()
        except OSError as error:
            log.debug("the optimizer's state stays in memory: %s", error)
            self._room = 0
            return tensor
        return Spilled(self, start, tensor.to("meta"))

    def _open(self) -> IO[bytes]:
        # Imported here, because executors need not have it.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._room = shutil.disk_usage(tempfile.gettempdir()).free * _MOST_SHARE
        self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.raw.close)
        return file

    def read_into(self, memory: memoryview, start: int) -> None:
        """Any thread may call it at any time."""
        assert self._file is not None
        for piece in _pieces(memory):
            sealed = os.pread(self._file.fileno(), len(piece) + _TAG_BYTES, start)
            piece[:] = self._cipher.decrypt(_nonce(start), sealed, None)
            start += len(sealed)


def _pieces(memory: memoryview) -> Iterator[memoryview]:
    return (memory[first : first + _PIECE_BYTES] for first in range(0, len(memory), _PIECE_BYTES))


def _nonce(position: int) -> bytes:
    return position.to_bytes(12, "little")


@dataclass(frozen=True)
class Spilled:
    """A tensor in a file. `form` has its shape and type, and no values."""

    file: SpillFile
    start: int
    form: Tensor

    def read(self) -> Tensor:
        self.file.read_into(memory := new_memory(self.form.nbytes), self.start)
        return torch.frombuffer(memory, dtype=self.form.dtype).view(self.form.shape)


class SpilledTensors(Mapping[str, Tensor]):
    """Reads a spilled tensor anew each time that it is asked for. It pickles as a plain dict."""

    def __init__(self, entries: Mapping[str, Tensor | Spilled]) -> None:
        self.entries = entries

    def __getitem__(self, name: str) -> Tensor:
        entry = self.entries[name]
        return entry.read() if isinstance(entry, Spilled) else entry

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def as_tensors(entries: Mapping[str, Tensor | Spilled]) -> Mapping[str, Tensor]:
    plain = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    return plain if len(plain) == len(entries) else SpilledTensors(entries)


def spilled(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    file = SpillFile()
    return as_tensors({**tensors, **{n: file.put(tensors[n]) for n in worth_spilling(tensors)}})


def subset(tensors: Mapping[str, Tensor], names: Iterable[str]) -> Mapping[str, Tensor]:
    """Reads nothing."""
    entries = _entries(tensors)
    return as_tensors({name: entries[name] for name in names})


def forms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With a tensor on the device "meta" for each that is spilled."""
    return {n: e.form if isinstance(e, Spilled) else e for n, e in _entries(tensors).items()}


def _entries(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor | Spilled]:
    return tensors.entries if isinstance(tensors, SpilledTensors) else tensors
