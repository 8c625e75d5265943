"""What users would run instead of ambilm: transformers' Trainer, and a plain torch loop.

`speed.py` starts this once per measurement. It trains until it is killed, on the text of a prepared corpus
cut into full rows, and writes the same fields to `metrics.jsonl` as ambilm does.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from ambilm.models.config import ModelConfig
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.runs.presets import load_config

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LR, STEPS = 6e-4, 100_000


class Record(transformers.TrainerCallback):
    def __init__(self, out: Path, tokens: int) -> None:
        self.steps = 0
        self.file, self.tokens, self.since = out / "metrics.jsonl", tokens, time.time()

    def on_log(self, *_: object, **__: object) -> None:
        """Called once a step, after the loss has been fetched from the device."""
        now = time.time()
        if DEVICE.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        self.steps += 1
        with self.file.open("a") as file:
            line = {
                "step": self.steps,
                "tokens_per_s": self.tokens / (now - self.since),
                "peak_memory": peak,
                "time": now,
            }
            print(json.dumps(line), file=file)
        self.since = now


def stock_model(peer: str, shape: ModelConfig, words: int, length: int) -> transformers.PreTrainedModel:
    layers, width, heads = shape.layers, shape.width, shape.heads
    if peer == "gpt2":
        off = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
        sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": length}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=words, **sizes, **off))
    if peer == "roberta":
        off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
        sizes |= {"intermediate_size": 4 * width, "max_position_embeddings": length + 2}
        return transformers.RobertaForMaskedLM(transformers.RobertaConfig(vocab_size=words, **sizes, **off))
    off = {"dropout": 0.0, "use_mems_train": False}
    sizes = {"n_layer": layers, "d_model": width, "n_head": heads, "d_inner": 4 * width}
    sizes |= {"d_head": width // heads}
    return transformers.XLNetLMHeadModel(transformers.XLNetConfig(vocab_size=words, **sizes, **off))


def run_trainer(arguments: argparse.Namespace, shape: ModelConfig, rows: Tensor, record: Record) -> None:
    """Its default optimizer is already the fused AdamW."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.data / "tokenizer")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = (
        transformers.DataCollatorForPermutationLanguageModeling(tokenizer)
        if arguments.peer == "xlnet"
        else transformers.DataCollatorForLanguageModeling(tokenizer, mlm=arguments.peer == "roberta")
    )
    settings = transformers.TrainingArguments(
        arguments.out,
        per_device_train_batch_size=arguments.rows,
        gradient_accumulation_steps=arguments.accumulation,
        learning_rate=LR,
        max_steps=STEPS,
        warmup_steps=STEPS // 100,
        weight_decay=0.01,
        bf16=arguments.precision == "bf16",
        use_cpu=DEVICE.type == "cpu",
        torch_compile=arguments.compile,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model = stock_model(arguments.peer, shape, len(tokenizer), rows.shape[1])
    dataset = [{"input_ids": row} for row in rows]
    transformers.Trainer(model, settings, collator, dataset, callbacks=[record]).train()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(hidden)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Plain(nn.Module):
    """A causal model in the fewest lines of torch."""

    def __init__(self, shape: ModelConfig, words: int, length: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(words, shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(length, shape.width))
        blocks = (Block(shape.width, shape.heads) for _ in range(shape.layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(shape.width))

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.body(functional.embedding(tokens, self.words) + self.positions)[:, :-1]
        logits = functional.linear(states, self.words).flatten(0, 1)
        return functional.cross_entropy(logits, tokens[:, 1:].flatten())


def run_plain(arguments: argparse.Namespace, model: Plain, rows: Tensor, record: Record) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LR / 100, fused=arguments.fused or None)
    forward = torch.compile(model) if arguments.compile else model
    batches = itertools.cycle(rows[: len(rows) // arguments.rows * arguments.rows].split(arguments.rows))
    for _ in range(STEPS):
        for batch in itertools.islice(batches, arguments.accumulation):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=arguments.precision == "bf16"):
                loss = forward(batch.to(DEVICE)) / arguments.accumulation
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record.on_log(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["gpt2", "roberta", "xlnet", "plain"])
    for name, kind in {"size": str, "precision": str, "rows": int, "accumulation": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    for name in ("data", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("fused", "compile"):
        parser.add_argument(f"--{name}", action="store_true")
    arguments = parser.parse_args()

    corpus, shape = Corpus.open(arguments.data), load_config(arguments.size).model
    text = np.concatenate([document.tokens for document in corpus.documents("train")]).astype(np.int64)
    rows = torch.from_numpy(text[: len(text) // corpus.seq_len * corpus.seq_len]).view(-1, corpus.seq_len)
    arguments.out.mkdir(exist_ok=True)
    record = Record(arguments.out, arguments.rows * arguments.accumulation * corpus.seq_len)
    if arguments.peer == "plain":
        run_plain(arguments, Plain(shape, corpus.vocabulary.size, corpus.seq_len).to(DEVICE), rows, record)
    else:
        run_trainer(arguments, shape, rows, record)


if __name__ == "__main__":
    main()
