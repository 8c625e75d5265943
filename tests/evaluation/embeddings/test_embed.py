"""`embed` against sentence-transformers, and the file that it writes."""

import gzip
import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import ambilm
from ambilm.huggingface.sentence_files import Recipe, write_recipe
from tests.corpora import make_texts, write_jsonl
from tests.distributed.ranks import run_ranks
from tests.evaluation.references import stock
from tests.evaluation.test_commands import ambilm as command
from tests.huggingface.samples import save_hf_model
from tests.pipelines.test_tokenizer import build

TEXTS = [*make_texts(6), "Zoë", make_texts(1)[0] * 20]


def library(folder, pooling):
    """sentence-transformers on a folder that has none of its files."""
    model = SentenceTransformer(str(folder), device="cpu")
    model[1] = type(model[1])(32, pooling_mode={"last": "lasttoken"}.get(pooling, pooling))
    return model


@pytest.mark.parametrize("pooling", ["mean", "last"])
@pytest.mark.parametrize("presets", ["nxtuni", "mskbi", "bert-base", "xlnet-base"])
def test_a_run_embeds_as_its_export_does_in_the_library(model_of, presets, pooling):
    model = model_of(presets)
    expected = library(stock(model).name_or_path, pooling).encode(TEXTS, batch_size=1)
    if presets == "nxtuni":  # as its model card says, this export's hidden states are divided by √width
        expected *= 32**0.5
    for batch_tokens in (1, 4096):
        found = ambilm.embed(model.stored.name, TEXTS, pooling=pooling, batch_tokens=batch_tokens)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_gpt2_gets_no_token_that_its_own_tokenizer_does_not_add(gpt2):
    import torch

    folder, model = gpt2
    ids = torch.tensor(ambilm.load(folder).encode(TEXTS[0])[:32])[None]
    expected = model.transformer(ids).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(ambilm.embed(folder, [TEXTS[0], ""])[0], expected, atol=1e-4)


def test_either_attention(model_of):
    """Only under causal attention is the mean of a longer text made of that of its start."""
    name = model_of("hybpre").stored.name
    count = len(model_of("hybpre").encode("the cat")) + 1
    for attention, holds in (("causal", True), ("bidirectional", False)):
        short, long = ambilm.embed(name, ["the cat", "the cat."], attention=attention)
        [last] = ambilm.embed(name, ["the cat."], attention=attention, pooling="last")
        assert np.allclose(long * (count + 1), short * count + last, atol=1e-4) == holds
    with pytest.raises(ambilm.UserError, match="the first token sees nothing"):
        ambilm.embed(name, TEXTS, pooling="first")


@pytest.fixture
def sentence_model(tmp_path):
    """A headless BERT with the library's files, in their earlier layout."""
    import tokenizers
    import transformers

    backend = build("wordpiece")._backend
    ids = [(name, backend.token_to_id(name)) for name in ("[SEP]", "[CLS]")]
    backend.post_processor = tokenizers.processors.BertProcessing(*ids)
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(tmp_path / "old")
    save_hf_model(tmp_path / "old", "BertModel", vocab_size=backend.get_vocab_size())
    write_recipe(tmp_path / "old", Recipe("first", normalize=True, max_length=20), 24)
    return tmp_path / "old"


def test_the_librarys_own_models_keep_their_pooling_length_and_prompt(sentence_model, tmp_path, capsys):
    model = SentenceTransformer(str(sentence_model), prompts={"any": "the "}, default_prompt_name="any")
    model.save(str(tmp_path / "new"), create_model_card=False)
    capsys.readouterr()
    np.testing.assert_allclose(ambilm.embed(tmp_path / "new", TEXTS), model.encode(TEXTS), atol=1e-4)
    assert "head" not in (warned := capsys.readouterr().err) and "cut to fit 20 tokens" in warned
    np.testing.assert_allclose(ambilm.embed(sentence_model, TEXTS), model.encode(TEXTS, prompt=""), atol=1e-4)
    assert np.linalg.norm(ambilm.embed(sentence_model, TEXTS, normalize=False)[0]) > 2

    modules = json.loads((sentence_model / "modules.json").read_text())
    modules[2]["type"] = "sentence_transformers.models.Dense"
    (sentence_model / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ambilm.UserError, match="Dense, which ambilm does not compute"):
        ambilm.embed(sentence_model, TEXTS)


def test_row_i_is_text_i_whatever_the_file_and_the_ranks(model_of, tmp_path, monkeypatch):
    name, texts = model_of("mskbi").stored.name, [*TEXTS[:3], "", *TEXTS[3:]]
    expected = ambilm.embed(name, texts)
    (tmp_path / "lines.txt").write_text("\r\n".join(texts) + "\r\n\r\n", "utf-16", newline="")
    (tmp_path / "rows.gz").write_bytes(
        gzip.compress(write_jsonl(tmp_path / "rows.jsonl", texts).read_bytes())
    )
    (tmp_path / "table.csv").write_text("id,body\n" + "".join(f"{n},{t}\n" for n, t in enumerate(texts)))
    (tmp_path / "pandas.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in texts))
    (tmp_path / "excel.csv").write_text("text,note\n" + "".join(f"{text},\n" for text in texts) + ",\n")
    monkeypatch.setattr("ambilm.evaluation.embeddings.embed.CHUNK_CHARACTERS", 200)
    for file, *flags in (
        ["lines.txt"],
        ["rows.gz"],
        ["pandas.csv"],
        ["excel.csv"],
        ["table.csv", "--text-field", "body"],
    ):
        code, out, err = command(
            "embed", name, "--data", tmp_path / file, "--out", tmp_path / f"{file}.npy", *flags
        )
        assert code == 0 and "9 embeddings of width 32" in out and "1 of 9 texts are blank" in err
        np.testing.assert_allclose(np.load(tmp_path / f"{file}.npy"), expected, atol=1e-5)
    for found in run_ranks(2, ambilm.embed, name, tmp_path / "lines.txt", tmp_path / "two.npy"):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_mistake_loses_nothing(model_of, tmp_path):
    name, out, data = model_of("mskbi").stored.name, tmp_path / "out.npy", tmp_path / "rows.jsonl"
    before = np.array(ambilm.embed(name, TEXTS, out))
    data.write_text('{"text": "a"}\n{"text": null}\n')
    (tmp_path / "lines.txt").write_text("a\n")
    for problem, source, settings in (
        ("Choose another --out, or pass --overwrite", TEXTS, {"overwrite": False}),
        ("line 2: 'text' is null", data, {}),
        ("plain text, which has no fields", tmp_path / "lines.txt", {"text_field": "body"}),
        ("no texts", [], {}),
        ("at most 48 tokens", TEXTS, {"max_length": 49}),
    ):
        with pytest.raises(ambilm.UserError, match=problem):
            ambilm.embed(name, source, out, **{"overwrite": True} | settings)
    assert np.array_equal(np.load(out), before) and len(list(tmp_path.iterdir())) == 3
