"""What a table's cells mean: one survey and one encoder, on Arrow batches and without Spark."""
