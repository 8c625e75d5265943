"""Conversion to and from transformers' checkpoints. Importing this imports neither torch nor transformers."""

from ambilm.huggingface.pretrained import Pretrained, open_pretrained

__all__ = ["Pretrained", "open_pretrained"]
