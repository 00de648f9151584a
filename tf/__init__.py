"""Transformer-XL on TensorFlow.

>>> model = transformer_xl.load("LM-TFM")
>>> model.score("The game began in 2010.").perplexity
>>> model.generate("The game", max_tokens=20, seed=1)

Only the names in `__all__` are public.
"""

from .api import Model, Reader, load, train
from .inference.scoring import Score, Word
from .system.errors import UserError

__all__ = ["Model", "Reader", "Score", "UserError", "Word", "load", "train"]
