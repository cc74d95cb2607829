"""The `sparktrain` logger, which is visible without any set-up."""

import logging
import sys

log = logging.getLogger("sparktrain")


class _UntilConfigured(logging.Handler):
    """Prints to stderr, and steps aside once the program has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(log.handlers) > 1:
            return
        # Imported here because executors need not have tqdm. It keeps a live bar intact.
        from tqdm import tqdm

        level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
        tqdm.write(f"sparktrain: {level}{self.format(record)}", file=sys.stderr)


log.addHandler(_UntilConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
