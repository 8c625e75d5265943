"""URLs with passwords and queries, against a real server that looks at both."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ambilm
from ambilm.errors import UserError, without_secrets
from ambilm.evaluation.provenance import wanted_by
from ambilm.io import storage
from ambilm.io.progress import say
from ambilm.pipelines.corpus.corpus import Corpus, NotACorpus
from ambilm.pipelines.readers.sources import find_sources
from ambilm.pipelines.readers.texts import read_texts
from ambilm.records import migrate
from ambilm.records.location import Location
from ambilm.records.provenance import Provenance
from tests.corpora import write_jsonl
from tests.pipelines.servers import serve
from tests.training.runs import small, trained

SIGNED = "X-Amz-Credential=KEY%2F2026&X-Amz-Date={0}&X-Amz-Signature=SECRET{0}"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(storage, "_BACKOFF", (0,))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server(tmp_path):
    for number in range(3):
        write_jsonl(tmp_path / f"{number}.jsonl", [f"This is text {number}."] * (number + 1))
    with serve(tmp_path) as server:
        yield server


@pytest.mark.parametrize(
    ("typed", "shown", "joined"),
    [
        ("https://h/c/", "https://h/c/", "https://h/c/a"),
        ("https://me:SECRET@h/c?sig=SECRET", "https://h/c", "https://me:SECRET@h/c/a?sig=SECRET"),
        ("https://h:80/c@main/?SECRET", "https://h:80/c@main/", "https://h:80/c@main/a?SECRET"),
        ("https://h?to=me@SECRET", "https://h", "https://h/a?to=me@SECRET"),
        ("s3://KEY:SEC/RET@b/c", "s3://b/c", "s3://KEY:SEC/RET@b/c/a"),
        ("ftp://me:SEC?RET=@h/c", "ftp://h/c", "ftp://me:SEC?RET=@h/c/a"),
        ("s3://b/*/part-?", "s3://b/*/part-?", "s3://b/*/part-?/a"),
        (
            "simplecache::https://h/c?k=SECRET",
            "simplecache::https://h/c",
            "simplecache::https://h/c/a?k=SECRET",
        ),
        ("zip://a::https://me:SECRET@h/c", "zip://a::https://h/c", "zip://a::https://me:SECRET@h/c/a"),
        ("what?x=1", "what?x=1", "what?x=1/a"),
    ],
)
def test_a_location_is_shown_without_secrets_and_joined_with_them(typed, shown, joined):
    location = Location(typed)
    assert f"{location}" == shown and (location / "a").text == joined
    assert "SEC" not in f"{location!r} {location.identity}"
    assert (location / "a").parent == location.absolute() or location.is_local


def test_the_identity_follows_the_query_and_not_the_access(tmp_path, monkeypatch):
    def identities(*names):
        return len({Location(name).identity for name in names})

    assert identities("https://h/a", "https://h/a?v=1", "https://h/a?v=2", "https://h/a?se=1") == 4
    assert identities("https://h/a", "https://me:pw@h/a", f"https://h/a?{SIGNED.format(1)}") == 1
    assert identities(*(f"https://h/a?v=1&{SIGNED.format(day)}" for day in (1, 2)), "https://h/a?v=1") == 1
    assert identities("https://h/a?sv=1&se=2027&sig=A", "https://h/a?sv=1&se=2028&sig=B") == 1
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert identities("a", "./b/../a", "~/a", str(tmp_path / "a")) == 1
    assert Location("hf:name:config").identity == "hf:name:config"


def test_no_error_or_notice_shows_a_secret(capsys):
    url = "https://me:SECRET@h/a.csv?key=SECRET"
    assert (
        str(UserError(f"{url}, line 3: not in ({url})."))
        == "https://h/a.csv, line 3: not in (https://h/a.csv)."
    )
    link = "http://127.0.0.1:5000/#/experiments/1/runs?compareRunsMode=CHART"
    say(f"Reading '{url}', and see {link}")
    assert capsys.readouterr().err == f"Reading 'https://h/a.csv', and see {link}\n"


@given(
    st.from_regex(r"[\w/?#=%+:@-]{0,12}", fullmatch=True),
    st.from_regex(r"[\w/?=%+&@:-]{0,12}", fullmatch=True),
)
def test_any_password_and_query_stay_out_of_sight(password, query):
    url = f"https://me:SECRET{password.replace('@', '')}SECRET@h/a?key=SECRET{query}SECRET"
    assert str(Location(url)) == without_secrets(url) == "https://h/a"


def test_sources_that_differ_only_in_their_query_are_all_read(server):
    texts = list(read_texts([server.url + "/get?file={0..2}.jsonl", server.url + "/get?file=1.jsonl"]))
    assert texts == [f"This is text {number}." for number in (0, 1, 1, 2, 2, 2)]


def test_a_signed_link_is_sent_as_it_was_typed(server):
    server.signed = f"/0.jsonl?{SIGNED.format(1)}"
    assert list(read_texts(server.url + server.signed)) == ["This is text 0."]
    with pytest.raises(NotACorpus, match="is a file"):  # though the server forbids the manifest's path
        Corpus.open(server.url + server.signed)
    with pytest.raises(UserError, match="403") as refusal:
        read_texts(f"{server.url}/0.jsonl?{SIGNED.format(2)}")
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("tail", ["0.jsonl?download=true", "get?file=0.jsonl"])
def test_a_link_to_a_file_is_no_corpus(server, tail):
    with pytest.raises(NotACorpus):
        Corpus.open(f"{server.url}/{tail}")


@pytest.mark.parametrize("tail", ["", "/", "/manifest.json"])
def test_every_file_of_a_corpus_is_asked_for_with_the_query(corpus, tail):
    folder = Path(corpus)
    with serve(folder.parent) as server:
        remote = Corpus.open(f"{server.url}/{folder.name}{tail}?key=SECRET")
        assert remote.block_bytes("train", 0) == Corpus.open(folder).block_bytes("train", 0)
        assert remote.tokenizer().fingerprint == remote.manifest.tokenizer
    assert all(path.endswith("?key=SECRET") for path, *_ in server.log)
    assert remote.name == f"{server.url}/{folder.name}"


def test_a_folder_behind_a_query_is_refused_and_not_listed_without_it(server):
    with pytest.raises(UserError, match="cannot be listed"):
        find_sources([f"{server.url}/?folder=a"])


def test_the_files_of_a_folder_keep_its_whole_address(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    (source,) = find_sources([f"simplecache::file://{tmp_path}/"])
    assert source.location.text == f"simplecache::file://{tmp_path}/a.txt"


def test_a_preparation_resumes_only_with_the_same_query(server, tmp_path, corpus):
    def prepare(query):
        source = f"{server.url}/get?{query}"
        ambilm.prepare(source, tmp_path / "out", tokenizer=corpus, seq_len=32, part=(0, 2), workers=1)

    prepare(f"file=1.jsonl&{SIGNED.format(1)}")
    prepare(f"file=1.jsonl&{SIGNED.format(2)}")
    with pytest.raises(UserError, match="other source queries"):
        prepare("file=2.jsonl")
    (plan,) = tmp_path.glob("out/.unfinished/*/plan.json")
    assert not re.search("SECRET|1.jsonl", plan.read_text())
    released = json.loads(plan.read_text()) | {"format": 1}
    del released["source queries"], released["ambilm_version"]
    plan.write_text(json.dumps(released))
    server.log.clear()
    prepare("file=1.jsonl")
    assert len(server.log) == 1  # it asks for the file's size, and keeps the work


def test_evaluations_of_two_queries_have_two_names_and_no_secret():
    def config(query):
        return ambilm.PerplexityConfig(data=f"https://me:SECRET@h/get?{query}")

    first, second = config("file=a&key=SECRET"), config("file=b&key=SECRET")
    assert first.result_name() != second.result_name()
    assert "SECRET" not in f"{first.result_name()} {first.settings()}"
    assert config(SIGNED.format(1)).result_name() == config(SIGNED.format(2)).result_name()


def test_a_benchmarks_answers_are_found_beside_its_url_and_share_its_encoding(server, tmp_path):
    row = json.dumps({"goal": "Café?", "sol1": "Oui.", "sol2": "Non."}, ensure_ascii=False)
    (tmp_path / "valid.jsonl").write_text(row, encoding="cp1252")
    data = server.url.replace("//", "//me:SECRET@") + "/valid.jsonl?key=SECRET"
    with pytest.raises(UserError, match=r"valid\.jsonl, line 1: .*--encoding"):
        ambilm.ZeroshotConfig(data=data).read()
    config = ambilm.ZeroshotConfig(data=data, encoding="cp1252")
    with pytest.raises(UserError, match=r"valid-labels\.lst") as refusal:
        config.read()
    assert "SECRET" not in str(refusal.value)
    (tmp_path / "valid-labels.lst").write_text("1\n")
    _, (question,) = config.read()
    assert question.options[question.right[0]] == ("Question: Café?\nAnswer:", "Non.")


def test_two_queries_keep_two_results_and_no_stored_file_holds_a_secret(server, tmp_path, corpus):
    run = tmp_path / "run"
    with serve(Path(corpus).parent) as corpus_server:
        trained(small(f"{corpus_server.url}/{Path(corpus).name}?key=SECRET"), run)
    for number in (1, 2, 1):
        data = server.url.replace("//", "//me:SECRET@") + f"/get?file={number}.jsonl&key=SECRET"
        ambilm.perplexity(run, ambilm.PerplexityConfig(data=data))
    results = [json.loads(file.read_text()) for file in run.glob("evaluations/**/*.json")]
    assert sorted(result["documents"] for result in results) == [2, 3]
    (tmp_path / "labelled.csv").write_text("text,label\n" + "".join(f"text {n},{n % 2}\n" for n in range(8)))
    (tmp_path / "dev.csv").write_text("text,label\nother,0\nunseen,1\n")
    data, dev = (f"{server.url}/{name}.csv?key=SECRET" for name in ("labelled", "dev"))
    grid = {"attention": "causal", "lr": 1e-4, "batch": 4, "seed": 0, "epochs": 1}
    ambilm.finetune(run, ambilm.FinetuneConfig(task="classification", data=data, dev=dev, **grid))
    assert not [file for file in run.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


def test_a_released_result_is_of_the_same_data_whatever_the_query_now():
    def provenance(data):
        return wanted_by(ambilm.PerplexityConfig(data=data)).provenance

    now = provenance("https://h/a.jsonl?download=true")
    stored = {
        "weights": None,
        "inputs": {"data": "https://h/a.jsonl"},
        "settings": {},
        "revision": now.revision,
    }
    released = Provenance(**migrate.result({"format": 1, "provenance": stored})["provenance"])
    assert released.difference(now) is None
    assert released.difference(provenance("https://h/b.jsonl?download=true")).cause == "input"
    assert provenance("https://h/a.jsonl").difference(now).cause == "input"
