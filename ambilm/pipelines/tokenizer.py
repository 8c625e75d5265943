"""A Hugging Face tokenizer with the special tokens that objectives need. Nothing here imports torch."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from ambilm.document import Document, Vocabulary
from ambilm.errors import UserError
from ambilm.example import Bools, Ints
from ambilm.io.atomic import write_atomically
from ambilm.pipelines.boundaries import find_boundaries
from ambilm.pipelines.encoder import Encoded, Encoder
from ambilm.pipelines.tokenizer_files import FILES, read_tokenizer
from ambilm.settings import require_format

FORMAT = 1
_KEPT_KEYS = ("chat_template", "additional_special_tokens", "extra_special_tokens", "truncation_side")
"""Of tokenizer_config.json: ambilm has no use for these, and passes them on to an export."""
_LONG_RUN = re.compile(r"\w{1024}|\W{1024}")
_TRAINED_SPECIALS = ("<s>", "<pad>", "</s>", "<mask>")
SMALLEST = 256 + len(_TRAINED_SPECIALS)
LARGEST = 1 << 24

# The files of GPT-2, BERT and others do not say which token is eos, mask and so on: transformers keeps
# that in its classes. So a role that the config leaves out is found by these usual spellings.
_USUAL_NAMES = {
    "eos": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]"),
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "<|endoftext|>"),
    "sep": ("[SEP]", "<sep>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "mask": ("<mask>", "[MASK]"),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
}


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, and gives it a mask and an end token if it lacks them.

    Encoding never truncates, pads or adds special tokens, and `<mask>` in a text is encoded as ordinary text.
    """

    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any] | None = None) -> None:
        """`backend` may be modified. `config` is the content of tokenizer_config.json."""
        config = config or {}
        if of_model := (config.get("ambilm") or {}).get("added_tokens"):
            backend = _without(backend, of_model)  # an export's, which belong to its model
        backend.no_truncation()
        backend.no_padding()
        size = max(backend.get_vocab(with_added_tokens=True).values(), default=-1) + 1
        ours = config.get("ambilm", {"format": FORMAT, "original_size": size})
        require_format(ours.get("format"), FORMAT, "The tokenizer's config")
        self.original_size: int = ours["original_size"]
        """The size before ambilm added a mask or an end token."""

        roles = _find_roles(backend, config)
        end = roles.setdefault("eos", roles.get("sep", "</s>"))
        roles = {"mask": "<mask>", "cls": end, "sep": end, "bos": roles.get("cls", end), "pad": end} | roles
        if len(set(backend.get_vocab().values())) < size and None in map(backend.token_to_id, roles.values()):
            backend = _with_gaps_filled(backend)
        marked = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        for name in dict.fromkeys([roles["mask"], *roles.values()]):
            if name not in marked:
                lstrip = name == roles["mask"]  # as in RoBERTa: a mask stands for a word and its space
                backend.add_special_tokens([AddedToken(name, special=True, normalized=False, lstrip=lstrip)])
        self._backend, self._roles = backend, roles
        self._kept = {key: config[key] for key in _KEPT_KEYS if config.get(key)}
        self.pad = backend.token_to_id(roles["pad"])
        self._template = backend.post_processor if backend.num_special_tokens_to_add(is_pair=True) else None
        added = backend.get_added_tokens_decoder()
        ids = {token.content: id for id, token in sorted(added.items()) if token.special}
        self.vocabulary = Vocabulary(
            size=max(size, max(added) + 1),
            end=ids[end],
            mask=ids[roles["mask"]],
            cls=ids[roles["cls"]],
            sep=ids[roles["sep"]],
            special=tuple(ids.values()),
        )

    @classmethod
    def load(cls, name_or_path: str | Path) -> Self:
        """From a hub name, a tokenizer.json, or a folder that holds one, itself or under tokenizer/."""
        return cls(*read_tokenizer(str(name_or_path)))

    @classmethod
    def train(cls, texts: Iterable[str], size: int) -> Self:
        """A byte-level BPE of `size` tokens, or fewer if the texts run out of pairs to merge."""
        if not SMALLEST <= size <= LARGEST:
            fix = f"choose a size from {SMALLEST} (the bytes and the special tokens) to {LARGEST:,}"
            raise UserError(f"Cannot train a tokenizer of {size:,} tokens: {fix}.")
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[AddedToken(s, special=True, lstrip=s == "<mask>") for s in _TRAINED_SPECIALS],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(_short_words(texts), trainer)
        return cls(backend)

    def save(self, folder: str | Path) -> None:
        """Write files that `AutoTokenizer` loads.

        The tokenizer's own post-processing template is kept. Without one, a pair of texts becomes
        `cls A sep B sep`, and a single text gets no special tokens.
        """
        cls, sep = self._roles["cls"], self._roles["sep"]
        ours = processors.TemplateProcessing(
            single=["$A"],
            pair=[cls, "$A", sep, "$B:1", f"{sep}:1"],
            special_tokens=list({cls: self.vocabulary.cls, sep: self.vocabulary.sep}.items()),
        )
        self._backend.post_processor = ours if self._template is None else self._template
        types = ["token_type_ids"] if self._roles["cls"] == "[CLS]" else []
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{role}_token": name for role, name in sorted(self._roles.items())},
            "model_input_names": ["input_ids", *types, "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **self._kept,
            "ambilm": {"format": FORMAT, "original_size": self.original_size},
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, FILES[1]), json.dumps(config, indent=2) + "\n")
        write_atomically(Path(folder, FILES[0]), self._backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever they were loaded from."""
        backend = self._backend
        added = sorted((id, token.content) for id, token in backend.get_added_tokens_decoder().items())
        digest = hashlib.sha256(json.dumps([added, astuple(self.vocabulary)]).encode())
        for stage in (backend.normalizer, backend.pre_tokenizer, backend.model):
            digest.update(b"" if stage is None else stage.__getstate__())  # the stage as JSON
        return digest.hexdigest()[:32]

    def encode(self, text: str, markers: bool = False) -> Ints:
        """With `markers`, a special token's spelling is read as that token, as transformers does."""
        return (self._marker_encoder if markers else self._encoder).ids(text)

    def encode_with_offsets(self, text: str) -> tuple[Ints, Ints]:
        """Ids [tokens] and their character spans [tokens, 2]. A span may include the space before a word."""
        return self._encoder.with_offsets(text)

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        """The ids of all texts, concatenated, with flags for word and sentence starts."""
        return self._encoder.batch(texts)

    def documents(self, texts: Iterable[str]) -> list[Document]:
        """One document for each text, with its index as its id."""
        batch = self.encode_batch(list(texts))
        ends = np.cumsum(batch.lengths)
        spans = enumerate(map(slice, ends - batch.lengths, ends))
        tokens, words, sentences = batch.tokens, batch.word_start, batch.sentence_start
        return [Document(index, tokens[span], words[span], sentences[span]) for index, span in spans]

    def word_starts(self, ids: Ints) -> Bools:
        """[tokens]: which begin a word, by the rules of `encode_batch`, but without the text."""
        stream = decoders.DecodeStream(skip_special_tokens=False)
        pieces = [stream.step(self._backend, id) or "" for id in ids.tolist()]
        # A token that ends inside a character adds no text yet. It shares the span of the one that does.
        edges = np.cumsum([0, *map(len, pieces)])
        starts = edges[:-1]
        ends = np.append(edges, edges[-1] + 1)[edges.searchsorted(starts, "right")]
        return find_boundaries("".join(pieces) + "\ufffd", starts, ends, np.zeros(1, np.int64))[0]

    def leading_tokens(self) -> tuple[int, ...]:
        """What the tokenizer's own template puts before a text: Llama's `<s>`, and for GPT-2 nothing."""
        return self._around_text()[0]

    def trailing_tokens(self) -> tuple[int, ...]:
        """What it puts after a text."""
        return self._around_text()[1]

    def _around_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        bare = self._backend.encode("a", add_special_tokens=False)
        encoding = bare if self._template is None else self._template.process(bare)
        start = [*encoding.special_tokens_mask, 0].index(0)
        return tuple(encoding.ids[:start]), tuple(encoding.ids[start + len(bare) :])

    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids`, special tokens included."""
        return str(self._backend.decode(np.asarray(ids, np.int64).tolist(), skip_special_tokens=False))

    def has(self, token: str) -> bool:
        return self._backend.token_to_id(token) is not None

    def token(self, id: int, added: Sequence[str] = ()) -> str:
        """One token for display: its vocabulary entry, decoded if it is byte-level and whole characters.

        `added` are a model's tokens beyond the vocabulary.
        """
        if 0 <= id - self.vocabulary.size < len(added):
            return added[id - self.vocabulary.size]
        entry = str(self._backend.id_to_token(int(id)))
        text = self.decode([id]) if isinstance(self._backend.decoder, decoders.ByteLevel) else entry
        return entry if "\ufffd" in text else text

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._backend.to_str(), frozenset(self.vocabulary.special))

    @cached_property
    def _marker_encoder(self) -> Encoder:
        return Encoder(
            self._backend.to_str(), {id for id in self.vocabulary.special if id >= self.original_size}
        )


def _find_roles(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, str]:
    """Role -> special token, such as "eos" -> "</s>". Roles that the tokenizer lacks are left out."""
    added = {token.content for token in backend.get_added_tokens_decoder().values()}

    def has(name: str) -> bool:
        return backend.token_to_id(name) is not None

    roles = {}
    for role, usual in _USUAL_NAMES.items():
        named = config.get(f"{role}_token")
        named = named.get("content") if isinstance(named, dict) else named
        if isinstance(named, str) and has(named):
            roles[role] = named
        # Where special tokens are declared at all, an undeclared `<s>` is an ordinary piece of HTML.
        elif known := [name for name in usual if (name in added if added else has(name))]:
            roles[role] = known[0]
    return roles


def _without(backend: tokenizers.Tokenizer, added: Sequence[str]) -> tokenizers.Tokenizer:
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["content"] not in added]
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _with_gaps_filled(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The library numbers a new token by counting, so an unused id would give it that of a real word."""
    spec, used = json.loads(backend.to_str()), set(backend.get_vocab(with_added_tokens=True).values())
    own = set(spec["model"]["vocab"].values())
    spec["model"]["vocab"] |= {f"<unused {id}>": id for id in range(max(used)) if id not in used}
    spec["model"]["vocab"] |= {
        each["content"]: each["id"] for each in spec["added_tokens"] if each["id"] not in own
    }
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _short_words(texts: Iterable[str]) -> Iterator[str]:
    """The texts, cut inside any very long word. Training takes time in the square of a word's length."""
    for text in texts:
        edges = [0, *(run.end() for run in _LONG_RUN.finditer(text)), len(text)]
        yield from (text[start:stop] for start, stop in pairwise(edges))
