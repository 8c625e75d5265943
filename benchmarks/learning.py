"""Check that `tiny` learns under each objective: every head's held-out loss beside one that needs no context.

    python benchmarks/learning.py --data demo/data

Nothing is set but the objective's name. A word head's baseline is the cross entropy of the training split's
token frequencies on the same targets, helped by copying where the objective leaves targets unmasked. The
sentence head's is the entropy of its labels, near ln 2. Each model is then exported.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from small_runs import ROWS, parser_for

import ambilm
from ambilm.example import head_of, pack
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from ambilm.training.unigram_watch import Predicted, UnigramLoss

OBJECTIVES = ("gpt2", "bert", "unilm", "spanbert", "xlnet", "fim", "ul2", "mntp", "diffusion")
BOOKKEEPING = {"train.validate_rows": ROWS, "data.workers": 0, "tracking.enabled": False}


def baselines(corpus: Corpus, config: ambilm.RunConfig) -> dict[str, float]:
    data = CorpusMix([(corpus, 1.0)])
    loader = Loader(data, config.objective, seed=0, global_batch=1, total_steps=1, lanes=range(1))
    rows = pack(loader.holdout(ROWS))
    found = {}
    for term, targets in rows.targets.items():
        if head_of(term) == "sentence":
            shares = np.bincount(targets.label) / len(targets)
            found[term] = float(-np.log(shares[targets.label]).mean())
        else:
            found[term] = UnigramLoss(data).with_copying(Predicted.of([rows], term))
    return found


def exported_class(run: Path) -> str:
    try:
        return f"`{ambilm.export(run, run / 'exported').architecture}`"
    except ambilm.UserError:
        return "none"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("objectives", nargs="*", default=OBJECTIVES)
    arguments = parser.parse_args()
    print("| Objective | Term | Held-out loss | Baseline | CPU-seconds | Export |\n|---|---|---|---|---|---|")
    for name in arguments.objectives:
        config = ambilm.load_config("tiny", name, data=arguments.data, overrides=BOOKKEEPING)
        expected = baselines(Corpus.open(arguments.data), config)
        with tempfile.TemporaryDirectory() as out:
            began = time.process_time()
            line = ambilm.train(config, out)
            rest = f"{time.process_time() - began:.0f} | {exported_class(Path(out))}"
        for term, baseline in expected.items():
            loss = line.get(f"val_loss/{term}", line["val_loss"])
            print(f"| `{name}` | `{term}` | {loss:.3f} | {baseline:.3f} | {rest} |", flush=True)


if __name__ == "__main__":
    main()
