"""Training on a table with no code: what spark-jobs/train_table.py and predict_table.py run."""
