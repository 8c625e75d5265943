"""Each kind of task is learnt, and the saved model gives the same predictions again."""

import pytest
import torch

from ambilm.errors import UserError
from ambilm.finetuning.predictor import Predictor
from ambilm.models.weights import initial_weights
from ambilm.runs.checkpoints import Checkpoint
from tests.corpora import make_tokenizer
from tests.finetuning import samples
from tests.finetuning.samples import lines, settings, tuned, write_task


def learn(model, task, folder, train=48, **changes):
    data = write_task(folder / "data", getattr(samples, task), train)
    result = tuned(model, settings(task, data, **changes), folder / "out")
    predictions, predictor = lines(folder / "out" / "predictions.jsonl"), Predictor(folder / "out")
    again = predictor.predict_file(data / "dev.jsonl")
    assert len(predictions) == result["items"] == 23
    assert again["predictions"] == predictions and again["metrics"] == result["best"]["metrics"]
    return result["metrics"], predictions, predictor, lines(data / "dev.jsonl")


@pytest.mark.parametrize(("objective", "attention"), [("nxtuni", "bidirectional"), ("bert", "causal")])
def test_classification_under_the_other_attention(barely_trained, tmp_path, objective, attention):
    metrics, predictions, predictor, dev = learn(
        barely_trained(objective), "classification", tmp_path, attention=attention
    )
    assert metrics["accuracy"] > 0.9
    for row, batched in zip(dev, predictions, strict=True):
        assert predictor.predict(row["text"])["probabilities"] == pytest.approx(
            batched["probabilities"], abs=1e-5
        )
    with pytest.raises(UserError, match="takes no options"):
        predictor.predict("a", options=["b", "c"])
    with pytest.raises(UserError, match="holds no fine-tuned model"):
        Predictor(barely_trained(objective))


def test_regression_in_the_datas_own_units(barely_trained, tmp_path):
    metrics, *_ = learn(barely_trained("nxtuni"), "regression", tmp_path)
    assert metrics["pearson"] > 0.95 and metrics["rmse"] < 80


def test_multiple_choice(barely_trained, tmp_path):
    metrics, predictions, predictor, dev = learn(barely_trained("xlnet"), "choice", tmp_path, epochs=4)
    assert metrics["accuracy"] > 0.9
    for row, batched in zip(dev, predictions, strict=True):
        alone = predictor.predict(row["article"], *row["questions"], options=row["options"][0])
        assert alone["probabilities"] == pytest.approx(batched["probabilities"], abs=1e-5)


def test_question_answering_across_windows_with_accents(barely_trained, tmp_path):
    metrics, predictions, _, dev = learn(barely_trained("bert"), "qa", tmp_path, max_length=24, epochs=5)
    assert metrics["exact_match"] > 0.9
    assert {line["prediction"] for line in predictions} >= {"", *samples.NAMES}
    for row, line in zip(dev, predictions, strict=True):
        assert row["data"][0]["paragraphs"][0]["context"].startswith(line["prediction"], line["start"])
    assert max(line["start"] or 0 for line in predictions) > 100  # far beyond the first window


@pytest.mark.parametrize(
    ("objective", "beams"),
    [
        ("nxtuni", 1),
        ("unilm", 2),
        pytest.param("bert", 1, marks=pytest.mark.slow),
        pytest.param("xlnet", 1, marks=pytest.mark.slow),
    ],
)
def test_seq2seq(barely_trained, tmp_path, objective, beams):
    metrics, *_ = learn(barely_trained(objective), "seq2seq", tmp_path, train=192, beams=beams, epochs=5)
    assert metrics["exact_match"] > 0.9


def test_a_trial_equals_transformers_bert_under_plain_adamw(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer, labels = make_tokenizer(), ["BIRD", "CAT", "DOG"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=301, num_labels=3, pad_token_id=None, **sizes)
    torch.manual_seed(0)
    stock = transformers.BertForSequenceClassification(config).eval()  # no dropout
    stock.save_pretrained(tmp_path / "bert")
    tokenizer.save(tmp_path / "bert")
    data = write_task(tmp_path / "data", samples.classification, train=10)
    changes = {"batch": 12, "micro_batch": 4, "epochs": 5, "warmup": 0.4, "seed": 3}
    tuned(tmp_path / "bert", settings("classification", data, **changes), tmp_path / "out")

    fresh = initial_weights(Checkpoint.open(tmp_path / "out" / "model").spec, seed=3)
    for layer, name in ((stock.bert.pooler.dense, "pooler"), (stock.classifier, "output")):
        layer.load_state_dict({part: fresh[f"heads.classifier.{name}.{part}"] for part in ("weight", "bias")})

    def logits(rows):
        vocabulary = tokenizer.vocabulary
        texts = ([vocabulary.cls, *tokenizer.encode(row["text"]), vocabulary.sep] for row in rows)
        return torch.cat([stock(torch.tensor([text])).logits for text in texts])

    groups = [
        {"params": [p for p in stock.parameters() if p.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer, train = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6), lines(data / "train.jsonl")
    for share in (1 / 2, 1, 1, 2 / 3, 1 / 3):
        optimizer.zero_grad()
        right = torch.tensor([labels.index(row["label"]) for row in train])
        torch.nn.functional.cross_entropy(logits(train), right).backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 5e-3 * share
        optimizer.step()
    ours = [list(line["probabilities"].values()) for line in lines(tmp_path / "out" / "predictions.jsonl")]
    expected = logits(lines(data / "dev.jsonl")).softmax(1)
    torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-5, rtol=0)
