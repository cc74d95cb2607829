"""The network for a table, its objectives, and how it trains. Nothing here needs pyspark."""
