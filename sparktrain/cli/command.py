"""Running a job so that a user's mistake is one line, with no trace."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparktrain.cli.failures import explained
from sparktrain.cli.reading import FORMATS
from sparktrain.core.errors import SparkTrainError
from sparktrain.tabular.columns.formats import DATE_ORDERS

Job = Callable[[SparkSession, argparse.Namespace], None]

_LONGEST_LINE = 1200
# PySpark logs a failed query's whole trace to these.
_TRACE_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")


class Parser(argparse.ArgumentParser):
    """The options that both jobs have, and the session and error handling around a job."""

    def __init__(self, doc: str) -> None:
        super().__init__(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
        group = self.add_argument_group("input")
        marks = group.add_mutually_exclusive_group()
        add = group.add_argument
        add("--input", required=True, metavar="PATH_OR_TABLE", help="files, or a catalog table")
        add("--format", choices=FORMATS, help="default: by extension, else a table, else parquet")
        add(
            "--read-option",
            type=_key_and_value,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="for Spark's reader, such as sep=';' or encoding=iso-8859-1; may be repeated",
        )
        add("--date-order", choices=DATE_ORDERS, help="for dates such as 01/02/2024")
        for mark, example in {"comma": "1.234,5", "point": "1,234.5"}.items():
            marks.add_argument(
                f"--decimal-{mark}",
                dest="decimal_mark",
                action="store_const",
                const=mark,
                help=f"numbers are written as {example}",
            )
        add(
            "--missing-values",
            nargs="+",
            action="extend",
            default=[],
            metavar="CELL",
            help="cells that mean a missing value in every column, such as - or -999",
        )
        self.add_argument("--verbose", action="store_true", help="show Spark's log, and traces")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)}. See --help.\n")

    def run(self, job: Job, argv: Sequence[str] | None) -> int:
        """The exit status."""
        options = self.parse_args(argv)
        if sys.prefix != sys.base_prefix:
            # Local executors start the path's python3, and a console script activates no venv.
            folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
            os.environ["PATH"] = os.pathsep.join(folders)
        is_ours = SparkSession.getActiveSession() is None
        builder = SparkSession.builder.appName(self.prog)
        if is_ours and not options.verbose:
            builder = builder.config("spark.log.level", "OFF")
            # It only serves those traces, and costs calls to the JVM for every expression.
            builder = builder.config("spark.python.sql.dataFrameDebugging.enabled", "false")
            for name in _TRACE_LOGGERS:
                logging.getLogger(name).disabled = True
        spark = builder.getOrCreate()
        try:
            job(spark, options)
        except (SparkTrainError, PySparkException, Py4JJavaError) as error:
            if options.verbose:
                raise
            print(f"{self.prog}: error: {_one_line(explained(error))}", file=sys.stderr)
            return 1
        finally:
            if is_ours:
                spark.stop()
        return 0


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _one_line(text: str) -> str:
    line = "".join(letter if letter.isprintable() else " " for letter in text.strip())
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."
