"""The stock listeners."""
