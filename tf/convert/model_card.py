"""Says what a model is and how good it is, for the README of a shared or exported folder."""

import textwrap

from ..checkpoints.description import ValidationScore
from ..nn.weight_specs import count_parameters
from ..vocabulary import Vocabulary
from .new_model import NewModel

_TOKEN_NAMES = {"word": "words", "char": "characters", "byte": "bytes", "bpe": "subwords"}
_LINE_WIDTH = 100


def describe_model(model: NewModel) -> str:
    """Returns two paragraphs of Markdown: the model's size, and its score."""
    config = model.description.model
    size = (
        f"This model has {count_parameters(config):,} parameters in {config.n_layer} layers of"
        f" width {config.d_model}. Its vocabulary has {config.vocab_size:,}"
        f" {token_name(model.vocabulary)}. It continues a text in the style of its training text,"
        " and says how probable a text is. It does not follow instructions."
    )
    paragraphs = [size, _describe_score(model.description.score)]
    return "\n\n".join(textwrap.fill(paragraph, _LINE_WIDTH) for paragraph in paragraphs)


def token_name(vocabulary: Vocabulary | None) -> str:
    """Returns what the model's tokens are, in the plural."""
    return _TOKEN_NAMES[vocabulary.kind] if vocabulary else "tokens"


def _describe_score(score: ValidationScore | None) -> str:
    if score is None:
        return "No score is recorded for these weights."
    text = (
        f"After {score.step:,} steps of training, its loss on held-out text was {score.loss:.4f}"
        f" nats per token, which is a perplexity of {score.perplexity:.2f}"
    )
    if score.bits_per_byte is None:
        return f"{text}."
    return f"{text}, or {score.bits_per_byte:.4f} bits per byte."
