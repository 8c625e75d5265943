"""Gaps of several tokens, scored and written, against dense passes."""

import numpy as np
import pytest
import torch
import transformers

import ambilm
from ambilm.evaluation.builtin.infill import draw_gaps
from ambilm.evaluation.texts import Text
from tests.corpora import make_corpus
from tests.evaluation.references import END, dense, encode, masked, tokenizer
from tests.records.samples import unpack
from tests.training.runs import small, tensors, trained

SIZE = tokenizer().vocabulary.size
ORDINARY = np.setdiff1d(np.arange(SIZE), tokenizer().vocabulary.special)
PRE, SUF, MID, FIM_END = range(SIZE, SIZE + 4)
R, UL2_END, S0 = SIZE, SIZE + 3, SIZE + 4


def fim(model, before, answer, after):
    return dense(model, [END, PRE, *before, SUF, *after, MID, *answer])[-len(answer) - 1 :], [
        *answer,
        FIM_END,
    ]


def ul2(model, before, answer, after):
    shown = [END, R, *before, S0, *after]
    return dense(model, [*shown, S0, *answer], len(shown))[-len(answer) - 1 :], [*answer, UL2_END]


def diffusion(model, before, answer, after):
    text, stop = [*before, *answer, *after], len(before) + len(answer)
    rows = [
        dense(model, [END, *masked(text, *range(at, stop))], 99)[at + 1] for at in range(len(before), stop)
    ]
    return torch.stack(rows), answer


@pytest.mark.parametrize(
    ("method", "kind", "metric"),
    [
        (fim, "exact", "perplexity"),
        (ul2, "exact", "perplexity"),
        (diffusion, "given_length", "perplexity_given_length"),
    ],
)
def test_each_model_scores_a_span_by_its_own_method(model_of, data, texts, method, kind, metric):
    model, short = model_of(method.__name__), [Text(np.array(encode(text)), None) for text in texts]
    losses, hits = [], []
    for gap in draw_gaps(short, 40, 6, 0, span=3):
        chances, labels = method(
            model, *(part.tolist() for part in np.split(gap.tokens, [gap.at, gap.at + 3]))
        )
        losses.append(-chances[range(3), labels[:3]].sum().item())
        hits.append((ORDINARY[chances[:3, ORDINARY].argmax(1)] == labels[:3]).sum())
    for batch_tokens in (1, 4096):
        config = ambilm.InfillConfig(data=data, span=3, gaps=6, window=40, batch_tokens=batch_tokens)
        result = ambilm.infill(model, config)
        assert result["kind"] == kind and unpack(result, metric).totals[0] == pytest.approx(losses, abs=1e-3)
        assert result["metrics"][metric] == pytest.approx(np.exp(np.mean(losses) / 3), rel=1e-4)
        assert unpack(result, "accuracy").totals[0].tolist() == hits


def test_all_models_are_asked_about_the_same_gaps_or_refused(model_of, data):
    for span in (1, 4):
        config = ambilm.InfillConfig(data=data, span=span, gaps=3, window=40)
        results = [ambilm.infill(model_of(name), config) for name in ("fim", "ul2", "hybpre", "xlnet-base")]
        assert len({unpack(result, "accuracy").ids.tobytes() for result in results}) == 1
    with pytest.raises(ambilm.UserError, match="never learnt to fill a gap"):
        ambilm.infill(model_of("nxtuni"), config)
    with pytest.raises(ambilm.UserError, match="No document has the 44 tokens"):
        ambilm.infill(model_of("mskbi"), ambilm.InfillConfig(data=data, span=44))


@pytest.mark.parametrize("method", [fim, ul2])
def test_generate_writes_into_a_gap(model_of, method):
    model, written = model_of(method.__name__), []
    for _ in range(4):
        chances, labels = method(model, encode("The old"), written, encode(" sees a bird."))
        allowed = np.append(ORDINARY, labels[-1])
        if (token := int(allowed[chances[-1, allowed].argmax()])) == labels[-1]:
            break
        written.append(token)
    expected = tokenizer().decode([*encode("The old"), *written]) + " sees a bird."
    assert written and model.generate("The old <gap> sees a bird.", max_tokens=4) == expected


@pytest.mark.parametrize("name", ["fim", "ul2"])
def test_a_trained_model_restores_spans_and_so_does_its_export(tmp_path, name):
    corpus = make_corpus(tmp_path / "data", documents=600)
    quick = {"model": {"rotary_base": 100, "init_std": 0.1}, "optimizer": {"name": "muon"}}
    fast = {
        "train__steps": 300 if name == "ul2" else 150,
        "train__global_batch": 12,
        "optimizer__lr": 1e-2,
        "optimizer__warmup": 0.1,
    }
    run = trained(small(corpus, name, "modern", quick, **fast), tmp_path / "run")
    config = ambilm.InfillConfig(data=corpus, span=2, gaps=4)
    result = ambilm.infill(run.path, config)
    assert result["metrics"]["accuracy"] > 2 * result["baselines"]["accuracy"]["value"]
    exported = ambilm.export(run.path, tmp_path / "hf")
    assert ambilm.infill(exported.path, config)["metrics"] == pytest.approx(result["metrics"], rel=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(exported.path).decode([SIZE]).startswith(f"<{name}:")
    assert ambilm.load(exported.path).tokenizer.fingerprint == tokenizer().fingerprint


def test_new_tokens_start_with_an_imported_models_mean_row(gpt2, tmp_path):
    from ambilm.runs.presets import load_config

    corpus, start = make_corpus(tmp_path / "data", seq_len=24), gpt2[1].lm_head.weight
    settings = {"train.steps": 1, "train.global_batch": 2, "optimizer.lr": 1e-9, "tracking.enabled": False}
    config = load_config(
        "fim",
        data=corpus,
        overrides=settings | {"init_from": str(gpt2[0]), "model.init_std": 1e-6, "data.workers": 0},
    )
    words = tensors(trained(config, tmp_path / "run"))["model.words.weight"]
    expected = torch.cat([start, start.mean(0).expand(4, -1)])
    torch.testing.assert_close(words, expected, atol=1e-4, rtol=0)

    forked = {
        "objective": {"name": "ul2", "sentinels": 1, "denoisers": [(8, 0.15)]},
        "init_from": None,
        "fork_from": str(tmp_path / "run"),
    }
    fork = load_config(tmp_path / "run/config.yaml", forked, overrides={"train.steps": 2})
    words = tensors(trained(fork, tmp_path / "fork"))["model.words.weight"]
    torch.testing.assert_close(words, torch.cat([expected, start.mean(0).expand(5, -1)]), atol=1e-4, rtol=0)
