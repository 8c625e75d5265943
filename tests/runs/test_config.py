import itertools

import pytest

from ambilm.distributed.launch import first_host, launcher_variables
from ambilm.errors import UserError
from ambilm.io.yaml import dump_yaml, parse_yaml
from ambilm.optimizers.adamw import AdamW
from ambilm.runs.presets import load_config, parse_overrides, preset_names
from ambilm.training.pretrain import train
from tests.training.runs import small


def configured(*arguments):
    presets = [argument for argument in arguments if "=" not in argument]
    return load_config(*presets, overrides=parse_overrides([a for a in arguments if "=" in a]))


@pytest.mark.parametrize("name", sorted(set(preset_names()) - {"mixture", "schedule"}))
def test_every_preset_loads_and_survives_being_written(name, tmp_path):
    config = load_config("125m", name)
    (tmp_path / "config.yaml").write_text(dump_yaml(config.model_dump(mode="json")))
    assert load_config(tmp_path / "config.yaml") == config


def test_layers_merge_from_left_to_right_and_overrides_come_last(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {layers: 3}\noptimizer:\n  lr: 1e-4\n")
    config = configured(
        "125m", str(tmp_path / "mine.yaml"), "mskbi", "model.layers=5", "objective.mask_rate=0.4"
    )
    assert (config.model.layers, config.model.width, config.optimizer.lr) == (5, 768, 1e-4)
    assert (config.objective.name, config.objective.mask_rate) == ("mskbi", 0.4)


def test_a_new_objective_discards_the_parameters_of_the_old_one():
    assert configured("xlnet-base", "bert").objective == configured("tiny", "bert").objective
    assert configured("tiny", "objective.mask_rate=0.4", "objective=mskbi").objective.mask_rate == 0.4
    part = configured("tiny", "gpt-bert", "objective.parts.masked.objective=gpt2").objective.parts["masked"]
    assert (part.objective.name, part.weight) == ("gpt2", 15)
    assert configured("tiny", "tracking.tags.objective=mine").tracking.tags == {"objective": "mine"}


def test_steps_replace_a_token_budget_and_the_reverse():
    assert configured("125m").train.total_steps(1024) == 190_735
    assert configured("125m", "train.steps=20").train.total_steps(1024) == 20
    assert configured("tiny", "train.tokens=1e6").train.total_steps(100) == 625


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny", "train.step=3"], "unknown key 'step'. Did you mean 'steps'"),
        (["tiny", "train.steps=0"], "train.steps: .* greater than 0"),
        (["tiny", "train.steps=true"], "not a switch"),
        (["tiny", "optimizer.lr=.nan"], "optimizer.lr"),
        (["125m", "optimizer.decay=0.1"], "no effect"),
        (["tinny"], "Did you mean 'tiny'"),
        (["hybpre"], "No model size"),
        (["tiny", "model.heads=5"], "multiple of heads"),
        (["tiny", "parallel.zero=0"], "parallel.zero"),
        (["tiny", "parallel.zero=2", "parallel.pipeline=2"], "parallel.zero=1 or parallel.pipeline=1"),
        (["tiny", "parallel.offload=true", "parallel.pipeline=2"], "parallel.offload=false"),
        (["tiny", "parallel.sequence=true"], "parallel.tensor=2"),
        (["125m", "parallel.tensor=8"], "nearest layout that works is parallel.tensor=6 parallel.pipeline=1"),
        (["tiny", "parallel.pipeline=5"], "parallel.tensor=1 parallel.pipeline=4"),
        (["tiny", "xlnet", "objective.memory=true"], "positions=relative"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        configured(*arguments)


def test_what_needs_the_data_is_refused_before_anything_is_written(corpus, tmp_path):
    refusals = {
        "multiple of 2 processes": small(corpus, parallel__tensor=2),
        "max_positions is 16": small(corpus, model__max_positions=16),
        "no prepared corpus": small(tmp_path / "nowhere"),
        "stream": small(corpus, "xlnet", objective__memory=True, model__positions="relative"),
    }
    for message, config in refusals.items():
        with pytest.raises(UserError, match=message):
            train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="is not a run"):
        train(small(corpus), corpus)


def test_yaml_has_no_surprises(tmp_path):
    assert parse_yaml("[1e-4, 12:00:00, no, 010]", "text") == [0.0001, "12:00:00", "no", 10]
    for content, message in {
        "train:\n  steps: 1\n  steps: 2\n": 'line 3: found duplicate key "steps"',
        "format: 2\n": "format 2",
        "a: !!python/object/apply:os.getcwd []\n": "Bad YAML",
        "- 1\n": "not a list",
    }.items():
        (tmp_path / "bad.yaml").write_text(content)
        with pytest.raises(UserError, match=message):
            load_config("tiny", tmp_path / "bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_bytes("tracking:\r\n  name: café\r\n".encode(encoding))
    assert load_config("tiny", tmp_path / "mine.yaml").tracking.name == "café"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "final_lr": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine"}, [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "wsd", "decay": 0.5}, [0.5, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_learning_rates(settings, expected):
    optimizer = AdamW(lr=1, warmup=1 / 3, **settings)
    assert list(map(optimizer.learning_rate, range(6), itertools.repeat(6))) == pytest.approx(
        expected, abs=1e-6
    )


def test_srun_tasks_are_ranks_and_a_batch_script_is_not(monkeypatch):
    assert [first_host(nodes) for nodes in ("a,b", "gpu[07-09,12],fat1", "r[1,3]n[01-04]")] == [
        "a",
        "gpu07",
        "r1n01",
    ]
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"JOB_ID": "7", "NTASKS": "8", "PROCID": "5", "LOCALID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert launcher_variables()["WORLD_SIZE"] == "1"
    for name, value in {"STEP_ID": "0", "STEP_NUM_TASKS": "8", "STEP_NODELIST": "n[3-4]"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("RANK", "0")  # inherited from the process that called sbatch
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert launcher_variables().items() >= {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}.items()
