"""Objectives in configs, and users' own."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.example import NEVER, Example, Targets
from ambilm.io.yaml import dump_yaml, parse_yaml
from ambilm.objectives import OBJECTIVES, AnyObjective, Context, Objective, objective_from
from ambilm.objectives.validation import check_terms, draw
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from ambilm.preview.show import show
from ambilm.registry import untrusted
from ambilm.settings import Settings
from tests.corpora import make_corpus
from tests.objectives.samples import VOCABULARY, draws, leaks, make_document
from tests.objectives.test_every_objective import CASES
from tests.paths import ROOT

PAGE = (ROOT / "docs/guides/extending/objective.md").read_text()


class Config(Settings):
    objective: AnyObjective


@pytest.mark.parametrize("values", [*CASES, {"name": "hybuni", "mask_rate": 0}])
def test_a_config_saves_every_parameter_and_reads_it_back(values):
    config = Config.parse({"objective": values})
    saved = config.model_dump(mode="json")
    assert saved["objective"].keys() == type(config.objective).model_fields.keys()
    assert Config.parse(parse_yaml(dump_yaml(saved), "saved")) == config
    assert Config.parse(json.loads(config.model_dump_json())) == config
    assert Config(objective=config.objective) == config


MEMORY = {"name": "xlnet", "memory": True}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("hybrpe", "objective: unknown objective 'hybrpe'. Did you mean 'hybpre'"),
        ({"mask_rate": 0.2}, "give a name"),
        (None, "give a name"),
        ({"name": "mskbi", "maskrate": 0.2}, "Did you mean 'mask_rate'"),
        ({"name": "mskbi", "mask_rate": 15}, "objective.mask_rate: .* less than or equal to 1"),
        ({"name": "mskbi", "mask_rate": True}, "not a switch"),
        ({"name": "mskbi", "mask_rate": 0}, "mask_rate must be above 0"),
        ({"name": "mskbi", "predict": "all"}, "predict has no effect"),
        ({"name": "nxtuni", "causal_rate": 0.1}, "causal_rate has no effect"),
        ({"name": "gpt2", "mask_rate": 0.1}, "unknown key 'mask_rate'"),
        ({"name": "bert", "sentence_task": False, "short_rate": 0.2}, "short_rate has no effect"),
        ({"name": "bert", "random_rate": 0.6, "keep_rate": 0.4}, "less than 1"),
        ({"name": "spanbert", "spans": False, "max_span": 3}, "max_span has no effect"),
        ({"name": "xlnet", "memory_length": 9}, "memory_length has no effect"),
        ({"name": "unilm", "shares": {"bidirectional": 0}, "sentence_task": False}, "sentence_task has no"),
        ({"name": "mixture", "parts": {"a/b": {"objective": "bert"}}}, "letters, digits"),
        ({"name": "mixture", "parts": {"a": {"objective": MEMORY}}}, "memory: false"),
        ({"name": "mixture", "parts": {"a": {"objective": "brt"}}}, "objective.parts.a.objective: unknown"),
        ({"name": "schedule", "phases": [{"objective": MEMORY, "share": 1}]}, "memory: false"),
        ({"name": "schedule", "phases": [{"objective": "bert", "share": 0.9}]}, "add up to 1, not 0.9"),
        ("absent_package:Mine", "cannot import 'absent_package'"),
        (":Mine", "cannot import"),
        ("os:system", "no subclass of Objective called 'system'"),
        ("ambilm.objectives:Objective", "must implement example"),
    ],
)
def test_mistakes_are_refused_by_key(values, message):
    with pytest.raises(UserError, match=message):
        Config.parse({"objective": values})


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The module of the docs page, importable but not imported."""
    (tmp_path / "my_objectives.py").write_text(blocks("python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("my_objectives", None)


def test_the_docs_page_works(package):
    values = parse_yaml(blocks("yaml")[0], "the page")["objective"]
    objective = objective_from(values)
    assert objective_from(objective.model_dump(mode="json")) == objective
    assert all(leaks(example) == 0 for example in draws(values, make_document(20), 30))
    assert "<mask>" in str(show(objective, "The cat sat on the mat.")[0])

    corpus = Corpus.open(make_corpus(package / "corpus", documents=40))
    settings = {"seed": 0, "global_batch": 2, "total_steps": 3, "lanes": range(2)}
    here, in_a_worker = (
        [
            row.tokens.tolist()
            for rows in Loader(CorpusMix([(corpus, 1)]), objective, **settings, workers=n).steps()
            for row in rows
        ]
        for n in (0, 1)
    )
    assert here == in_a_worker and len(here) == 6


def test_a_strangers_config_imports_nothing(package):
    nested = {"name": "mixture", "parts": {"a": {"objective": "my_objectives:Gap"}}}
    for values in ("my_objectives:Gap", nested):
        with pytest.raises(UserError, match="would run its code"), untrusted():
            objective_from(values)
    assert "my_objectives" not in sys.modules
    trusted = objective_from(nested)
    with untrusted():
        assert objective_from(nested) == trusted


def test_an_entry_point_gives_a_name_that_is_trusted(package):
    info = package / "my_objectives-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-objectives\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ambilm.objectives]\ngap = my_objectives:Gap\n")
    assert "gap" in OBJECTIVES.names()
    with untrusted():
        assert type(objective_from("gap")).__name__ == "Gap"


GOOD = Example.of([10, 11, 12], {"token": Targets.of([0], [11])})


class Fixed(Objective):
    def example(self, document, context, rng):
        return context.others[0]


def with_targets(term="token", at=(0,), label=(11,), **more):
    return replace(GOOD, targets={term: Targets.of(at, label, **more)})


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "must return an Example"),
        (replace(GOOD, reveal=np.arange(2)), "reveal must be an int64 array with one entry per slot"),
        (Example.of(range(10, 17)), "holds 7 tokens, but the row has room for 6"),
        (Example.of([10, 10**6]), "tokens must be ids"),
        (Example.of([10, -1]), "query_stream"),
        (Example.of([10], positions=6), "positions must run from 0 to at most 5"),
        (Example.of([10], types=1), "segment_types"),
        (replace(GOOD, keep=np.arange(1)), "keep must be empty"),
        (replace(GOOD, document=np.array([0, 1, 0])), "count up"),
        (Example.of([10, 11], reveal=[0, NEVER], horizon=[0, -1]), "sees nothing"),
        (with_targets("sentence", label=[1]), "does not list"),
        (with_targets(at=[[0, 1]]), "read 1 slot"),
        (with_targets(at=[3]), "slots from 0 to 2"),
        (with_targets(label=[0.5]), "integer labels"),
        (with_targets(offset=15), "offsets from 0 to 14"),
        (with_targets(weight=np.nan), "finite weights"),
        (with_targets(normaliser=0), "normaliser"),
    ],
)
def test_what_a_plug_in_returns_is_checked(example, message):
    document, rng = make_document(3), np.random.default_rng(0)
    assert draw(Fixed(), document, Context(VOCABULARY, [GOOD]), rng) is GOOD
    with pytest.raises(UserError, match=f"Fixed made a bad example.*{message}"):
        draw(Fixed(), document, Context(VOCABULARY, [example]), rng)


@pytest.mark.parametrize("terms", [{}, {"tokens": 1.0}, {"token": -1.0}])
def test_a_plug_ins_terms_are_checked(terms):
    class Odd(Fixed):
        def terms(self):
            return terms

    with pytest.raises(UserError, match="Odd"):
        check_terms(Odd())
