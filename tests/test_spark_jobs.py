"""The example jobs learn, on small tables of their own making."""

import importlib.util
from functools import partial
from pathlib import Path

import pytest
import torch
from pyspark.sql import functions as F
from sklearn.metrics import mean_pinball_loss

import sparktrain as st

pytestmark = [pytest.mark.spark, pytest.mark.long]


def job(name):
    """Outside sys.modules, so that its classes travel by value, as those of `__main__` do."""
    path = Path(__file__).parents[1] / "spark-jobs" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_click_through_scores_several_times_within_its_one_epoch(spark):
    clicks = job("click_through")
    result = clicks.train(clicks.made_up_log(spark, 30_000), workers=2)
    assert len(result.scores) >= 3
    assert {score.epoch for score in result.scores} == {0}
    # The bid alone gives about 0.62.
    assert result.best_score > 0.75


def test_a_forecasts_intervals_hold_on_later_days(spark, tmp_path):
    births = job("forecast")
    days = births.read_days(spark)
    model = births.train(days)
    found = births.forecast(model, days)
    scores, rows = births.scores(found), found.toPandas()
    assert len(rows) == 51 * 366
    covered = rows.births.between(rows.low, rows.high).mean()
    losses = [mean_pinball_loss(rows.births, rows[n], alpha=a) for n, a in births.LEVELS.items()]
    assert scores["coverage of the 80% interval"] == pytest.approx(covered)
    assert scores["pinball loss"] == pytest.approx(sum(losses) / 3)
    # All states share a day's error, so a year is a small sample.
    assert 0.75 < covered < 0.85
    assert scores["mean absolute error"] < 0.95 * scores["that of the weekday's mean"]
    births.plot(model, days, tmp_path)
    assert len(list(tmp_path.glob("*.png"))) == 2
    days.unpersist()


def test_two_towers_recommend_unseen_movies_and_grow_for_new_ones(spark, tmp_path):
    towers = job("two_towers")
    ratings = towers.read_ratings(spark.newSession(), None)
    ratings = ratings.withColumn("movieId", F.concat(F.lit("m"), "movieId"))
    first = towers.train(ratings.where("int(userId) <= 150"), tmp_path / "first", epochs=2)
    today = ratings.where("int(userId) <= 200")
    second = towers.train(today, tmp_path / "second", tmp_path / "first", epochs=1)
    known, grown = (result.best_model.ids.to_arrow() for result in (first, second))
    assert len(grown) > len(known) and grown[: len(known)] == known
    # Ten movies at random give about 0.003.
    assert second.best_score > 0.04

    table = str(tmp_path / "top_ten")
    spark.range(1).write.parquet(table)  # As an earlier run leaves it.
    towers.write_top_ten(second.best_model, today, table)
    top_ten = dict(spark.read.parquet(table).collect())
    seen = dict(today.groupBy("userId").agg(F.collect_list("movieId")).collect())
    assert top_ten.keys() == seen.keys()
    rated = set().union(*seen.values())
    assert all(len(rated.intersection(top_ten[user]) - set(seen[user])) == 10 for user in seen)


def test_sequences_learn_both_heads(spark):
    sequences = job("sequences")
    _, scores = sequences.train(sequences.made_up_events(spark, 1000), epochs=5, workers=2)
    # The current page alone leaves three equal choices.
    assert scores["next_page/accuracy"] > 0.7
    assert scores["log_wait/r2"] > 0.8


def test_a_fine_tuned_encoder_loads_with_transformers_alone(spark, tmp_path):
    import transformers

    text = job("fine_tune_text")
    start = tmp_path / "start"
    tuned = tmp_path / "tuned"
    phrases = [*text.THINGS, *text.OPENINGS, *text.VERDICTS[0], *text.VERDICTS[1], "the was"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(phrases).split()))]
    start.mkdir()
    (start / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    settings = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    transformers.BertModel(settings).save_pretrained(start)

    reviews = text.made_up_reviews(spark, 1500)
    result = text.fine_tune(reviews, str(start), tuned, epochs=2, rate=1e-2, workers=1)

    assert result.best_score > 0.9
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tuned)
    inputs = tokenizer(["the meal was awful", "the film was superb"], return_tensors="pt")
    assert model(**inputs).logits.argmax(dim=1).tolist() == [0, 1]


def tiny_gpt2(folder, texts):
    """With random weights, and a token for each word."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["<end>"]))
    # As GPT-2's own. Older versions would add token_type_ids, which the model embeds too.
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "initializer_range": 0.3}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    settings = transformers.GPT2Config(vocab_size=len(tokenizer), **sizes, **ends)
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(settings).save_pretrained(folder)


def test_a_lora_adapter_loads_with_peft_and_has_the_reported_perplexity(spark, tmp_path):
    import peft

    lm = job("fine_tune_lm")
    base = str(tmp_path / "base")
    held_out = lm.made_up_orders(spark, 21, seed=1)
    texts = [row.text for row in held_out.collect()]
    tiny_gpt2(base, [*texts, *lm.GOODS, *lm.CITIES])
    result = lm.fine_tune(lm.made_up_orders(spark, 320), held_out, base, rate=0.03, workers=2)
    lm.save_adapter(result, base, tmp_path / "adapter")

    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokenizer = lm.load_tokenizer(base)

    @torch.no_grad()
    def perplexity():
        losses = []
        for text in texts:
            tokens = torch.tensor(tokenizer(text + tokenizer.eos_token).input_ids)
            prompt = len(tokenizer(text.partition(lm.MARKER)[0] + lm.MARKER).input_ids)
            logits = model(input_ids=tokens[None]).logits[0, prompt - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, tokens[prompt:], reduction="none")
        return torch.stack(losses).mean().exp().item()

    assert result.best_score == pytest.approx(perplexity(), rel=1e-4)
    with model.disable_adapter():
        assert result.best_score < perplexity() / 2

    tokenizer.padding_side = "left"

    def tokenize(columns):
        return tokenizer(columns["text"], padding=True, return_tensors="pt"), None

    def complete(model, **inputs):
        tokens = model.generate(**inputs, max_new_tokens=3)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    options = {"collate": tokenize, "forward": complete, "output_type": "string"}
    build = partial(lm.build_model, base)
    prompts = held_out.limit(3).selectExpr("substring_index(text, '.', 1) AS text")
    for row in st.predict(
        build, prompts, features="text", weights=result.best_weights, **options
    ).collect():
        assert [row.prediction] == complete(model, **tokenize({"text": [row.text]})[0])


def test_flight_delays_learn_from_a_sample(spark):
    demo = job("flight_delays")
    session = spark.newSession()
    flights = demo.prepare(session, rows=20_000)
    try:
        _, auc = demo.train_network(flights, epochs=3, workers=2)
    finally:
        session.catalog.clearCache()
    assert auc > 0.65
