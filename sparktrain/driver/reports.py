"""Reading the workers' reports of a round: adding them up, and checking that they agree."""

import math
from collections.abc import Collection, Sequence
from functools import reduce

from sparktrain.core import checks
from sparktrain.core.errors import DataError, TrainingError
from sparktrain.core.log import log
from sparktrain.driver.state import RoundTotals, Timings
from sparktrain.model.loss.scalars import ScalarMeans
from sparktrain.worker.relay import WarningLog
from sparktrain.worker.spec import RoundSpec, WorkerReport

# Different processors round an optimizer's step differently.
_TOLERANCE = 1e-4


def add_up(
    reports: Sequence[WorkerReport], seconds: float, metrics: Collection[str]
) -> RoundTotals:
    """`seconds` is the round's length on the driver's clock. The names in `metrics` are taken."""
    steps = [step for report in reports for step in report.steps]
    weight = sum(step.weight for step in steps)
    # Shares, not a sum to divide, which could overflow where the workers saw nothing wrong.
    loss = sum(step.loss * (step.weight / weight) for step in steps) if weight else 0.0
    is_discarded = not all(report.valid for report in reports)
    # The last worker to arrive waits for nobody, so its time is that of the exchange itself.
    exchange = min(report.exchange_seconds for report in reports)
    scalars = reduce(ScalarMeans.merge, (r.scalars for r in reports), ScalarMeans()).compute()
    return RoundTotals(
        loss=math.nan if is_discarded and math.isfinite(loss) else loss,
        weight=weight,
        examples=sum(step.rows for step in steps),
        bytes_exchanged=sum(report.bytes_sent for report in reports),
        timings=[_timings(report, exchange, seconds) for report in reports],
        scalars={f"train_{name}" if name in metrics else name: v for name, v in scalars.items()},
        learning_rates=reports[0].learning_rates,
    )


def _timings(report: WorkerReport, exchange: float, seconds: float) -> Timings:
    data = sum(step.data_seconds for step in report.steps)
    compute = sum(step.compute_seconds for step in report.steps)
    return {
        "data": data,
        "compute": compute,
        "exchange": exchange,
        "waiting": max(0.0, seconds - data - compute - exchange),
        "scoring": 0.0,
    }


class RoundChecks:
    """What the driver checks after each round, so that nothing is wrong in silence.

    It also logs each of the workers' warnings once, and their GPUs.
    """

    def __init__(self) -> None:
        self.warnings = WarningLog()
        self._devices = ""
        self._epoch_is_weightless = False

    def check(self, spec: RoundSpec, reports: Sequence[WorkerReport]) -> None:
        self.warnings.add(text for report in reports for text in report.warnings)
        if not self._devices and any(report.device for report in reports):
            self._devices = ", ".join(f"{r.worker} on {r.device or 'the CPU'}" for r in reports)
            log.info("workers: %s", self._devices)
        _check_replicas_are_equal(spec, reports)
        weightless = all(step.weight == 0 for report in reports for step in report.steps)
        from_the_start = spec.steps.start == 0 or self._epoch_is_weightless
        self._epoch_is_weightless = weightless and from_the_start
        # Later epochs may differ by chance, where collate draws the labels that count.
        if self._epoch_is_weightless and spec.ends_epoch and spec.epoch == 0:
            raise DataError(
                "no training row counted in a whole epoch: in a ranking, no group has two rows "
                "whose labels differ, so check groupCol or the sampler's column. Otherwise every "
                "row's weight is zero, or every label is masked or ignored: check weight=, "
                "label_masks= and the loss's ignore_index."
            )


def _check_replicas_are_equal(spec: RoundSpec, reports: Sequence[WorkerReport]) -> None:
    first = reports[0].checksums
    for report in reports[1:]:
        other = report.checksums
        if names := [n for n in first | other if not _close(first.get(n), other.get(n))]:
            raise TrainingError(
                f"workers {reports[0].worker} and {report.worker} began round {spec.round} with "
                f"different values of {checks.some_of(names)}. The optimizer's step after an "
                "exchange must be the same on every worker: draw its random numbers from torch's "
                "default generator, and keep it free of anything that only one worker knows."
            )


def _close(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=_TOLERANCE) or math.isnan(first) & math.isnan(second)
