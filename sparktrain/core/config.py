"""What to train on, and how."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.core.lightning.settings import settings_of
from sparktrain.core.records import Run
from sparktrain.core.samplers import BalancedSampler, GroupSampler, LengthSampler, Sampler


@dataclass(frozen=True, init=False)
class Input:
    """One tensor, made of one column or of several joined side by side.

    Args:
        dtype: The tensor's type. Naming a floating type allows rounding.
        shape: The shape of one row, such as `(1, 28, 28)`.
        fill: The value that replaces nulls, NaN and infinities.
        pad: The value that pads arrays of varying length to the batch's longest.
        max_length: Keep at most this many leading elements of each padded array.
        mask: The `forward` argument that receives the padding's mask, True for real data.

    Example:
        >>> images = st.Input("pixels", shape=(1, 28, 28), dtype=torch.float32)
        >>> tokens = st.Input("ids", pad=0, max_length=128, mask="attention_mask")
        >>> st.Input("age", "income", fill=0).columns
        ('age', 'income')
    """

    columns: tuple[str, ...]
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    fill: float | str | bytes | None
    pad: float | None
    max_length: int | None
    mask: str | None

    def __init__(
        self,
        *columns: str,
        dtype: torch.dtype | None = None,
        shape: Sequence[int] | None = None,
        fill: float | str | bytes | None = None,
        pad: float | None = None,
        max_length: int | None = None,
        mask: str | None = None,
    ) -> None:
        named = columns and all(isinstance(column, str) and column for column in columns)
        checks.require(named, "Input columns", columns, "one or more column names")
        known = dtype is None or (isinstance(dtype, torch.dtype) and not dtype.is_complex)
        checks.require(known, "dtype", dtype, "a real torch dtype, such as torch.int64")
        if shape is not None:
            sizes = isinstance(shape, Sequence) and all(
                isinstance(size, int) and (size > 0 or size == -1) for size in shape
            )
            wanted = "one row's sizes, such as (1, 28, 28), with at most one -1"
            checks.require(sizes and shape.count(-1) <= 1, "shape", shape, wanted)
            shape = tuple(shape)
        checks.require(isinstance(fill, Real | str | bytes | None), "fill", fill, "a plain value")
        checks.require(isinstance(pad, Real | None), "pad", pad, "a number")
        checks.whole("max_length", max_length, optional=True)
        is_name = isinstance(mask, str | None) and mask != ""
        checks.require(is_name, "mask", mask, "a forward argument's name")
        if pad is None and (mask is not None or max_length is not None):
            raise ConfigError(f"Input{columns}: mask= and max_length= need padding. Add pad=0.")
        if pad is not None and (len(columns) > 1 or shape is not None):
            raise ConfigError(f"Input{columns}: pad= takes one array column, and no shape=.")
        vars(self).update(
            columns=columns,
            dtype=dtype,
            shape=shape,
            fill=fill,
            pad=pad,
            max_length=max_length,
            mask=mask,
        )


Source = str | Sequence[str] | Input
Sources = Source | Mapping[Any, Source]
Loss = Callable[[Any, Any], torch.Tensor]
Losses = Loss | Mapping[Any, Loss] | None
# The name of an output or of a `forward` argument, as the user gave it. None for the only one.
Key = Hashable
Collate = Callable[[dict[str, Any]], tuple[Any, Any]]
OptimizerFactory = Callable[[Any], torch.optim.Optimizer]
ScheduleFactory = Callable[[torch.optim.Optimizer, Run], Any]

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Settings of the built-in step, with the values that turn them off.
_OF_OUR_STEP = {"accumulate": 1, "l1": 0, "l2": 0, "clip_norm": None}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """What to train on, and how each worker takes its local steps.

    Args:
        optimizer: Builds the local optimizer from a list of parameters, as
            `partial(torch.optim.Adam, lr=1e-3)` does. A dict of these by name or glob pattern
            builds several. The first match wins.
        features: A column, a list of columns (joined into one matrix), an `Input`, or a dict of
            these by `forward` argument.
        labels: A column or `Input`, or a dict of these by the model's output names.
        loss: `(output, labels) -> loss`, or a dict of losses with the keys of `labels`. Without
            it the model receives the labels and returns its own loss. Without `labels` it gets the
            output alone.
        loss_weights: A factor for each loss of a dict; 1 by default.
        feature_masks: Columns by `forward` argument, passed as boolean tensors.
        label_masks: A column, or columns by label name. Loss and metrics skip what is False.
        weight: A column of row weights for loss, metrics and the worker's share of a round.
        collate: `dict[column, values] -> (inputs, labels)`, called per batch on the workers.
        train_collate: Takes the place of `collate` for training batches, as for augmentation.
        batch_size: Rows per worker per batch.
        accumulate: Batches for each optimizer step, which equals that of one batch of all rows.
        drop_last: Leave out a worker's last rows of an epoch, if they do not fill a step.
        l1: Adds `l1 * sign(w)` to each trainable gradient.
        l2: Adds `l2 * w` to each trainable gradient.
        minimize: False maximises the loss.
        trainable: Parameter names or glob patterns. Default: those with `requires_grad`.
        parameter_groups: Optimizer settings by name or glob pattern, such as
            `{"encoder.*": {"lr": 1e-5}}`. The first match wins.
        schedule: `(optimizer, run) -> LRScheduler`, or a dict of these with `optimizer`'s keys.
        schedule_every: "iteration" or "epoch".
        shuffle: False keeps the input's order, row i going to worker i mod n. That loads slower.
        seed: Seeds the shuffle, the validation split and the workers' random generators.
        clip_norm: The largest norm of the whole gradient, penalties included.
        precision: None, or "bf16" or "fp16" for autocast. "fp16" also scales the loss.
        compile: Run training steps through `torch.compile`.
        ema: The decay, for each iteration, of a moving average of the trainable parameters. The
            average is scored, stored and returned, and training goes on from the raw weights.
        train_step: `(model, batch, optimizers) -> loss`, which runs forward, backward and the
            optimizers' steps. It may return a dict with "loss" and other scalars.
        validation_step: `(model, batch) -> dict`, called on the workers in eval mode. A value is
            one number a row, a scalar, or an `st.Mean`. Each key is reported, and may be the score.
            A row's number gets the row's weight, and a key replaces the metric of its name.
        sampler: Batches rows by group, by length or by class: a `GroupSampler`, a `LengthSampler`
            or a `BalancedSampler`.

    Example:
        >>> config = st.TrainingConfig(
        ...     optimizer=partial(torch.optim.SGD, lr=0.1),
        ...     loss=torch.nn.MSELoss(),
        ...     features=["x"],
        ...     labels="y",
        ... )
        >>> config.batch_size, replace(config, batch_size=256).batch_size
        (64, 256)
    """

    optimizer: OptimizerFactory | Mapping[str, OptimizerFactory]
    features: Sources
    labels: Sources | None = None
    loss: Losses = None
    loss_weights: Mapping[Any, float] | None = None
    feature_masks: Mapping[str, Source] | None = None
    label_masks: Sources | None = None
    weight: str | Input | None = None
    collate: Collate | None = None
    batch_size: int = 64
    l1: float = 0.0
    l2: float = 0.0
    minimize: bool = True
    trainable: str | Sequence[str] | None = None
    parameter_groups: Mapping[str, Mapping[str, Any]] | None = None
    schedule: ScheduleFactory | Mapping[str, ScheduleFactory] | None = None
    schedule_every: str = "iteration"
    shuffle: bool = True
    seed: int = 0
    clip_norm: float | None = None
    precision: str | None = None
    compile: bool = False
    ema: float | None = None
    accumulate: int = 1
    drop_last: bool = False
    train_collate: Collate | None = None
    train_step: Callable[[Any, Any, Any], Any] | None = None
    validation_step: Callable[[Any, Any], Mapping[str, Any]] | None = None
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        self._check_columns()
        self._check_sampler()
        self._check_losses()
        self._check_optimizer()
        self._check_schedule()
        checks.whole("batch_size", self.batch_size)
        checks.whole("accumulate", self.accumulate)
        checks.whole("seed", self.seed, -(2**63))
        checks.require(self.seed < 2**63, "seed", self.seed, "a 64-bit integer")
        checks.one_of("precision", self.precision, (None, *PRECISIONS))
        if self.ema is not None:
            is_decay = checks.is_finite(self.ema) and 0 <= self.ema < 1
            checks.require(is_decay, "ema", self.ema, "a decay of 0 or more and below 1, as 0.999")
        for name in ("minimize", "shuffle", "compile", "drop_last"):
            checks.flag(name, getattr(self, name))
        self._check_train_step()
        step = self.validation_step
        is_function = step is None or (callable(step) and not isinstance(step, type))
        checks.require(is_function, "validation_step", step, "a function (model, batch) -> dict")

    @classmethod
    def from_lightning(
        cls,
        module: torch.nn.Module,
        *,
        monitor: str | None = None,
        skip_hooks: Sequence[str] = (),
        **settings: Any,
    ) -> Self:
        """A config that uses a LightningModule's steps, `configure_optimizers` and `self.log`.

        Pass the same module to the trainer. Other hooks are not called, so a module is refused
        if it has one that could change what is trained or scored.

        A logged torchmetrics metric is computed over all workers. There may be one scheduler, with
        a frequency of 1; under manual optimization, give it as `schedule=`. `self.trainer` has the
        epoch, the step, the rank and the world size, and in `configure_optimizers` also
        `estimated_stepping_batches` and `max_epochs`.

        Args:
            monitor: What `validation_step` logs as the score "loss". By default "val_loss", or
                else what it returns.
            skip_hooks: The names of hooks that the fit can do without, such as one that prints.
            settings: The other fields, such as `features`, `labels` and `batch_size`.
        """
        return cls(**settings_of(module, monitor, skip_hooks, settings))

    def _check_columns(self) -> None:
        check_sources("features", self.features)
        for name in ("labels", "feature_masks", "label_masks"):
            if getattr(self, name) is not None:
                check_sources(name, getattr(self, name))
        is_named = not isinstance(self.feature_masks, Input)
        checks.require(is_named, "feature_masks", self.feature_masks, "{argument: st.Input(...)}")
        columns = self.weight.columns if isinstance(self.weight, Input) else (self.weight,)
        is_column = self.weight is None or (len(columns) == 1 and _is_names(columns))
        checks.require(is_column, "weight", self.weight, "one column's name")
        for name in ("collate", "train_collate"):
            function = getattr(self, name)
            is_function = function is None or callable(function)
            checks.require(is_function, name, function, "a function of a dict of columns")

    def _check_sampler(self) -> None:
        is_known = isinstance(self.sampler, GroupSampler | LengthSampler | BalancedSampler | None)
        wanted = "an st.GroupSampler, an st.LengthSampler or an st.BalancedSampler"
        checks.require(is_known, "sampler", self.sampler, wanted)
        if self.drop_last and isinstance(self.sampler, GroupSampler | LengthSampler):
            raise ConfigError(
                f"drop_last=True promises batches of one size, which {type(self.sampler).__name__} "
                "does not make. Remove drop_last."
            )

    def _check_losses(self) -> None:
        losses = by_head(self.loss)
        if self.loss is not None:
            usable = losses and all(
                callable(loss) and not isinstance(loss, type) for loss in losses.values()
            )
            wanted = "a function or an instance, such as torch.nn.CrossEntropyLoss()"
            checks.require(usable, "loss", self.loss, wanted)
        makes_labels = self.train_collate is not None and not self.labels
        if self.loss is not None and self.collate is None and not makes_labels:
            if not self.labels and (isinstance(self.loss, Mapping) or _takes_target(self.loss)):
                raise ConfigError(
                    "labels=None, but this loss compares the output with labels. Name their "
                    "column, which for an autoencoder is the same as the features'."
                )
            keys = set(self.labels) if isinstance(self.labels, Mapping) else {None}
            if isinstance(self.loss, Mapping) and keys != set(losses):
                raise ConfigError(
                    f"loss has the keys {list(losses)}, but labels={self.labels!r}. "
                    "Give both as dicts with the same keys: the model's output names."
                )
        heads = self.loss if isinstance(self.loss, Mapping) else {}
        is_dict = isinstance(self.loss_weights, Mapping | None)
        checks.require(is_dict, "loss_weights", self.loss_weights, "a dict by output name")
        for head, factor in (self.loss_weights or {}).items():
            checks.require(head in heads, "loss_weights", self.loss_weights, "keys of a loss dict")
            checks.not_negative(f"loss_weights[{head!r}]", factor)
        if isinstance(self.label_masks, Mapping):
            labelled = {*heads, *(self.labels if isinstance(self.labels, Mapping) else [])}
            known = set(self.label_masks) <= labelled
            checks.require(known, "label_masks", self.label_masks, "the keys of a labels dict")

    def _check_optimizer(self) -> None:
        wanted = "a function of the parameters, such as partial(torch.optim.Adam, lr=1e-3)"
        wanted += ", or a dict of these by glob pattern"
        checks.require(_is_functions(self.optimizer), "optimizer", self.optimizer, wanted)
        checks.not_negative("l1", self.l1)
        checks.not_negative("l2", self.l2)
        if self.clip_norm is not None:
            checks.positive("clip_norm", self.clip_norm)
        if self.trainable is not None:
            wanted = "parameter names or glob patterns, such as ['head.*']"
            checks.require(_is_names(self.trainable), "trainable", self.trainable, wanted)
        groups = self.parameter_groups
        by_pattern = groups is None or (
            isinstance(groups, Mapping)
            and all(isinstance(k, str) and isinstance(g, Mapping) for k, g in groups.items())
        )
        checks.require(by_pattern, "parameter_groups", groups, "{pattern: {setting: value}}")

    def _check_schedule(self) -> None:
        usable = self.schedule is None or _is_functions(self.schedule)
        checks.require(usable, "schedule", self.schedule, "(optimizer, run) -> LRScheduler")
        checks.one_of("schedule_every", self.schedule_every, ("iteration", "epoch"))
        patterns = list(self.optimizer) if isinstance(self.optimizer, Mapping) else []
        if isinstance(self.schedule, Mapping) and not self.schedule.keys() <= set(patterns):
            raise ConfigError(
                f"schedule has the keys {list(self.schedule)}, but optimizer has "
                f"{patterns or 'none'}. Use the keys of an optimizer dict, or give one schedule."
            )

    def _check_train_step(self) -> None:
        if self.train_step is None:
            return
        is_function = callable(self.train_step) and not isinstance(self.train_step, type)
        wanted = "a function (model, batch, optimizers) -> loss"
        checks.require(is_function, "train_step", self.train_step, wanted)
        if self.precision == "fp16":
            raise ConfigError(
                "precision='fp16' must scale the loss before backward, which train_step calls "
                "itself. Use precision='bf16', or autocast and a GradScaler within train_step."
            )
        for name, off in _OF_OUR_STEP.items():
            if getattr(self, name) != off:
                raise ConfigError(
                    f"{name}={getattr(self, name)} has no effect with train_step, which takes the "
                    f"whole step. Remove {name}, and do its work in train_step."
                )


def by_head(loss: Losses) -> Mapping[Key, Any]:
    """A single loss, or none, has the key None."""
    return loss if isinstance(loss, Mapping) else {None: loss}


def check_sources(name: str, sources: object) -> None:
    listed = list(sources.values()) if isinstance(sources, Mapping) else [sources]
    usable = listed and all(isinstance(source, Input) or _is_names(source) for source in listed)
    wanted = "a column's name, a list of names, an st.Input, or a dict of these"
    checks.require(usable, name, sources, wanted)


def _takes_target(loss: Any) -> bool:
    """Whether this is one of torch's own losses that compare with labels."""
    function = getattr(loss, "func", loss)
    known = (*vars(torch.nn).values(), *vars(torch.nn.functional).values())
    if not any(member is function or member is type(loss) for member in known):
        return False
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return code is not None and bool({"target", "targets"} & set(code.co_varnames))


def _is_functions(value: object) -> bool:
    """One function, or a dict of them by pattern."""
    if isinstance(value, Mapping):
        return _is_names(list(value)) and all(map(callable, value.values()))
    return callable(value)


def _is_names(value: object) -> bool:
    names = value if isinstance(value, list | tuple) else [value]
    return bool(names) and all(isinstance(name, str) and name for name in names)
