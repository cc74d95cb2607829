"""Preparing DataFrames, and the two engines."""
