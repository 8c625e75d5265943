"""Check that each objective learns: every head's held-out loss beside the baseline that ignores the text.

    python benchmarks/learning.py --data demo/data

A word head's baseline is the cross entropy of the training split's token frequencies on the same targets.
The sentence head's is the entropy of its labels, near ln 2.
"""

import tempfile

import numpy as np
from small_runs import ROWS, SETTINGS, parser_for

import ambilm
from ambilm.example import head_of, pack
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader
from ambilm.training.unigram_watch import UnigramLoss


def baselines(corpus: Corpus, config: ambilm.RunConfig) -> dict[str, float]:
    data = CorpusMix([(corpus, 1.0)])
    loader = Loader(data, config.objective, seed=0, global_batch=1, total_steps=1, lanes=range(1))
    found = {}
    for term, targets in pack(loader.holdout(ROWS)).targets.items():
        if head_of(term) == "sentence":
            shares = np.bincount(targets.label) / len(targets)
            found[term] = float(-np.log(shares[targets.label]).mean())
        else:
            found[term] = UnigramLoss(data)(targets.label)
    return found


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "objectives", nargs="*", default=["gpt2", "bert", "unilm", "spanbert", "xlnet", "fim", "ul2"]
    )
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    print("| Objective | Term | Held-out loss | Baseline |\n|---|---|---|---|")
    for name in arguments.objectives:
        overrides = {"train.steps": arguments.steps, "model.init_std": 0.07}
        config = ambilm.load_config(SETTINGS, name, data=arguments.data, overrides=overrides)
        expected = baselines(Corpus.open(arguments.data), config)
        with tempfile.TemporaryDirectory() as out:
            line = ambilm.train(config, out)
        for term, baseline in expected.items():
            loss = line.get(f"val_loss/{term}", line["val_loss"])
            print(f"| `{name}` | `{term}` | {loss:.3f} | {baseline:.3f} |", flush=True)


if __name__ == "__main__":
    main()
