"""Says what a model is and how good it is, for the README of a shared or exported folder."""

import textwrap

from ..checkpoints.description import Description
from ..data.corpus_log import overlap_sentence
from ..nn.weight_specs import count_parameters
from ..vocabulary import Vocabulary
from .new_model import NewModel

_TOKEN_NAMES = {"word": "words", "char": "characters", "byte": "bytes", "bpe": "subwords"}
_LINE_WIDTH = 100


def describe_model(model: NewModel) -> str:
    """Returns two paragraphs of Markdown: the model's size, and its score."""
    config = model.description.model
    size = (
        f"This model has {count_parameters(config):,} parameters in {layer_count(model)} of"
        f" width {config.d_model}. Its vocabulary has {config.vocab_size:,}"
        f" {token_name(model.vocabulary)}. It continues a text in the style of its training text,"
        " and says how probable a text is. It does not follow instructions."
    )
    paragraphs = [size, _describe_score(model.description)]
    return "\n\n".join(textwrap.fill(paragraph, _LINE_WIDTH) for paragraph in paragraphs)


def layer_count(model: NewModel) -> str:
    layers = model.description.model.n_layer
    return "1 layer" if layers == 1 else f"{layers} layers"


def token_name(vocabulary: Vocabulary | None) -> str:
    """Returns what the model's tokens are, in the plural."""
    if vocabulary is None:
        return "tokens"
    return "token ids" if vocabulary.holds_ids else _TOKEN_NAMES[vocabulary.kind]


def example_prompt(vocabulary: Vocabulary | None) -> str:
    return "0 1" if vocabulary and vocabulary.holds_ids else "Once"


def _describe_score(description: Description) -> str:
    score = description.score
    if score is None:
        return "No score is recorded for these weights."
    text = (
        f"After {score.step:,} steps of training, its loss on the valid split was {score.loss:.4f}"
        f" nats per token, which is a perplexity of {score.perplexity:.2f}"
    )
    if score.bits_per_byte is not None:
        text += f", or {score.bits_per_byte:.4f} bits per byte"
    return f"{text}. {overlap_sentence(description.corpus.get('settings', {}), 'valid')}"
