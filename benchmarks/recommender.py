"""The top ten of spark-jobs/two_towers.py on MovieLens, beside MLlib's ALS with tuned settings."""

import argparse
import importlib.util
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml.recommendation import ALS
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from benchmarks import ROOT, WORKERS, output
from benchmarks.session import local_session

# The best penalty rises with alpha, so the implicit grid follows that ridge.
GRIDS = {
    "implicit": [
        {"implicitPrefs": True, "rank": rank, "regParam": penalty, "alpha": alpha}
        for rank, (penalty, alpha) in product((32, 64), ((0.03, 0.1), (0.1, 0.2), (0.2, 0.5)))
    ],
    "explicit": [
        {"rank": rank, "regParam": penalty} for rank, penalty in product((8, 32), (0.05, 0.2))
    ],
}
LIKED = 4


def split(ratings: DataFrame) -> tuple[DataFrame, DataFrame]:
    """The older ratings and each user's newest tenth, by the job's own rule."""
    user = Window.partitionBy("userId")
    in_time = user.orderBy(F.desc("timestamp"), F.xxhash64("userId", "movieId").desc())
    is_new = F.row_number().over(in_time) <= F.count("*").over(user) / 10
    marked = ratings.withColumn("is_new", is_new).coalesce(WORKERS).localCheckpoint()
    return marked.where("NOT is_new").drop("is_new"), marked.where("is_new").drop("is_new")


class Judge:
    """Scores every contender alike: on all users, among all movies that a user has not rated."""

    def __init__(self, known: DataFrame, held_out: DataFrame) -> None:
        before, after = (as_numbers(rows).toPandas() for rows in (known, held_out))
        self.users = pd.Index(before.userId.unique())
        self.movies = pd.Index(pd.concat([before, after]).movieId.unique())
        self.seen, self.later = (self._matrix(rows) for rows in (before, after))

    def _matrix(self, rows: pd.DataFrame) -> np.ndarray:
        matrix = np.zeros((len(self.users), len(self.movies)))
        at = self.users.get_indexer(rows.userId), self.movies.get_indexer(rows.movieId)
        matrix[at] = rows.rating
        return matrix

    def ndcg(self, scores: np.ndarray, least_rating: float = 0.5) -> np.ndarray:
        """Of each user who has a later rating of at least so many stars."""
        relevant = self.later >= least_rating
        unseen = np.where((self.seen > 0) | np.isnan(scores), -1e9, scores)
        relevant, unseen = relevant[relevant.any(axis=1)], unseen[relevant.any(axis=1)]
        hits = np.take_along_axis(relevant, np.argpartition(-unseen, range(10))[:, :10], axis=1)
        discounts = 1 / np.log2(np.arange(2, 12))
        return hits @ discounts / discounts.cumsum()[relevant.sum(axis=1).clip(max=10) - 1]

    def popularity(self) -> np.ndarray:
        return np.broadcast_to((self.seen > 0).sum(axis=0), self.seen.shape)

    def of_als(self, rows: DataFrame, settings: dict[str, Any]) -> np.ndarray:
        als = ALS(userCol="userId", itemCol="movieId", seed=0, **settings).setNumBlocks(WORKERS)
        model = als.fit(as_numbers(rows))

        def vectors(factors: DataFrame, ids: pd.Index) -> np.ndarray:
            found = factors.toPandas()
            return pd.DataFrame(np.stack(found.features), found.id).reindex(ids).to_numpy()

        return vectors(model.userFactors, self.users) @ vectors(model.itemFactors, self.movies).T

    def of_lists(self, top_ten: DataFrame) -> np.ndarray:
        places = top_ten.select("userId", F.posexplode("movieIds").alias("place", "movieId"))
        return self._matrix(as_numbers(places.withColumn("rating", 10 - F.col("place"))).toPandas())


def as_numbers(rows: DataFrame) -> DataFrame:
    return rows.selectExpr("int(userId) AS userId", "int(movieId) AS movieId", "rating")


def load_job() -> Any:
    """Outside sys.modules, so that its classes travel by value, as those of a script do."""
    spec = importlib.util.spec_from_file_location("job", ROOT / "spark-jobs" / "two_towers.py")
    job = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(job)
    return job


def compare(contenders: list[str]) -> tuple[str, dict[str, Any]]:
    job = load_job()
    with local_session() as spark, tempfile.TemporaryDirectory() as directory:
        known, test = split(job.read_ratings(spark, None))
        training, validation = split(known)
        judge, chooser = Judge(known, test), Judge(training, validation)
        rows: list[list[str]] = []
        runs: dict[str, Any] = {}

        def test_on(name: str, validated: float, scores: np.ndarray) -> None:
            by_user = [judge.ndcg(scores), judge.ndcg(scores, LIKED)]
            runs[name] = [values.tolist() for values in by_user]
            means = (f"{v.mean():.4f} ± {v.std() / len(v) ** 0.5:.4f}" for v in by_user)
            rows.append([name, f"{validated:.4f}", *means])
            print(*rows[-1], file=sys.stderr, flush=True)

        test_on("Most rated", chooser.ndcg(chooser.popularity()).mean(), judge.popularity())
        if "two_towers" in contenders:
            result = job.train(known, Path(directory))
            top_ten = job.recommend(result.best_model, known)
            test_on("two_towers.py", result.best_score, judge.of_lists(top_ten))
        for kind in (kind for kind in GRIDS if kind in contenders):
            tried = runs[f"{kind} grid"] = []
            for settings in GRIDS[kind]:
                tried.append((chooser.ndcg(chooser.of_als(training, settings)).mean(), settings))
                print(*tried[-1], file=sys.stderr, flush=True)
            score, best = max(tried, key=lambda pair: pair[0])
            shown = ", ".join(f"{k} {v}" for k, v in best.items() if k != "implicitPrefs")
            test_on(f"ALS, {kind}: {shown}", score, judge.of_als(known, best))
    header = ["Contender", "Validation", "Test NDCG@10", f"Of {LIKED} stars or more"]
    return output.table(header, rows), runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everyone = ["two_towers", *GRIDS]
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    report, runs = compare(parser.parse_args().contenders)
    output.publish("recommender", report, {"runs": runs})


if __name__ == "__main__":
    main()
