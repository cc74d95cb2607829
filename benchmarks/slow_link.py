"""The 10-million-parameter model over a slow link: sparktrain on Spark executors against DDP.

The driver and both workers each sit in a network namespace, joined by links that tc's token bucket
limits. Both contenders exchange float32. Needs root.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import sparktrain as st
from benchmarks import WORKERS, fashion, loops, network, output, processes, standalone, workloads
from benchmarks.contenders import TIMEOUT, bare, ours
from benchmarks.memory import MIB
from benchmarks.network import Host
from benchmarks.session import session
from benchmarks.task import Fit, Task


def run_ddp(task: Task, hosts: list[Host]) -> Fit:
    """DDP's loop, as TorchDistributor runs it; the launcher has no bearing on the rate."""
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(hosts)) as threads:

        def run_rank(rank: int) -> Fit:
            store = Path(directory) / "store"
            loop = partial(loops.ddp, task)
            member = partial(bare.as_rank, loop, rank, len(hosts), store, network.INTERFACE)
            return processes.call(member, timeout=TIMEOUT, prefix=hosts[rank].prefix)

        first, *_ = threads.map(run_rank, range(len(hosts)))
    return first


def run_sparktrain(task: Task, driver: Host, workers: list[Host], steps: int | None) -> Fit:
    with standalone.cluster(driver, workers) as master:
        program = partial(_drive, task, master, driver.address, steps)
        return processes.call(program, timeout=TIMEOUT, prefix=driver.prefix)


def _drive(task: Task, master: str, address: str, steps: int | None) -> Fit:
    os.environ["SPARK_LOCAL_HOSTNAME"] = address
    with session(master, address) as spark:
        standalone.wait_for_executors(spark, WORKERS)
        return ours.fit(spark, task, st.UpdatesStrategy(local_steps=steps) if steps else None)


def summarise(fit: Fit) -> dict[str, float]:
    assert fit.rows_per_second is not None
    assert fit.bytes_exchanged is not None
    return {
        "rows_per_epoch": fit.epochs[0].rows,
        "local_steps": fit.local_steps or 1,
        "rows_per_second": fit.rows_per_second,
        "bytes_per_row": fit.bytes_exchanged / fit.epochs[-1].rows,
    }


def render(results: dict[str, dict[str, float]], megabits: int) -> str:
    header = ["Contender", "Rows an epoch", "Steps a round", "Rows/s after epoch 1"]
    rows = [
        [
            name,
            f"{result['rows_per_epoch']:,}",
            f"{result['local_steps']}",
            f"{result['rows_per_second']:,.0f}",
            f"{1000 * result['bytes_per_row'] / MIB:,.1f}",
        ]
        for name, result in results.items()
    ]
    ratio = results["sparktrain"]["rows_per_second"] / results["DDP"]["rows_per_second"]
    return (
        output.table([*header, "MiB exchanged per worker per 1,000 rows"], rows)
        + f"\nAt {megabits:,} Mbit/s, sparktrain trains {ratio:.1f} times DDP's rows a second.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--megabits", type=int, default=1000, help="each link's rate, per second and direction")
    add("--rows", type=int, default=fashion.TRAIN_ROWS, help="sparktrain's rows an epoch")
    add(
        "--ddp-rows",
        type=int,
        default=3_072,
        help="DDP's rows an epoch; each of its steps costs the same, so a few give its rate",
    )
    add("--local-steps", type=int, help="in place of the default strategy")
    args = parser.parse_args()
    processes.exit_on_sigterm()

    def task(rows: int) -> Task:
        return replace(workloads.build("wide", rows=rows), epochs=2)

    with network.switched_hosts(1 + WORKERS, args.megabits) as (driver, *workers):
        results = {
            "DDP": summarise(run_ddp(task(args.ddp_rows), workers)),
            "sparktrain": summarise(
                run_sparktrain(task(args.rows), driver, workers, args.local_steps)
            ),
        }
    figures = {"megabits": args.megabits, "results": results}
    output.publish("slow_link", render(results, args.megabits), figures)


if __name__ == "__main__":
    main()
