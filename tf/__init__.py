"""Transformer-XL on TensorFlow.

>>> model = transformer_xl.train("book.txt", "model")  # Or transformer_xl.load("model").
>>> model.evaluate(split="test").bits_per_byte
>>> model.score("The game began in 2010.").perplexity
>>> model.generate("The game", max_tokens=20, seed=1)

Only the names in `__all__` are public.
"""

from .api import Model, Reader, load, train
from .inference.evaluation import Evaluation
from .inference.scoring import Score
from .inference.word_surprisal import Word
from .system.errors import UserError

__all__ = ["Evaluation", "Model", "Reader", "Score", "UserError", "Word", "load", "train"]
