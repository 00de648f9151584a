"""Writes model folders with random weights, and computes their predictions without a KV cache."""

import dataclasses
import json

import numpy as np
import tensorflow as tf

from transformer_xl.checkpoints import bundle
from transformer_xl.checkpoints.description import Description
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.checkpoints.saved_checkpoint import open_checkpoint
from transformer_xl.config.model_options import ContextConfig, DropoutConfig, ModelConfig
from transformer_xl.model import SegmentForward
from transformer_xl.nn.dropout import dropout_seeds_shape, model_dropout
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.padding import PADDING
from transformer_xl.nn.weights import Weights
from transformer_xl.tokenization.bpe import Subwords
from transformer_xl.vocabulary import Vocabulary

WORDS = (
    "<eos> the , . <unk> a in of ( ) @-@ @,@ @.@ 1 000 50 Hello world costs well known shop"
    " cat dog sat ran on mat café 東京"
)
WIKITEXT = Vocabulary.from_words(WORDS.split())  # A few words, spelt as WikiText spells them.
CONTEXT = ContextConfig(tgt_len=4, mem_len=12, same_length=True, clamp_len=9)
_SIZE = {"n_layer": 2, "d_model": 16, "d_embed": 16, "n_head": 2, "d_head": 8, "d_inner": 32}


def subwords():
    """Returns a vocabulary of the 256 bytes and a few subwords."""
    text = "the cat sat on the mat. a dog ran to the shop, and the dog sat.\n" * 4
    return Vocabulary.from_subwords(Subwords.train([text], 280))


def write_model(path, vocabulary=WIKITEXT, context=CONTEXT, *, biases=None, **changes):
    """Writes a model folder with random weights, and returns its path.

    `changes` replace fields of the `ModelConfig`. `biases` maps tokens to their bias in the
    softmax, to make them likely or unlikely. Those tokens must be in the softmax's head.
    """
    size = len(vocabulary)
    config = ModelConfig(**_SIZE, untie_r=True, vocab_size=size, cutoffs=(0, 8, 16, size))
    config = dataclasses.replace(config, **({"div_val": 2} | changes))
    generator = np.random.default_rng(0)

    def random_values(name, spec):
        mean = 1 if spec.init == "ones" else 0
        values = generator.normal(mean, 0.25, spec.shape)
        if biases and name.endswith("cutoff_0/b"):
            for token, bias in biases.items():
                values[vocabulary.ids[token]] = bias
        return values

    weights = Weights(config, random_values)
    path.mkdir(parents=True, exist_ok=True)
    folder = ModelFolder(path)
    folder.add(1, lambda prefix: bundle.write(prefix, {"": weights}, {"global_step": 1}))
    folder.describe(Description(config, context, vocabulary.fingerprint))
    vocabulary.save(path)
    return path


def write_trained(path, vocabulary, dataset="custom", **changes):
    """Does what `write_model` does, but the folder also says that it was trained on `dataset`.

    It looks like a folder of an earlier release, whose words are in the order of its training text.
    """
    folder = ModelFolder(write_model(path, vocabulary, **changes))
    description = dataclasses.replace(
        folder.description(), training={"train_steps": 1}, corpus={"settings": {"dataset": dataset}}
    )
    folder.describe(description)
    return path


class UncachedModel:
    """Runs a model on a whole text as one segment, with the forward pass of training.

    The text starts on a memory of `mem_len` zeros, and may have up to `length` tokens. With a
    memory, every token sees the `mem_len` tokens before it. Without one, it sees the whole text.
    """

    def __init__(self, folder, mem_len, length=64):
        self.model = open_checkpoint(folder, lambda saved: saved.model(Execution()))
        clamp_len = ModelFolder(folder).description().context.clamp_len
        self.context = ContextConfig(length, mem_len, same_length=mem_len > 0, clamp_len=clamp_len)
        self._forward = tf.function(self._hidden_and_log_probs, autograph=False)

    def __call__(self, ids):
        """Returns the hidden state after each id, and the log-probabilities of all next tokens."""
        padded = np.pad(np.int32(ids), (0, self.context.tgt_len - len(ids)))
        hidden, log_probs = self._forward(padded[None])
        return hidden.numpy()[: len(ids)], log_probs.numpy()[: len(ids)]

    def log_probs(self, ids):
        """Returns the log-probability of each id but the first."""
        _, all_log_probs = self(ids)
        return all_log_probs[np.arange(len(ids) - 1), ids[1:]]

    def _hidden_and_log_probs(self, ids):
        model = self.model
        config = model.config
        recent_ids = tf.fill((1, config.ids_before), PADDING)  # Nothing comes before the text.
        matches = model.match_model.find(ids, recent_ids) if model.match_model else None
        inputs = model.embedding.look_up(ids, recent_ids, matches)

        memories = [tf.zeros((1, self.context.mem_len, config.d_model))] * config.n_layer
        seeds = tf.zeros(dropout_seeds_shape(config.n_layer), tf.int64)
        no_dropout = model_dropout(DropoutConfig(0.0), seeds)
        forward = SegmentForward(model, self.context)
        hidden, _ = forward(inputs, model.weights.layers(), memories, no_dropout)

        outputs = model.output_layer.outputs(hidden, matches)
        return hidden, model.output_layer.log_probs(outputs)


def json_lines(text):
    """Parses a command's output, one object per line. NaN and Infinity fail the test."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = text.split("\n")[:-1]  # `splitlines` would also split at characters inside a string.
    return [json.loads(line, parse_constant=refuse) for line in lines]
