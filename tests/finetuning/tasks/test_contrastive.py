"""Contrastive tuning: its gradient in every layout, its negatives, and its export."""

import random

import numpy as np
import pytest
import torch

import ambilm
from ambilm.distributed.world import join
from ambilm.finetuning.catalogue import TASKS
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.preflight import resolve_finetune
from ambilm.finetuning.reading.reader import ItemReader
from ambilm.finetuning.tasks.contrastive import Texts, loss_and_gradient
from ambilm.finetuning.trainer import Trainer
from ambilm.runs.stored_model import open_model
from ambilm.runs.tensor_store import read_tensors
from tests.corpora import WORDS
from tests.distributed.ranks import run_ranks
from tests.finetuning.samples import among, lines, settings, tuned, write

TOPICS = ["cat", "dog", "bird", "river", "garden", "Zoë", "Søren"]


def write_pairs(folder, count, negatives=False):
    rng = random.Random(0)

    def row(index):
        topic, other = TOPICS[index % 7], TOPICS[(index + 1) % 7]
        pair = {"anchor": among(rng, topic, 1 + index % 2), "positive": among(rng, topic, 2)}
        return pair | ({"negative": among(rng, other, 3)} if negatives else {})

    write(folder / "train.jsonl", [row(index) for index in range(count)])
    write(folder / "dev.jsonl", [row(index) for index in range(7)])
    return folder


def first_step(model, config, out):
    """One step on all the items. Adam's first moment is then a tenth of the clipped gradient."""
    resolved, world = resolve_finetune(open_model(model), config, Folder(out, TASKS["contrastive"])), join()
    [trial] = config.trials()
    reading = resolved.readings[trial.attention]
    trainer = Trainer(resolved, reading, resolved.start.weights(), trial.batch, world, torch.float32)
    tally = trainer._restore(trial)[1]
    examples = [
        reading.task.example(row, trial.attention)
        for row in trainer.rows[trainer.engine.lanes.start : trainer.engine.lanes.stop]
    ]
    loss, norm = trainer.step(np.arange(len(trainer.rows)), examples, 0, 1e-3)
    moments = read_tensors(trainer._save(out / "step", trial, 1, tally, optimizer=True), "optimizer.")
    return loss, {name: 10 * max(norm, 1) * moments[name] for name in moments if "exp_avg." in f"{name}."}


def in_the_library(folder):
    from sentence_transformers import SentenceTransformer  # not above, or every rank would import it

    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def reference(barely_trained, tmp_path_factory):
    """The library's loss on the export, differentiated in one piece, with the gradient under our names."""
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    folder = write_pairs(tmp_path_factory.mktemp("pairs"), 7, negatives=True)
    exported = ambilm.export(barely_trained("bert"), folder / "hf").path
    model, rows = in_the_library(exported).eval(), lines(folder / "train.jsonl")
    columns = [model.preprocess([row[key] for row in rows]) for key in rows[0]]
    (loss := MultipleNegativesRankingLoss(model)(columns, None)).backward()
    for parameter in (backbone := model[0].auto_model).parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    backbone.save_pretrained(exported)
    return folder, loss.item(), dict(open_model(exported).weights())


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {"micro_batch": 2}),
        (2, {}),
        (
            2,
            {"batch": 16, "micro_batch": 3, "parallel": {"zero": 3, "recompute": True}},
        ),  # one rank has no row
        (2, {"parallel": {"tensor": 2}}),
        (4, {"micro_batch": 2, "parallel": {"pipeline": 2}}),
    ],
)
def test_the_gradient_is_sentence_transformers_in_every_layout(
    barely_trained, reference, tmp_path, ranks, changes
):
    data, loss, gradients = reference
    config = settings("contrastive", data, **{"batch": 7} | changes)
    found, moments = run_ranks(ranks, first_step, barely_trained("bert"), config, tmp_path / "out")[0]
    assert found == pytest.approx(loss, abs=1e-4) and len(moments) > 20
    for name, moment in moments.items():
        expected = gradients[name.replace("exp_avg", "").strip(".")]
        torch.testing.assert_close(moment, expected, atol=1e-4, rtol=1e-3, msg=lambda m, n=name: f"{n}: {m}")


def both_passes(model, config, out):
    from ambilm.models.heads.kinds.embedding import Embedding

    seen, forward = [], Embedding.forward
    Embedding.forward = lambda *given: seen.append(forward(*given)) or seen[-1]
    first_step(model, config, out)
    return [each.detach().numpy() for each in seen]


def test_both_passes_draw_the_same_dropout(barely_trained, reference, tmp_path):
    def passes(dropout):
        config = settings("contrastive", reference[0], batch=7, micro_batch=4, dropout=dropout)
        return run_ranks(1, both_passes, barely_trained("bert"), config, tmp_path / str(dropout))[0]

    found = passes(0.3)
    np.testing.assert_allclose(np.concatenate(found[:2]), np.concatenate(found[2:]), atol=1e-6)
    assert len(found) == 4 and np.abs(found[0] - passes(0)[0]).max() > 0.1


def test_no_match_of_a_text_counts_against_it():
    """The first anchor has two matches, and shares one with the third. So only `y` is ever wrong for it."""
    vectors = dict(zip("abwxy", np.random.default_rng(0).normal(size=(5, 4)).astype("f4"), strict=True))
    pairs = ["aw", "ax", "bxy"]
    rows = [Texts([np.array([ord(letter)]) for letter in pair]) for pair in pairs]

    def term(anchor, *candidates):
        cosines = [
            np.dot(*(vectors[k] / np.linalg.norm(vectors[k]) for k in (anchor, c))) for c in candidates
        ]
        return np.log(np.exp(2 * np.array(cosines)).sum()) - 2 * cosines[0]

    loss, _ = loss_and_gradient(rows, np.array([vectors[letter] for letter in "".join(pairs)]), 2)
    assert loss == pytest.approx(np.mean([term(*"awy"), term(*"axy"), term(*"bxwy")]), abs=1e-5)


@pytest.mark.parametrize(
    ("objective", "attention", "pooling"), [("nxtuni", "causal", "last"), ("mskbi", "bidirectional", None)]
)
def test_it_is_learnt_and_the_library_loads_the_export(
    barely_trained, tmp_path, objective, attention, pooling
):
    data = write_pairs(tmp_path / "data", 112)
    config = settings("contrastive", data, attention=attention, pooling=pooling, epochs=4, max_length=24)
    result = tuned(barely_trained(objective), config, tmp_path / "out")
    assert result["metrics"]["mrr"] > 0.8
    assert result["baselines"]["mrr"]["value"] == pytest.approx(np.mean(1 / np.arange(1, 8)))

    for _ in range(2):  # the second replaces the first
        exported = ambilm.export(tmp_path / "out", tmp_path / "hf", overwrite=True)
    model, dev = in_the_library(exported.path), lines(data / "dev.jsonl")
    assert model[1].pooling_mode == {"last": "lasttoken", None: "mean"}[pooling] and not exported.left_out
    texts = [*(row[key] for key in ("anchor", "positive") for row in dev), " ".join(WORDS * 3)]
    expected = model.encode(texts)
    for ours in (tmp_path / "out", exported.path):
        np.testing.assert_allclose(ambilm.embed(ours, texts), expected, atol=1e-4)
    cosines = expected[:7] @ expected[7:14].T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1).tolist()
    assert [line["prediction"] for line in lines(tmp_path / "out/predictions.jsonl")] == ranks
    alone = ambilm.Predictor(tmp_path / "out").predict(texts[0], texts[8])
    assert alone == {"prediction": pytest.approx(cosines[0, 1], abs=1e-4)}


@pytest.mark.parametrize("grade", ["score", "similarity_score", "labels"])
def test_scored_pairs_are_not_taken_for_matches(tmp_path, grade):
    file = str(write(tmp_path / "sts.jsonl", [{"sentence1": "a", "sentence2": "b", grade: 0.2}]))
    with pytest.raises(ambilm.UserError, match=f"line 1: it has a '{grade}', but every pair would be learnt"):
        ItemReader("contrastive").read(file)
    assert ItemReader("contrastive", ("sentence2", "sentence1")).read(file)[0].texts == ("b", "a")
    with pytest.raises(ambilm.UserError, match="--batch must be above 1"):
        settings("contrastive", file, batch=1)
    with pytest.raises(ambilm.UserError, match="pooling is for contrastive"):
        settings("tagging", file, pooling="last")
