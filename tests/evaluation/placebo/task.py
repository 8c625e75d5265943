"""A corpus that holds a task to learn and a placebo, and a model of each kind that is trained on it.

A document is a cue of one letter and then one of four answers. After most cues the answer is always the same.
After a placebo's cue it is drawn at random, so nothing can beat 1 in 4 unless it is shown part of the answer.
Any token of an answer gives all the others away.
"""

from dataclasses import dataclass

import numpy as np
import torch

import ambilm
from ambilm.document import Document
from ambilm.example import Example, Targets, pack
from ambilm.models.batch import Batch
from ambilm.models.weights import initial_weights
from ambilm.objectives import Context, objective_from
from ambilm.objectives.validation import draw_row
from tests.evaluation.references import END, save_gpt2
from tests.huggingface.samples import save_hf_model
from tests.runs.stored import checkpoint, tokenizer

CHANCE = 0.25
_TOKENS = ("dog", "old", "river", "small")
_WORDS = ("dogQ", "oldX", "riverY", "smallZ")


@dataclass(frozen=True)
class Form:
    """Answers of one length in tokens, with a cue for each of them and one for the placebo."""

    tokens: int
    answers: tuple[str, ...]
    cues: str
    placebo_cue: str

    def questions(self, learnt):
        """Each answer once, as (cue, answer)."""
        return list(zip(self.cues if learnt else self.placebo_cue * 4, self.answers, strict=True))

    def texts(self, learnt):
        return [f"{cue} {answer}" for cue, answer in self.questions(learnt)]


TOKEN = Form(1, _TOKENS, "BCDE", "F")
WORD = Form(2, _WORDS, "GHIJ", "K")
PHRASE = Form(3, tuple(f"{token} {word}" for token, word in zip(_TOKENS, _WORDS, strict=True)), "LMNO", "P")
CORPUS = [text for form in (TOKEN, WORD, PHRASE) for learnt in (True, False) for text in form.texts(learnt)]

# A model that only ever saw a few masks at a time would not know a whole answer's worth of them.
_RATES = {"mask_rate": 0.75, "final_mask_rate": 0.35}
_BERT = {"name": "bert", "sentence_task": False, "random_rate": 0, "keep_rate": 0, **_RATES}
_CAUSAL, _MNTP = {"name": "nxtuni"}, {"name": "mntp", **_RATES}
OBJECTIVES = {
    "nxtuni": _CAUSAL,
    "nxtpre": {"name": "nxtpre"},
    **{name: {"name": name, **_RATES} for name in ("mskuni", "mskbi")},
    **{name: {"name": name, "mask_rate": 0.3, "causal_rate": 0.5} for name in ("hybuni", "hybpre")},
    "bert": _BERT,
    "mntp": _MNTP,
    "diffusion": {"name": "diffusion"},
    "xlnet": {"name": "xlnet", "spans": False, **_RATES},
    "unilm": {**_BERT, "name": "unilm", "shares": {"seq2seq": 0, "right_to_left": 0, "left_to_right": 3}},
    "fim": {"name": "fim", "suffix_first_rate": 0, "fim_rate": 0.7},
    "ul2": {"name": "ul2", "denoisers": [(8, 0.6)], "suffix_rate": 0, "sentinels": 1},
    "mixture": {
        "name": "mixture",
        "parts": {"causal": {"objective": _CAUSAL}, "masked": {"objective": _MNTP}},
    },
    "imported gpt2": _CAUSAL,
    "imported bert": _BERT,
}
_STEPS = dict.fromkeys(OBJECTIVES, 250) | {"nxtuni": 100, "nxtpre": 100, "imported gpt2": 100, "xlnet": 400}
_START = {"init_std": 0.15}


def trained_model(name, folder):
    """A loaded model of one layer, whose weights are then trained in place by a plain loop."""
    model = ambilm.load(_untrained(name, folder))
    transformer, spec = model.transformer, model.spec
    start = initial_weights(spec.model_copy(update={"config": spec.config.model_copy(update=_START)}), 0)
    for key, parameter in transformer.named_parameters():
        parameter.data.copy_(transformer.placement.shard(start[key], transformer.parameter_specs[key]))

    optimizer = torch.optim.Adam(transformer.parameters(), 1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(2 - 2 * step / _STEPS[name], 1))
    for example in _examples(name, spec):
        optimizer.zero_grad()
        transformer(Batch(example, spec, transformer.placement, transformer.device))[0].backward()
        optimizer.step()
        schedule.step()
    return model


def _untrained(name, folder):
    if name == "imported gpt2":
        save_gpt2(folder, n_layer=1, n_embd=32)
    elif name == "imported bert":
        tokenizer().save(folder)
        size = {"num_hidden_layers": 1, "hidden_size": 32, "max_position_embeddings": 48}
        save_hf_model(folder, "BertForMaskedLM", vocab_size=tokenizer().vocabulary.size, **size)
    else:
        layers = {"objective": OBJECTIVES[name], "model": {"positions": "learned", "dropout": 0}}
        checkpoint(folder, layers, depth=1, seq_len=24)
    return folder


def _examples(name, spec):
    """Each step's batch, which is the whole corpus twice."""
    objective, rng = objective_from(OBJECTIVES[name]), np.random.default_rng(0)
    documents = list(tokenizer().documents(CORPUS))
    # These two are scored both with a start token and without one, as they would meet text in a stream.
    documents += map(_after_end_token, documents.copy()) if name in ("xlnet", "imported gpt2") else documents
    if name == "xlnet":  # it cuts every document in two, at the start of a sentence if there is one
        documents = list(map(_with_second_sentence, documents))
    for step in range(_STEPS[name]):
        progress = step % 5 / 4  # so that the mask rate goes up and down
        context = Context(tokenizer().vocabulary, [], None, progress, spec.added_tokens)
        if name == "imported gpt2":
            yield pack([_next_tokens(np.append(each.tokens, END)) for each in documents])
        else:
            yield draw_row(objective, documents, context, rng)


def _after_end_token(document):
    first = np.arange(len(document) + 1) == 0
    return Document(document.id, np.append(END, document.tokens), np.append(True, document.word_start), first)


def _with_second_sentence(document):
    starts = (np.append(each, True) for each in (document.word_start, document.sentence_start))
    return Document(document.id, np.append(document.tokens, END), *starts)


def _next_tokens(tokens):
    return Example.of(tokens[:-1], {"token": Targets.of(np.arange(len(tokens) - 1), tokens[1:])})
