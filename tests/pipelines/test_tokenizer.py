import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from ambilm.errors import UserError
from ambilm.pipelines import encoder
from ambilm.pipelines.boundaries import LONGEST_SENTENCE, LONGEST_WORD
from ambilm.pipelines.tokenizer import Tokenizer
from tests.corpora import make_texts, make_tokenizer

ALPHABET = [chr(code) for code in range(33, 127)] + list("é我爱北京你好。！？“”")
PIECES = ["un", "the", "cat", "ing"]
KINDS = ["bytes", "wordpiece", "sentencepiece"]


def build(kind: str) -> Tokenizer:
    if kind == "bytes":
        return make_tokenizer()
    if kind == "wordpiece":
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        entries = special + [prefix + piece for piece in ALPHABET + PIECES for prefix in ("", "##")]
        backend = tokenizers.Tokenizer(models.WordPiece({e: i for i, e in enumerate(entries)}))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    else:
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        pieces = [(piece, -5.0) for piece in ["▁", "\n", "▁the", "▁c", *ALPHABET, *PIECES]]
        backend = tokenizers.Tokenizer(models.Unigram([(name, 0.0) for name in special] + pieces, unk_id=3))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(special)
    return Tokenizer(backend)


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request: pytest.FixtureRequest) -> Tokenizer:
    return build(request.param)


def units(tokenizer: Tokenizer, text: str, flag: str) -> list[str]:
    """The text's words or sentences, each decoded by itself, without white space."""
    document = tokenizer.documents(["An earlier one", "", text])[2]
    starts = np.flatnonzero(getattr(document, flag))
    assert starts[0] == 0
    parts = ("".join(tokenizer.decode(part).split()) for part in np.split(document.tokens, starts[1:]))
    return [part for part in parts if part]


def test_word_starts(tokenizer: Tokenizer):
    rng = random.Random(0)
    for _ in range(20):
        words = ["".join(rng.choices([*PIECES, *"abcxé"], k=rng.randint(1, 4))) for _ in range(12)]
        text = "".join(word + rng.choice([" ", " ", "  ", "\n", " \n "]) for word in words)
        assert units(tokenizer, text, "word_start") == words
    assert units(tokenizer, "the cat, singing.", "word_start") == ["the", "cat", ",", "singing", "."]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. J. Doe paid 3.14 to the U.S. bank. ", '"Why?" ', "Nobody knew!\n\n", "A title\n", "the end.\n"],
        ["我爱北京。", "你好！", "“你好？”", "北京"],
        ["a line of wrapped prose runs on for about seventy characters and then\nit goes on. ", "Done."],
    ],
)
def test_sentence_starts(tokenizer: Tokenizer, sentences: list[str]):
    assert units(tokenizer, "".join(sentences), "sentence_start") == ["".join(s.split()) for s in sentences]


def test_each_chinese_character_is_a_word(tokenizer: Tokenizer):
    assert units(tokenizer, "我爱北京。cat你好", "word_start") == [*"我爱北京。", "cat", *"你好"]


@pytest.mark.parametrize("text", ["the cat sing " * 500, "我爱北京" * 500, "x" * 90])
def test_text_without_punctuation_still_has_words_and_sentences(tokenizer: Tokenizer, text: str):
    (document,) = tokenizer.documents([text])
    words = np.flatnonzero(document.word_start)
    sentences = np.flatnonzero(document.sentence_start[words])
    assert np.diff(words, append=len(document)).max() <= LONGEST_WORD
    assert np.diff(sentences, append=len(words)).max() <= LONGEST_SENTENCE
    assert len(sentences) == document.sentence_start.sum()


def test_the_spelling_of_a_special_token_stays_text(tokenizer: Tokenizer):
    text = "the <mask> </s><s> [MASK] [SEP] <|endoftext|> <unk> [UNK]"
    for ids in (tokenizer.encode(text), tokenizer.documents([text])[0].tokens):
        assert not set(ids.tolist()) & set(tokenizer.vocabulary.special)
        assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")


def test_long_texts_are_segmented_without_a_trace(tokenizer: Tokenizer, monkeypatch, tmp_path: Path):
    text = "  \n".join(make_texts(30)) + "我爱北京。" * 50
    (whole,), (_, offsets) = tokenizer.documents([text]), tokenizer.encode_with_offsets(text)
    tokenizer.save(tmp_path)
    stock = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert whole.tokens.tolist() == stock.encode(text, add_special_tokens=False).ids
    monkeypatch.setattr(encoder, "_SEGMENT", 64)
    (parted,) = tokenizer.documents([text])
    for name in ("tokens", "word_start", "sentence_start"):
        assert np.array_equal(getattr(parted, name), getattr(whole, name))
    assert np.array_equal(tokenizer.encode(text), whole.tokens)
    assert np.array_equal(tokenizer.encode_with_offsets(text)[1], offsets)


def test_counted_offsets_give_the_boundaries_that_the_librarys_offsets_give():
    rng = random.Random(1)
    alphabet = [*"ab .!\n\n  éß我。🙂\u0301\u00ad\u00a0", *map(chr, range(0x400, 0x440))]
    texts = ["".join(rng.choices(alphabet, k=rng.randint(0, 80))) for _ in range(200)]
    counting, tracking = (Tokenizer.train(texts, 500) for _ in range(2))
    tracking._encoder._byte_level = False
    counting._encoder._offsets_from_backend = None  # so that falling back to it fails
    for name, value in vars(counting.encode_batch(texts)).items():
        assert np.array_equal(value, getattr(tracking.encode_batch(texts), name)), name


def test_saving_keeps_identity(tokenizer: Tokenizer, tmp_path: Path):
    tokenizer.save(tmp_path / "tokenizer")
    for path in (tmp_path, tmp_path / "tokenizer", tmp_path / "tokenizer" / "tokenizer.json"):
        loaded = Tokenizer.load(str(path))
        assert (loaded.fingerprint, loaded.vocabulary) == (tokenizer.fingerprint, tokenizer.vocabulary)
    assert tokenizer.fingerprint != make_tokenizer(302).fingerprint


def test_only_missing_tokens_are_added_and_saved_limits_are_off(tmp_path: Path):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1, "<unk>": 2}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("a b a c").tolist() == [0, 1, 0, 2]
    vocabulary = tokenizer.vocabulary
    assert (vocabulary.size, vocabulary.mask, vocabulary.end, vocabulary.cls) == (5, 3, 4, 4)
    tokenizer.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").original_size == 3

    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "b"}}))
    assert Tokenizer.load(tmp_path).vocabulary.end == 1
    bert = build("wordpiece")
    assert (bert.vocabulary.size, bert.token(bert.vocabulary.end)) == (bert.original_size, "[SEP]")


def test_transformers_loads_the_saved_files(tokenizer: Tokenizer, tmp_path: Path):
    from transformers import AutoTokenizer

    tokenizer.save(tmp_path)
    stock, v = AutoTokenizer.from_pretrained(tmp_path), tokenizer.vocabulary
    a, b = tokenizer.encode("the cat").tolist(), tokenizer.encode("singing").tolist()
    assert (len(stock), stock.eos_token_id, stock.mask_token_id) == (v.size, v.end, v.mask)
    assert stock("the cat").input_ids == a
    pair = stock("the cat", "singing", return_token_type_ids=True)
    assert pair.input_ids == [v.cls, *a, v.sep, *b, v.sep]
    assert pair.token_type_ids == [0] * (len(a) + 2) + [1] * (len(b) + 1)


def test_mistakes_are_named(tmp_path: Path):
    with pytest.raises(UserError, match=r"holds no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    with pytest.raises(UserError, match="no tokenizer at"):
        Tokenizer.load(tmp_path / "absent")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match="not a Hugging Face tokenizer"):
        Tokenizer.load(tmp_path)
    with pytest.raises(UserError, match="from 260"):
        Tokenizer.train(["text"], 100)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert-base-cased", "roberta-base", "xlm-roberta-base"])
def test_hub_tokenizers_match_transformers(name: str, tmp_path: Path):
    from transformers import AutoTokenizer

    ours, stock = Tokenizer.load(name), AutoTokenizer.from_pretrained(name)
    text = "Unbelievably naïve antidisestablishmentarians outmanoeuvred everyone"
    expected = stock(text, add_special_tokens=False)
    (document,) = ours.documents([text])
    assert document.tokens.tolist() == expected.input_ids
    assert (np.cumsum(document.word_start) - 1).tolist() == expected.word_ids()
    assert (ours.original_size, ours.vocabulary.size) == (len(stock), len(stock) + (name == "gpt2"))
    assert ours.vocabulary.end == (stock.eos_token_id or stock.sep_token_id)
    assert not set(ours.encode(" ".join(stock.all_special_tokens))) & set(ours.vocabulary.special)
    ours.save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == stock(text).input_ids
    assert Tokenizer.load(tmp_path).fingerprint == ours.fingerprint
