"""Benchmarks of sparktrain and its peers. README.md here says what each one measures."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "build" / "bench"
WORKERS = 2
