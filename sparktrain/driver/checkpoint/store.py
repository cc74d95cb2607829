"""A run's directory of checkpoints.

A first fit and each continuation of it, by `continue_from`, have separate checkpoints there.
So a program with several fits, run again, finds each of them as it left it.

Frozen parameters are stored once: "last" leaves out those that "best" holds. Those that a
function builds are not stored at all, and the fingerprint has their checksums.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from sparktrain.core.errors import ConfigError, TrainingError
from sparktrain.core.log import log
from sparktrain.core.storage.directory import Directory, in_background
from sparktrain.core.storage.paths import StorageError
from sparktrain.data.schema import ReadPlan
from sparktrain.data.summary import ShardSummary
from sparktrain.driver.checkpoint import encoding, fingerprint, manifest
from sparktrain.driver.checkpoint.evidence import Evidence
from sparktrain.driver.checkpoint.lock import locked, shared_error
from sparktrain.driver.checkpoint.manifest import Damaged, Manifest, Name
from sparktrain.driver.state import FitState
from sparktrain.driver.stopping.conditions import History
from sparktrain.model.copying import skeleton
from sparktrain.model.weights import Tensors, same
from sparktrain.updates import spill
from sparktrain.updates.snapshot import Snapshot

# The history is stored in pieces, so that a save writes only the last of them.
_ROUNDS_PER_FILE = 1000
_DIFFERENCES_SHOWN = 5

# A file's role, the object whose identity says that it is unchanged, and its tensors.
_Content = tuple[str, object, Callable[[], Mapping[str, Tensor]]]


class Checkpoints:
    """Saves one fit's states, and finds the one to resume from.

    A checkpoint is written in the background while training goes on, one at a time.

    Attributes:
        evidence: Read with the state that is resumed, if that has any, and saved with each state.
    """

    def __init__(
        self,
        directory: Directory,
        model: nn.Module,
        fit_fingerprint: fingerprint.Fingerprint,
        accept_changes: bool = False,
    ) -> None:
        self.directory = directory
        self._model = model
        self._fingerprint = fit_fingerprint
        self._accept_changes = accept_changes
        self.evidence: Evidence | None = None
        self._continuation = ""
        self._origin_checksums: set[str] = set()
        self._pending: Future[None] | None = None
        self._number = 0
        self._previous: set[str] = set()
        # By role, what a file was made from and its entry, so that it is not written again.
        self._written: dict[str, tuple[object, dict[str, str]]] = {}
        # Our files as we left them. One that is missing later, or has another size, is lost.
        self._listed: set[Name] = set()
        self._has_warned = False

    def continue_from(self, earlier: FitState, origin: FitState) -> None:
        """This fit begins in `origin`, which was made from another fit's last state, `earlier`."""
        weights = skeleton.as_state_dict(self._model, origin.frozen | origin.snapshot.weights)
        checksum = manifest.checksum(encoding.stream_tensors(weights))
        self._continuation = f"-from-{origin.counters.round}"
        self._fingerprint = self._fingerprint | {"continue_from": {"checksum": checksum}}
        # What the earlier fit's "last" file is in format 1, and in format 2.
        last = encoding.stream_tensors(self._last_weights(earlier))
        self._origin_checksums = {checksum, manifest.checksum(last)}

    def resume(self) -> FitState | None:
        """This fit's newest intact state. Refuses another run's, or an unwritable directory."""
        with locked(self.directory):
            names = manifest.our_files(self.directory)
            manifests = [name for name in names if name.is_manifest]
            self._number = _newest_number(names)
            self._listed = set(names)
            ours = [name for name in manifests if name.continuation == self._continuation]
            state = manifest.newest_intact(self.directory, ours, self._load) if ours else None
            if state is None:
                self._check_can_begin(names, manifests)
            # An unwritable directory must fail before the training does.
            probe = f"{manifest.stem(0, self._continuation)}.json.part"
            self.directory.write(probe, lambda: [])
            self.directory.delete(probe)
        return state

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For as long as the fit runs. Ends when the last checkpoint is written."""
        with locked(self.directory):
            self._check_unchanged(manifest.our_files(self.directory))
            try:
                yield
            except BaseException:
                try:
                    self.wait()
                except Exception as error:
                    log.error("%s", error)
                raise
            self.wait()

    def check_rows(self, stored: FitState, loaded: ShardSummary, plan: ReadPlan) -> None:
        """Refuse rows that are not the stored run's."""
        self._refuse(fingerprint.row_differences(stored, loaded, plan))

    def save(self, state: FitState) -> None:
        """Begin to write a checkpoint, once the one before it is written."""
        self.wait()
        contents = list(self._contents(state))
        plain = encoding.encode_plain(state.savepoint())
        plain |= {"evidence": self.evidence.encoded()} if self.evidence else {}
        self._pending = in_background(partial(self._write, contents, plain))

    def wait(self) -> None:
        """Until the last checkpoint is written. Raises its error, once."""
        if self._pending is None:
            return
        error = self._pending.exception()
        self._pending = None
        if isinstance(error, ConfigError):
            # Without a lock, another fit may have written or deleted a file of the same name.
            with suppress(ConfigError):
                self._check_unchanged(manifest.our_files(self.directory))
            raise TrainingError(f"a checkpoint could not be saved: {error}") from error
        if error is not None:
            raise error

    def raise_if_failed(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def _check_unchanged(self, names: Iterable[Name]) -> None:
        newest = _newest_number(names)
        if newest > self._number:
            raise shared_error(self.directory)
        if newest < self._number:
            raise self._vanished_error()

    def _vanished_error(self) -> TrainingError:
        return TrainingError(
            f"this fit's checkpoints have vanished from checkpoint_dir={self.directory}. "
            "Something has deleted, moved or unmounted them. Stop that, and train on with "
            "continue_from=error.result and an empty directory."
        )

    def _write(self, contents: Sequence[_Content], plain: dict[str, Any]) -> None:
        before = manifest.our_files(self.directory)
        self._check_unchanged(before)
        stem = manifest.stem(self._number + 1, self._continuation)
        intact = {name.text for name in self._listed.intersection(before)}
        written = {}
        for role, source, tensors in contents:
            earlier, entry = self._written.get(role, (None, {}))
            if source is None or source is not earlier or entry["name"] not in intact:
                entry = self._write_file(f"{stem}-{role}.safetensors", tensors())
            written[role] = (source, entry)
        files = {role: entry for role, (_, entry) in written.items()}
        saved = Manifest(self._fingerprint, files, plain)
        manifest.write(self.directory, f"{stem}.json", saved)
        current = _names_in(f"{stem}.json", saved)
        kept = current | self._previous
        self._number += 1
        self._previous = current
        self._written = written
        self._listed = set(manifest.our_files(self.directory))
        if current - {name.text for name in self._listed}:
            raise self._vanished_error()
        # Manifests go first, so that none ever lists a deleted file or loses its marker.
        for old in sorted(before, key=lambda name: not name.text.endswith(".json")):
            if old.continuation == self._continuation and old.text not in kept:
                self._delete_old(old.text)

    def _delete_old(self, name: str) -> None:
        """It only takes room, and the next save tries again."""
        try:
            self.directory.delete(name, retry=False)
        except StorageError as error:
            if not self._has_warned:
                log.warning("an old checkpoint stays, because %s", error)
            self._has_warned = True

    def _write_file(self, name: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        digest = hashlib.sha256()

        def chunks() -> Iterator[bytes | memoryview]:
            nonlocal digest
            digest = hashlib.sha256()
            for chunk in encoding.stream_tensors(tensors):
                digest.update(chunk)
                yield chunk

        self.directory.write(name, chunks)
        return {"name": name, "sha256": digest.hexdigest()}

    def _contents(self, state: FitState) -> Iterable[_Content]:
        """None of it refers to the state, which moves on. Its tensors never change."""
        yield "last", None, self._last_weights(state).copy
        for role, tensors in state.snapshot.parts().items():
            if tensors and role != "weights":
                yield role, None, partial(spill.subset, tensors, list(tensors))
        if best := _best_weights(state):
            # By its score, because a reference would keep the weights after a better one has come.
            yield "best", state.best, skeleton.as_state_dict(self._model, best).copy
        if self.evidence and self.evidence.weights is not state.best_weights:
            yield "witness", self.evidence, self.evidence.weights.copy
        for start in range(0, len(state.history), _ROUNDS_PER_FILE):
            rounds = state.history[start : start + _ROUNDS_PER_FILE]
            columns = partial(encoding.history_columns, rounds)
            yield f"history-{start // _ROUNDS_PER_FILE}", rounds[-1], columns

    def _last_weights(self, state: FitState) -> Tensors:
        last = state.frozen | state.snapshot.weights
        best = _best_weights(state)
        in_best = {name for name in state.frozen if name in best and same(last[name], best[name])}
        # Our model may hold these, if the state is an earlier fit's.
        unheld = state.unheld.keys() - last.keys()
        return skeleton.as_state_dict(self._model, last, without=in_best | unheld)

    def _load(self, name: str, found: Manifest) -> FitState:
        self._refuse(
            fingerprint.differences(found.fingerprint, self._fingerprint, self._accept_changes)
        )

        def read(role: str) -> Tensors:
            return encoding.decode_tensors(found.read_file(self.directory, role))

        # These first, so that they are out of memory when the weights come.
        parts = {
            role: spill.spilled(read(role)) for role in Snapshot.part_names() & found.files.keys()
        }
        tensors = {role: read(role) for role in ("last", "best", "witness") if role in found.files}
        history = History()
        for index in range(len(found.files) - len(parts) - len(tensors)):
            history += encoding.decode_history(found.read_file(self.directory, f"history-{index}"))
        last = skeleton.from_state_dict(self._model, tensors["last"])
        best = skeleton.from_state_dict(self._model, tensors["best"]) if "best" in tensors else {}
        parameters = dict(self._model.named_parameters())
        last = {name: tensor for name, tensor in best.items() if name in parameters} | last
        state = replace(
            encoding.decode_plain(found.state),
            history=history,
            snapshot=Snapshot(weights=last, **parts),
            best_weights=best if found.state["best"] else {},
        )
        if stored := found.state.get("evidence"):
            self.evidence = Evidence.decoded(stored, tensors.get("witness", state.best_weights))
        self._previous = _names_in(name, found)
        sources = {role: source for role, source, _ in self._contents(state)}
        self._written = {role: (sources.get(role), entry) for role, entry in found.files.items()}
        return state

    def _check_can_begin(self, names: Sequence[Name], manifests: Sequence[Name]) -> None:
        """A fit may begin in an empty directory, or in the one that holds its origin."""
        if names and names[0].number > self._number + 1:
            raise ConfigError(
                f"checkpoint_dir={self.directory} holds {names[0].text} without its manifest. "
                "Restore the .json files, or start afresh in another directory."
            )
        if manifests and not any(map(self._holds_origin, manifests)):
            self._refuse(
                ["continue_from is not a result that was stored there."]
                if self._continuation
                else ["It was begun with continue_from, but this run is not."]
            )

    def _holds_origin(self, name: Name) -> bool:
        try:
            found = manifest.read(self.directory, name.text)
        except Damaged:
            return False
        return found.files["last"]["sha256"] in self._origin_checksums

    def _refuse(self, differences: Sequence[str]) -> None:
        if differences:
            more = len(differences) - _DIFFERENCES_SHOWN
            raise ConfigError(
                f"checkpoint_dir={self.directory} holds another run. "
                + " ".join(differences[:_DIFFERENCES_SHOWN])
                + (f" There are {more} more differences." if more > 0 else "")
                + " A second fit, such as another fold or trial, needs a new directory of its own."
                " To resume the stored run, change these back. To build on it in a new directory,"
                " give fit warm_start=directory. To go on with other code for the layers, the loss"
                " or collate, give EarlyStoppingTrainer accept_changes=True."
            )


def _newest_number(names: Iterable[Name]) -> int:
    return next((name.number for name in names if name.is_manifest), 0)


def _names_in(name: str, saved: Manifest) -> set[str]:
    return {name, *(entry["name"] for entry in saved.files.values())}


def _best_weights(state: FitState) -> Tensors:
    """As in a result, the last are the best until there is a score. Only frozen ones need that."""
    if state.best is not None:
        return state.best_weights
    return state.frozen | state.snapshot.weights if state.frozen else {}
