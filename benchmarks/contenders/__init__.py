"""The trainers that are compared. Each turns a ``Task`` into a ``Fit``."""

TIMEOUT = 600  # seconds; a peer that hangs must not hang the run
