"""Model folders with random weights, and their distributions from the training forward pass."""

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
from transformer_xl.nn.weights import Weights
from transformer_xl.tokenization.bpe import Subwords
from transformer_xl.vocabulary import Vocabulary

WORDS = (
    "<eos> the , . <unk> a in of ( ) @-@ @,@ @.@ 1 000 50 Hello world costs well known shop"
    " cat dog sat ran on mat café 東京"
)
WIKITEXT = Vocabulary.from_words(WORDS.split())
CONTEXT = ContextConfig(tgt_len=4, mem_len=12, same_length=True, clamp_len=9)


def subwords():
    text = "the cat sat on the mat. a dog ran to the shop, and the dog sat.\n" * 4
    return Vocabulary.from_subwords(Subwords.train([text], 280))


def write_model(path, vocabulary=WIKITEXT, context=CONTEXT, *, biases=None, **changes):
    """`biases` maps tokens of the head to their bias in the softmax."""
    size = len(vocabulary)
    config = ModelConfig(2, 16, 16, 2, 8, 32, True, vocab_size=size, cutoffs=(0, 8, 16, size))
    config = dataclasses.replace(config, **{"div_val": 2} | changes)
    random = np.random.default_rng(0)

    def draw(name, spec):
        values = random.normal(spec.init == "ones", 0.25, spec.shape)
        for token, bias in (biases or {}).items() if name.endswith("cutoff_0/b") else ():
            values[vocabulary.ids[token]] = bias
        return values

    path.mkdir(parents=True, exist_ok=True)
    folder, weights = ModelFolder(path), Weights(config, draw)
    folder.add(1, lambda prefix: bundle.write(prefix, {"": weights}, {"global_step": 1}))
    folder.describe(Description(config, context, vocabulary.fingerprint))
    vocabulary.save(path)
    return path


def write_trained(path, vocabulary, dataset="custom", **changes):
    """As a release left it: with a recipe, and with words in the order of its text."""
    folder = ModelFolder(write_model(path, vocabulary, **changes))
    run = {"training": {"train_steps": 1}, "corpus": {"settings": {"dataset": dataset}}}
    folder.describe(dataclasses.replace(folder.description(), **run))
    return path


class Uncached:
    """Computes a whole text at once, on `mem_len` rows of zeros, with no cache."""

    def __init__(self, folder, mem_len, length=64):
        self.model = open_checkpoint(folder, lambda saved: saved.model(Execution()))
        saved = ModelFolder(folder).description().context
        self.context = ContextConfig(length, mem_len, mem_len > 0, saved.clamp_len)
        self._run = tf.function(self._hidden_and_log_probs, autograph=False)

    def __call__(self, ids):
        """The hidden state and the whole distribution after each id."""
        padded = np.pad(np.int32(ids), (0, self.context.tgt_len - len(ids)))[None]
        return [result.numpy()[: len(ids)] for result in self._run(padded)]

    def log_probs(self, ids):
        """Of each id but the first."""
        return self(ids)[1][np.arange(len(ids) - 1), ids[1:]]

    def _hidden_and_log_probs(self, ids):
        model, context = self.model, self.context
        config = model.config
        recent_ids = tf.fill((1, config.ids_before), -1)
        matches = model.match_model.find(ids, recent_ids) if model.match_model else None
        inputs = model.embedding.look_up(ids, recent_ids, matches)
        memories = [tf.zeros((1, context.mem_len, config.d_model))] * config.n_layer
        seeds = tf.zeros(dropout_seeds_shape(config.n_layer), tf.int64)
        no_dropout = model_dropout(DropoutConfig(0.0), seeds)
        forward = SegmentForward(model, context)
        hidden, _ = forward(inputs, model.weights.layers(), memories, no_dropout)
        return hidden, model.output_layer.log_probs(model.output_layer.outputs(hidden, matches))


def json_lines(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.split("\n")[:-1]]
