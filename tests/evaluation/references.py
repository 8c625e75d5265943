"""Probabilities straight from the definitions, one dense pass at a time, without ambilm's scorer."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from ambilm.exporting.export import export
from tests.huggingface.samples import save_hf_model
from tests.reference import reference_logits
from tests.runs.stored import tokenizer

END, MASK, CLS, SEP = (getattr(tokenizer().vocabulary, name) for name in ("end", "mask", "cls", "sep"))


def encode(text):
    return tokenizer().encode(text).tolist()


def dense(model, tokens, n_bidir=0, positions=None):
    """[slots, vocabulary] log-probabilities under the paper's rule: i sees j when j <= max(i, n_bidir)."""
    slots = range(1, len(tokens) + 1)
    row = SimpleNamespace(
        tokens=tokens,
        positions=positions or range(len(tokens)),
        document=[0] * len(tokens),
        reveal=list(slots),
        horizon=[max(i, n_bidir) for i in slots],
    )
    return reference_logits(_weights(model), model.spec.config, row).double().log_softmax(1)


def next_token_loss(model, tokens, first=0, n_bidir=0):
    chances = dense(model, [END, *tokens], n_bidir)
    return -sum(chances[place, tokens[place]].item() for place in range(first, len(tokens)))


def moved_mask(model, tokens, at, r_bidir):
    """The token `at` is masked and moved to the end."""
    slots = [END, *tokens[:at], *tokens[at + 1 :], MASK]
    positions = [place for place in range(len(slots)) if place != at + 1] + [at + 1]
    return dense(model, slots, round(r_bidir * len(slots)), positions)[-1]


def masked(tokens, *hidden):
    return [MASK if place in hidden else token for place, token in enumerate(tokens)]


def unilm_next(model, source, target):
    """transformers' BERT on `[CLS] source [SEP] target [MASK]`, or without a source `[CLS] target [MASK]`."""
    head = [CLS] if source is None else [CLS, *source, SEP]
    tokens = [*head, *target, MASK]
    types = [2] * len(tokens) if source is None else [4] * len(head) + [5] * (len(target) + 1)
    sees = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    sees[:, : len(head)] = True
    inputs = {"token_type_ids": torch.tensor([types]), "attention_mask": sees[None, None]}
    return stock(model)(torch.tensor([tokens]), **inputs).logits[0, -1].double().log_softmax(0)


def xlnet_next(model, prompt, written):
    """transformers' XLNet, where the prompt is context and what follows it is in left-to-right order."""
    tokens = [END, *prompt, *written, 0]
    blind = torch.ones(len(tokens), len(tokens)).triu()
    blind[:, : len(prompt) + 1] = 0
    inputs = {"perm_mask": blind[None], "target_mapping": torch.eye(len(tokens))[None, -1:]}
    output = stock(model)(torch.tensor([tokens]), token_type_ids=torch.zeros(1, len(tokens)).long(), **inputs)
    return output.logits[0, 0].double().log_softmax(0)


def _xlnet_gap(model, tokens, at):
    slots = torch.tensor([[*tokens, SEP, CLS]])
    n = slots.shape[1]
    blind, types = torch.zeros(1, n, n), torch.tensor([[0] * (n - 1) + [2]])
    blind[:, :, [at, n - 2, n - 1]] = 1
    output = stock(model)(
        slots, token_type_ids=types, perm_mask=blind, target_mapping=torch.eye(n)[None, [at]]
    )
    return output.logits[0, 0].log_softmax(0)


def _bert_gap(model, tokens, at):
    return stock(model)(torch.tensor([[CLS, *masked(tokens, at), SEP]])).logits[0, at + 1].log_softmax(0)


GAPS = {
    "mskbi": lambda model, tokens, at: moved_mask(model, tokens, at, 1),
    "mskuni": lambda model, tokens, at: moved_mask(model, tokens, at, 0),
    "hybuni": lambda model, tokens, at: moved_mask(model, tokens, at, 0),
    "hybpre": lambda model, tokens, at: moved_mask(model, tokens, at, 1),
    "diffusion": lambda model, tokens, at: dense(model, [END, *masked(tokens, at)], 99)[at + 1],
    "mntp": lambda model, tokens, at: dense(model, [END, *masked(tokens, at)], 99)[at],
    "gpt-bert": lambda model, tokens, at: dense(model, [END, *masked(tokens, at)], 99)[at],
    "bert-base": _bert_gap,
    "bert-base unilm": _bert_gap,
    "bert-base spanbert": _bert_gap,
    "xlnet-base": _xlnet_gap,
}
"""By presets: the log-probabilities of the token at one place, given all the others."""


@cache
def stock(model):
    exported = export(model.stored.name, Path(f"{model.stored.name}-export"))
    return getattr(transformers, exported.architecture).from_pretrained(exported.path).requires_grad_(False)


def save_gpt2(folder, **config):
    tokenizer().save(folder)
    ids = {"bos_token_id": END, "eos_token_id": END}
    model = save_hf_model(folder, "GPT2LMHeadModel", vocab_size=tokenizer().vocabulary.size, **ids, **config)
    return model.requires_grad_(False)


@cache
def _weights(model):
    return dict(model.stored.weights())
