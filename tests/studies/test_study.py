"""Study files and profiles: what they expand to, and what is refused."""

import pytest

from ambilm.cluster.profile import load_cluster
from ambilm.errors import UserError
from ambilm.studies.jobs.submit import submit
from ambilm.studies.planning.plan import plan
from ambilm.studies.study import load_study
from tests.corpora import make_corpus
from tests.studies.samples import command, make_cluster, make_study, size, write_study

WSD = {"optimizer.schedule": "wsd"}


def test_every_size_meets_every_objective_and_seed(tmp_path):
    study = make_study(
        tmp_path, sizes=["tiny", {"s": size(16)}], objectives=["nxtuni", "mskbi"], seeds=[3, 1]
    )
    found = {
        c.name: (c.config.model.width, c.config.objective.name, c.config.train.seed) for c in study.cells
    }
    assert found == {
        f"{label}-{objective}-s{seed}": (width, objective, seed)
        for label, width in (("tiny", 64), ("s", 16))
        for objective in ("nxtuni", "mskbi")
        for seed in (1, 3)
    }


def test_set_outranks_presets_and_yields_to_an_entry(tmp_path):
    sizes = ["tiny", {"own": ["tiny", {"optimizer.lr": 0.5}]}]
    study = make_study(tmp_path, sizes=sizes, set={"optimizer.lr": 0.25})
    assert [cell.config.optimizer.lr for cell in study.cells] == [0.25, 0.5]


def test_an_objective_can_be_a_schedule_or_have_parameters(tmp_path):
    phases = [{"objective": "nxtuni", "share": 0.25}, {"objective": "mskbi", "share": 0.75}]
    objectives = {
        "switch": {"objective": {"name": "schedule", "phases": phases}},
        "heavy": {"objective.mask_rate": 0.4, "objective": "mskbi"},
    }
    switch, heavy = (cell.config.objective for cell in make_study(tmp_path, objectives=objectives).cells)
    assert [switch.at(share).name for share in (0.2, 0.3)] == ["nxtuni", "mskbi"]
    assert (heavy.name, heavy.mask_rate) == ("mskbi", 0.4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"format": 2}, "has format 2"),
        ({"seeds": [1, 1]}, "seed is there twice"),
        ({"objectives": ["mskbi", "mskbi"]}, "there twice"),
        ({"objectives": ["mskbl"]}, "s-mskbl-s0.*Did you mean 'mskbi'"),
        ({"objectives": {"a": "nxtuni", "A": "mskbi"}}, "would be called 's-a-s0'"),
        ({"sizes": [size(16) | {"train": {}}]}, "needs a label"),
        *(
            ({"name": name}, "folder's and a job's name")
            for name in ("a b", "$HOME", "a\nb", "%j", "../a", "a'")
        ),
        ({"set": {"train.seed": 4}}, "comes from the study's `seeds`"),
        ({"set": {"optimiser.lr": 1}}, "Did you mean 'optimizer'"),
        ({"evaluations": ["perplexty"]}, "Did you mean 'perplexity'"),
        ({"evaluations": {"perplexity": {"sufix": 0.2}}}, "Did you mean 'suffix'"),
        ({"evaluations": {"train": "infill"}}, "would be called 'train'"),
        ({"endings": {"mskbi": ["nxtuni"]}}, "not among the objectives"),
        ({"endings": {"nxtuni": ["mskbi"]}}, "optimizer.schedule: wsd"),
        ({"endings": {"nxtuni": {"wide": size(32)}}, "set": WSD}, "cannot change its model"),
        ({"endings": {"nxtuni": {"long": {"train.steps": 20}}}, "set": WSD}, "not at its peak rate"),
        ({"endings": {"nxtuni": {"a": {"train.tokens": 9}}}, "set": WSD, "match": "flops"}, "as a `share`"),
        ({"objectives": {"a": "nxtuni", "b": {"train.steps": 20}}}, "say `match: none`"),
    ],
)
def test_a_mistake_in_a_study_is_named(tmp_path, keys, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        plan(make_study(tmp_path, **keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"time": "90"}, "must look like 12:00:00"),
        ({"time": "00:05:00"}, "as soon as it starts"),
        ({"partition": "a\n#SBATCH --account=b"}, "one line"),
        ({"directives": ["--time=1:00:00"]}, "set `time`"),
        ({"directives": ["-p gpu"]}, "one long option"),
        ({"gpus_per_node": 8, "ranks_per_node": 2}, "each GPU gets one rank"),
        ({"container": {"runtime": "pyxis"}}, "needs an image"),
        ({"container": {"runtime": "command", "image": "a", "arguments": ["b"]}}, "command whole"),
        ({"nodes": {"other": 2}}, "no entry for the size 's'"),
        ({"nodes": 8}, "leaves some replicas no row"),
        ({"memory_gib": 0.1}, "Give it more nodes"),
        ({"setup": ["if true; then"]}, "not valid bash"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        submit(make_study(tmp_path), make_cluster(**keys), dry_run=True)


def test_yaml_keeps_a_time_and_reads_an_exponent(tmp_path):
    (profile := tmp_path / "profile.yaml").write_text("time: 12:00:00\n")
    (study := tmp_path / "lr.yaml").write_text(
        "data: d\nsizes: tiny\nobjectives: mskbi\nset: {optimizer.lr: 1e-4}"
    )
    assert load_cluster(profile).time == "12:00:00"
    assert (load_study(study).name, load_study(study).cells[0].config.optimizer.lr) == ("lr", 1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"evaluations": {"zeroshot": {"data": "absent.jsonl"}}}, "absent.jsonl, which does not exist"),
        ({"evaluations": {"infill": {"scoring": "full", "candidates": "nxtuni"}}}, "never learnt to fill"),
        ({"evaluations": {"infill": {"scoring": "full", "candidates": "./absent"}}}, "candidates"),
        ({"evaluations": {"finetune": {"task": "sst2", "data": "."}}}, "no file or folder whose name begins"),
        ({"evaluations": {"perplexity": {"window": 64}}}, "reads 64 tokens"),
        ({"set": {"checkpoint.milestones": [11]}}, "the run ends at 10"),
        ({"set": {"model.max_positions": 16}}, "rows of 32 tokens"),
    ],
)
def test_nothing_starts_unless_everything_can(tmp_path, corpus, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    study = make_study(tmp_path, corpus, **keys)
    with pytest.raises(UserError, match=message):
        submit(study)
    assert not list(study.folder.glob("jobs/*/*"))


def test_an_evaluation_without_held_out_text_is_refused_before_training(tmp_path):
    study = make_study(tmp_path, make_corpus(tmp_path / "all", holdout=0), evaluations=["perplexity"])
    with pytest.raises(UserError, match="held-out"):
        submit(study)


def test_the_command_exits_2_without_a_traceback(tmp_path):
    result = command("submit", write_study(tmp_path), code=2)
    assert result.stderr.startswith("error: There is no prepared corpus") and result.stderr.count("\n") == 1
    assert not (tmp_path / "runs").exists()
