"""Through three real layers, a hidden token never moves the logits that predict it."""

from dataclasses import replace

import numpy as np
import pytest

from ambilm.example import head_of
from ambilm.objectives import Context, objective_from
from tests.models.small import VOCABULARY, document_of, small_model

VARIANTS = ["nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre"]
KEEP_SOME_TOKENS = ["bert", "unilm", "spanbert"]
CASES = [
    *((name, "shared") for name in (*VARIANTS, *KEEP_SOME_TOKENS, "gpt2", "xlnet", "diffusion", "mntp")),
    *((name, "modern") for name in ("hybpre", "diffusion", "mntp")),
    ("fim", "shared"),
    ("ul2", "shared"),
    ("bert", "bert"),
    ("xlnet", "xlnet"),
]


@pytest.mark.parametrize(("name", "architecture"), CASES)
def test_changing_a_target_token_leaves_its_logits_alone(name, architecture):
    model, objective, checked = small_model(architecture), objective_from(name), 0
    context = Context(VOCABULARY, [document_of(np.arange(70, 99), id=1)], np.r_[np.zeros(99), 0.5, 0.5])
    if added := objective.needs().tokens[:16]:  # in the place of ids that no document here has
        context = replace(context, vocabulary=replace(VOCABULARY, size=80), added_tokens=added)
    for seed in range(8):
        tokens = np.random.default_rng(seed).permutation(np.arange(10, 33))  # an odd length, and no repeats

        def draw(tokens, seed=seed):
            return objective.example(document_of(tokens), context, np.random.default_rng(seed))

        example = draw(tokens)
        logits = model.logits(example)
        for term, targets in example.targets.items():
            if head_of(term) == "sentence":
                continue
            for index in np.flatnonzero(np.isin(targets.label, tokens))[-4:]:
                if name in KEEP_SOME_TOKENS and targets.label[index] in example.tokens:
                    continue
                edited = draw(np.where(tokens == targets.label[index], 50, tokens))
                assert edited.targets[term].label[index] == 50
                assert model.logits(edited)[term][index].equal(logits[term][index])
                checked += 1
    assert checked >= 10
