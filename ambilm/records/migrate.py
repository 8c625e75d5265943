"""How the records of earlier releases are opened. No other module knows what those releases stored.

A migration is a pure function from a record's stored values to those of the current format, and it runs each
time that the record is read. No file is rewritten, so a kill loses nothing, a read-only folder opens, and a
job that an earlier release queued still finds its files as it expects them.

Two commits were released as 0.1.0, and both marked all their records as format 1. The "first release" below
is 9eeca77, whose records have fewer keys, and the "second release" is c5c86df.

This module works on plain values and imports no other record, so that each of those can import it.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

_RELEASED_VERSION = "0.1.0"

# Corpora


def manifest(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a corpus's manifest up to format 2."""
    values = dict(stored)
    if values["format"] > 1:
        return values
    return values | {"format": 2, "ambilm_version": _RELEASED_VERSION}


def preparation_plan(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Bring the plan of an unfinished preparation up to format 2.

    Format 1 did not record its URLs' queries, so they are taken to be those of the plan that is `wanted` now.
    """
    values = dict(stored)
    if values["format"] > 1:
        return values
    return values | {
        "format": 2,
        "ambilm_version": _RELEASED_VERSION,
        "source queries": wanted["source queries"],
    }


# Results

_PATH_SETTINGS = ("data", "dev", "shots_from", "candidates")
"""The settings of the first release that name a file or a second model."""
_LOWER_IS_BETTER = re.compile("perplexity|bits_per|loss|rmse|brier|(^|/)ter$")
"""The first release had only its own metrics and lm-eval's, of which these are better when they are low."""


def result(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a result up to format 2."""
    values = dict(stored)
    if "scorer_revision" not in values:
        values["told"] = _told_by_kind(values)
    if values["format"] > 1:
        return values
    values |= {"format": 2, "ambilm_version": _RELEASED_VERSION}
    if "higher_is_better" not in values:
        names = [name for name in values.get("metrics", ()) if not name.endswith("_stderr")]
        values["higher_is_better"] = {name: not _LOWER_IS_BETTER.search(name) for name in names}
        values["log_scale"] = [name for name in names if "perplexity" in name]
    if "provenance" not in values:
        values["provenance"] = _provenance_from_settings(values.get("settings"))
    else:
        values["provenance"] = _with_any_query(values["provenance"])
    if not _are_baselines(values.setdefault("baselines", {})):
        values["plugin_baselines"] = values["baselines"]  # a plugin could use the key for a detail of its own
        values["baselines"] = {}
    if values.get("evaluation") == "perplexity":
        values.pop("perplexity", None)  # a copy of the headline
    values.setdefault("stderr_by", "item")
    values.setdefault("settings", {})
    return values


def _told_by_kind(result: Mapping[str, Any]) -> list[str]:
    """Work out what a model was shown, for a result that is older than the record of that."""
    kind, settings = result.get("kind"), result.get("settings", {})
    if result.get("evaluation") == "infill":
        if kind == "exact" and settings.get("span", 1) != 1:  # it wrote the span after a prompt
            return []
        return ["candidates", "length"] if "candidates" in settings else ["length"]
    if kind == "pseudo" or (kind == "within_word" and _scored_answers(result)):
        return ["length", "rest_of_answer"]
    return ["length"] if kind in ("bound", "given_length", "within_word") else []


def _scored_answers(result: Mapping[str, Any]) -> bool:
    """Tell whether a result is of suffixes or answers, and not of whole texts or of BLiMP's sentences."""
    if result.get("evaluation") == "perplexity":
        return "suffix" in result.get("settings", {})
    # Of the layouts of a file of questions, only BLiMP's has neither of these metrics.
    has_contexts = "acc_norm" in result.get("metrics", {}) or "perplexity" in result.get("metrics", {})
    return has_contexts or result.get("evaluation") != "zeroshot" or "data" not in result.get("settings", {})


_GAP_WRITERS = {"fim", "ul2"}
_WITHOUT_MASKS = {*_GAP_WRITERS, "nxtuni", "nxtpre", "gpt2", "mixture", "schedule"}


def wrote_into_gaps(objective: Mapping[str, Any]) -> bool:
    """Tell whether a run's stored objective answers infilling after a prompt, and never at a mask.

    An earlier result of one-token gaps does not say which, and only masks told the model the gap's length.
    """
    names = set(re.findall(r'"name": "([^"]*)"', json.dumps(objective)))
    return bool(names & _GAP_WRITERS) and names <= _WITHOUT_MASKS


def _provenance_from_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The first release kept only a result's settings, with the paths of its inputs among them."""
    if settings is None:
        return {"weights": None, "inputs": {}, "settings": None}
    inputs = {key: None for key in _PATH_SETTINGS if key in settings}
    others = {key: value for key, value in settings.items() if key not in inputs}
    return {"weights": None, "inputs": inputs, "settings": others}


def _with_any_query(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The second release knew remote data by its URL without the query. `?*` stands for whichever it had."""
    inputs = provenance.get("inputs")
    if not isinstance(inputs, dict):
        return dict(provenance)  # its reader names the damage
    marked = {key: f"{value}?*" if "://" in str(value) else value for key, value in inputs.items()}
    return {**provenance, "inputs": marked}


def _are_baselines(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    for entry in value.values():
        match entry:
            case {"value": int() | float(), "name": "unigram" | "chance" | "majority", **rest} if not rest:
                continue
        return False
    return True


def had_another_prompt(details: Mapping[str, Any], layout: str | None) -> bool:
    """Tell whether the first release read a file of questions otherwise than in today's `layout`.

    It took ARC for OpenBookQA, and put no `Answer:` after llm-foundry's questions.
    """
    return layout is not None and details.get("tasks") != [layout]


_INDEX_BEGINS = b'\n  "packed_scores": {\n    "metrics": {'
_ARRAYS_BEGIN = b'    "arrays": [\n'
_ARRAYS_END = re.compile(rb'\n    \]\n  \}(,\n  "in_study": true)?\n\}\n\Z')


def result_without_arrays(file: Path) -> bytes:
    """Return a result's JSON, without reading the item scores that the second release kept inside it.

    Those are tens of megabytes for a large holdout. That release indented its JSON and put them last, so the
    lines before them and the end of the file are the whole header. Any other file is returned as it is.
    """
    with file.open("rb") as stream:
        lines = []
        for line in stream:
            lines.append(line)
            if line == _ARRAYS_BEGIN:
                break
        head, position = b"".join(lines), stream.tell()
        if _INDEX_BEGINS in head:
            stream.seek(max(stream.seek(0, os.SEEK_END) - 64, position))
            end = _ARRAYS_END.search(stream.read())
            if end:
                return head + end[0]
        stream.seek(position)
        return head + stream.read()


# Runs and checkpoints


MODEL_KEYS = frozenset(
    {
        *("layers", "width", "heads", "kv_heads", "mlp_width", "activation", "bias", "dropout", "init_std"),
        *("norm", "norm_placement", "norm_eps", "embedding_norm", "head_transform"),
        *("positions", "max_positions", "rotary_base", "segment_types", "output_bias", "tied_output"),
    }
)
"""The keys of `model` that every release has stored. Older runs lack the keys that came later."""


RELEASED_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "tiny": {
        "model": {"layers": 4, "width": 64, "heads": 4, "init_std": 0.07},
        "train": {"steps": 600, "global_batch": 16},
        "optimizer": {"lr": 3e-3, "warmup": 0.1},
    }
}
"""What the presets that have changed stood for in 0.1.0. The command that began a run then resumes it."""

RELEASED_DEMOS = frozenset(
    {
        "52255ec9a106a7217bff7b384a08f7170940369b541f34f6aa10ccd56f0db945",
        "c30cbdec527d657952c4173e162ffacb0825a16ad98f059c1da230f1a78eef94",
    }
)
"""The SHA-256 of each study file that 0.1.0's demo went on with, less the lines that hold its paths."""


def lacks_embedding_std(model_keys: Collection[str]) -> bool:
    """Tell whether 0.1.0 stored this `model` section. It drew the token embeddings with `init_std`."""
    return MODEL_KEYS.issubset(model_keys) and "embedding_std" not in model_keys


def value_of_later_setting(field: FieldInfo) -> Any:
    """Return, as JSON, the value that a setting had in the releases before it was added: its default."""
    if field.is_required():
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True))


def saved_without_a_record(results: Path) -> bool:
    """Tell from a run's results that it had a checkpoint, of which the first release kept no note."""
    return any(results.glob("*.json"))


def corpus_ids(stored: Sequence[str] | None) -> list[dict[str, Any]] | None:
    """Format 1 of checkpoints and of tuned choices spelled each corpus as "corpus FINGERPRINT at SHARE"."""
    if stored is None:
        return None
    corpora = []
    for text in stored:
        _, fingerprint, _, share = text.split()
        corpora.append({"fingerprint": fingerprint, "share": float(share)})
    return corpora


def checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a checkpoint's record up to format 2."""
    values = dict(stored)
    if values["format"] > 1:
        return values
    return values | {"format": 2, "ambilm_version": _RELEASED_VERSION, "data": corpus_ids(values.get("data"))}


# Runs in MLflow


def mlflow_history_to_read(latest: Collection[str], sending: Collection[str], has_sent_tag: bool) -> set[str]:
    """Return the metrics whose history must be read, so that no point is sent to MLflow twice.

    Those are the ones that are about to be sent again. But the first release left no tag to say how far it
    had come, so the whole history of its runs is read, once.
    """
    return set(latest) & set(sending) if has_sent_tag else set(latest)


def mlflow_lacks_chart(latest: Mapping[str, float], chart: str) -> bool:
    """Tell whether a release sent a run's `val_loss` without the copy of it that is called `chart`."""
    return latest.get("val_loss") != latest.get(chart)


# Fine-tunings


def finetuning(stored: Mapping[str, Any], result_file: Path) -> dict[str, Any]:
    """Bring the manifest of a fine-tuning folder up to format 2.

    Format 1 knew its data only by the parsed items. The second release's result has the files' fingerprints,
    so a grid that it finished is known by those too.
    """
    if stored["format"] > 1:
        return dict(stored)
    settings = {key: value for key, value in stored.items() if key not in _NO_FINETUNE_SETTINGS}
    settings["tags"] = settings.get("tags") or []
    made = _provenance_in(result_file)
    inputs, encoding = made.get("inputs", {}), made.get("settings", {}).get("encoding")

    def data_id(items: str, *keys: str) -> dict[str, Any]:
        files = {key: inputs[key] for key in keys if key in inputs}
        return {"files": files or None, "encoding": encoding, "items": items}

    return {
        "format": 2,
        "ambilm_version": _RELEASED_VERSION,
        "settings": settings,
        "weights": stored.get("weights") or stored["model"],  # see `first_release_model_id`
        "data": data_id(stored["data"], "data", "dev"),
        "test": data_id(stored["test"], "test") if stored.get("test") else None,
    }


_NO_FINETUNE_SETTINGS = ("format", "model", "weights", "data", "test")


def _provenance_in(result_file: Path) -> dict[str, Any]:
    """Return what a result was made from, or nothing if the file does not say."""
    try:
        return dict(json.loads(result_without_arrays(result_file))["provenance"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return {}


def first_release_model_id(name: str, checkpoint_files: Mapping[str, Any] | None) -> str:
    """Return what the first release's fine-tunings called a model: a digest of its record, or its name."""
    if checkpoint_files is not None:
        return hashlib.sha256(json.dumps(checkpoint_files).encode()).hexdigest()[:32]
    return str(Path(name).resolve()) if Path(name).exists() else name


def task_setup(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a fine-tuned model's setup. The first release never read a row's `instruction`."""
    return {"instructions": False, **stored}


# Studies


def choices(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a study's tuned choices up to format 2."""
    values = dict(stored)
    if values["format"] > 1:
        return values
    objectives = {}
    for name, choice in values["objectives"].items():
        objectives[name] = {**choice, "data": corpus_ids(choice.get("data"))}
    return values | {"format": 2, "ambilm_version": _RELEASED_VERSION, "objectives": objectives}


_MATCHED_TO = re.compile(r"(.+?)('s FLOPs)?(?: × (\S+), with a decay of (\S+))? at (\S+)")


def job(
    receipt: Mapping[str, Any], settings: Mapping[str, Any] | None, configs: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """Bring a job's record up to format 2.

    Format 1 was a receipt that said only who ran the job, and a job that was never queued had none. Its spec
    was its `settings` file. For training, `configs` are those that the run has had, with the latest last.
    """
    values = {key: value for key, value in receipt.items() if key != "after_tuning"}
    budgets = [{"steps": each["train"]["steps"], "matched": matched_budget(each)} for each in configs]
    spec = {"deferred": receipt.get("after_tuning", False), "settings": settings, "budgets": budgets}
    # That release's queued feeder also writes such a receipt for a job whose settings are today's.
    model = (settings or {}).get("model")
    earlier_rules = not isinstance(model, Mapping) or lacks_embedding_std(model)
    return values | spec | {"earlier_rules": earlier_rules, "format": 2, "ambilm_version": _RELEASED_VERSION}


def matched_budget(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Format 1 kept a budget that was matched in FLOPs only as a sentence, in a tag of the run's config."""
    words = _MATCHED_TO.fullmatch(config["tracking"]["tags"].get("matched_to", ""))
    if words is None:
        return None
    reference, in_flops, share, decay, amount = words.groups()
    return {
        "reference": reference,
        "amount": int(amount) if amount.isdecimal() else amount,
        "in_flops": bool(in_flops),
        "share": share,
        "decay": decay,
    }


def final_checkpoint(config: Mapping[str, Any], last_line: Mapping[str, Any]) -> dict[str, Any] | None:
    """Make up the record of a finished run's last checkpoint, but for its model, from its metrics.

    The first release kept no copy of that record, so it went when the checkpoints were deleted.
    """
    if last_line["step"] != config["train"]["steps"]:
        return None
    counters = {"tokens": last_line["tokens"], "flops": last_line["flops"]}
    return {"step": last_line["step"], "config": config, "counters": counters}


def has_moved(old: str, new: str, old_exists: bool) -> bool:
    """Tell whether an input file has only moved, for a result that does not know the file's content.

    Such a result is the first release's. The file must have kept its name, and left its old place.
    """
    return Path(old).name == Path(new).name and not old_exists
