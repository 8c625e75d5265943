"""Conversion to and from transformers' checkpoints. Importing this imports neither torch nor transformers."""

from ambilm.models.huggingface.pretrained import Pretrained, open_pretrained

__all__ = ["Pretrained", "open_pretrained"]
