"""Reading a corpus: from disk, and from real HTTP and S3 servers on loopback that misbehave."""

import gzip
import json
import multiprocessing
import pickle
import shutil
import time
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest

import ambilm
from ambilm.errors import UserError
from ambilm.io import storage
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.manifest import SPLITS
from ambilm.pipelines.corpus.summary import inspect
from ambilm.pipelines.readers.texts import read_texts
from tests.corpora import make_corpus, make_texts, write_jsonl
from tests.pipelines.servers import FAULTS, serve, serve_s3


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(storage, "time", SimpleNamespace(sleep=lambda _: time.sleep(0)))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    return make_corpus(tmp_path_factory.mktemp("served") / "corpus", documents=12, holdout=0.3)


def block(corpus: Corpus, split="train", index: int = 0) -> list:
    return [
        [(p.id, p.ends, p.tokens.tolist(), p.word_start.tolist(), p.sentence_start.tolist()) for p in row]
        for row in corpus.read_block(split, index).rows()
    ]


def everything(location: str | Path) -> list:
    corpus = pickle.loads(pickle.dumps(Corpus.open(location)))
    blocks = [block(corpus, split, index) for split in SPLITS for index in range(corpus.blocks(split))]
    return [corpus.fingerprint, corpus.tokenizer().fingerprint, corpus.unigram().tolist(), blocks]


@pytest.mark.parametrize("ranges", [True, False])
def test_http_with_faults_equals_disk(folder: Path, ranges: bool):
    with serve(folder.parent, (*FAULTS, "flip"), ranges) as server:
        assert everything(f"{server.url}/corpus/") == everything(folder)
    assert all(span for path, span, _ in server.log if path.endswith(".tar"))
    assert {fault for *_, fault in server.log} == {*FAULTS, "flip"}


def test_a_forked_worker_reads_what_its_parent_opened(folder: Path):
    with serve(folder.parent) as server:
        corpus = Corpus.open(f"{server.url}/corpus")
        expected = block(corpus)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(block, (corpus,)).get(60) == expected


def test_s3_with_faults_equals_disk(folder: Path, tmp_path: Path, monkeypatch):
    shutil.copytree(folder, tmp_path / "corpus")
    (tmp_path / "raw" / "b").mkdir(parents=True)
    (tmp_path / "raw" / "a.txt").write_text("one")
    (tmp_path / "raw" / "b" / "c.txt.gz").write_bytes(gzip.compress(b"two"))
    with serve_s3(tmp_path, ("cut", None, None, "drop", None, None, None, None), monkeypatch) as proxy:
        assert everything("s3://bucket/corpus") == everything(folder)
        assert {fault for _, span, fault in proxy.log if span} == {"cut", "drop", None}
        proxy.faults = cycle([None])
        assert list(read_texts("s3://bucket/raw")) == list(read_texts("s3://bucket/raw/**")) == ["one", "two"]
        with pytest.raises(UserError, match="no prepared corpus at s3://bucket/raw"):
            Corpus.open("s3://bucket/raw")


def test_remote_sources_outlast_faults(tmp_path: Path):
    texts = make_texts(3000)
    for number in (0, 1):
        write_jsonl(tmp_path / f"{number}.jsonl", texts)
    with serve(tmp_path, ("cut", "drop", None), ranges=False) as server:
        assert list(read_texts(server.url + "/{0..1}.jsonl")) == texts * 2
        server.faults = cycle([None])
        with pytest.raises(UserError, match=r"2\.jsonl"):
            read_texts(server.url + "/{0..2}.jsonl")


def test_retries_are_bounded_and_secrets_stay_out_of_messages(folder: Path):
    with serve(folder.parent) as server:
        corpus = Corpus.open(server.url.replace("//", "//user:secret@") + "/corpus")
        block(corpus)
        server.faults, server.log = cycle(["busy"]), []
        with pytest.raises(UserError, match=r"block 1 of .*train/00000\.tar in 11 attempts") as refusal:
            block(corpus, index=1)
        assert len(server.log) == 11
        assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "00000.tar",
            lambda data: data[:600] + b"?" + data[601:],
            r"block 0 of .*00000\.tar.*fails its checksum",
        ),
        ("00000.tar", lambda data: data[:600], r"block 0 of .*00000\.tar.*cut short"),
        ("00000.tar", None, r"block 0 of .*00000\.tar: the file is missing"),
        ("00000.index.npy", lambda data: data[:-1], r"00000\.index\.npy.*fails its checksum"),
    ],
)
def test_a_damaged_block_is_named(folder: Path, tmp_path: Path, remote: bool, name, damage, message):
    path = shutil.copytree(folder, tmp_path / "corpus") / "train" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with serve(tmp_path) as server, pytest.raises(UserError, match=message):
        block(Corpus.open(f"{server.url}/corpus" if remote else tmp_path / "corpus"))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "format 99"), ({"format": None}, "no format"), ({"seq_len": "long"}, "seq_len")],
)
def test_a_foreign_manifest_is_refused(folder: Path, tmp_path: Path, change: dict, message: str):
    manifest = json.loads((folder / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
    with pytest.raises(UserError, match=message):
        inspect(tmp_path)


def test_the_manifest_names_its_version_outside_the_fingerprint(folder: Path, tmp_path: Path):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest.pop("ambilm_version") == ambilm.__version__
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format": 1}))
    assert inspect(tmp_path).fingerprint == inspect(folder).fingerprint


def test_the_manifest_of_100b_tokens_is_small_and_all_that_opening_reads(folder: Path, tmp_path: Path):
    manifest = json.loads((folder / "manifest.json").read_text())
    shard = manifest["train"][0] | {"blocks": 1500, "tokens": 97_656_250}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"train": [shard] * 1024}, indent=1))
    corpus = Corpus.open(tmp_path)
    assert (corpus.tokens("train"), corpus.blocks("train")) == (10**11, 1_536_000)
    assert len(pickle.dumps(corpus)) < (tmp_path / "manifest.json").stat().st_size < 200_000
    with pytest.raises(UserError, match=r"train/01023\.index\.npy"):
        corpus.read_block("train", 1_535_999)
