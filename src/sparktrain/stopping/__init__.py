"""When a fit ends, and what it returns."""
