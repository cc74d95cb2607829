"""Benchmarks of sparktrain and its peers. Run each from the repository root, on Linux:

python -m benchmarks.speed       training time against other trainers
python -m benchmarks.plot        a picture of the last speed run
python -m benchmarks.overhead    fixed cost of a fit and of a round, and how it grows
python -m benchmarks.workers     the steps' share of an epoch, start and recovery, as workers grow
python -m benchmarks.loading     a fit of one round and evaluate, against Spark's shuffle and scan
python -m benchmarks.autoscaling a fit under dynamic allocation, against a static cluster
python -m benchmarks.scale       time and memory as a table grows
python -m benchmarks.prefetch    the wait for batches when collate decodes images
python -m benchmarks.footprint   the driver's and a worker's memory, in sizes of the model
python -m benchmarks.embeddings  a large sparse table against DDP
python -m benchmarks.rare_ids    how that table's rare ids learn, as workers are added
python -m benchmarks.recommender the top ten on MovieLens, against MLlib's ALS
python -m benchmarks.accuracy    Fashion-MNIST to early stopping, against the published score
python -m benchmarks.inference   transform and predict against predict_batch_udf
python -m benchmarks.strategies  the default strategy against DDP, as workers are added
python -m benchmarks.tabular     the tabular estimators against XGBoost, on real tables
python -m benchmarks.tuning      a grid by tune, by plain fits and by TrainValidationSplit
python -m benchmarks.pruners     what each of Optuna's pruners saves and loses
python -m benchmarks.language_model  a LoRA adapter, against transformers' Trainer
python -m benchmarks.gpu         training time on one or two GPUs, against DDP
python -m benchmarks.slow_link   a large model over a rate-limited link (needs root)
python -m benchmarks.chart       one picture of all workloads beside their peers
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "build" / "bench"
WORKERS = 2
