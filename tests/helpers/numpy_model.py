"""Transformer-XL in NumPy and float64, written in the plainest way: one token at a time.

The tests compare the product with this model, so it must share no code with the product. That
includes the constants. It has no batches, no relative shift, no mask and no KV cache.
"""

import math
from typing import NamedTuple

import numpy as np

# The changes to `ModelConfig` with which the tests check every way of running the model.
VARIANTS = {
    "nvidia": {},
    "pre_lnorm": {"pre_lnorm": True},
    "gelu": {"activation": "gelu"},
    "ngrams": {"ngram_rows": 11},
    "match_model": {"match_window": 12},
}
ACTIVATIONS = {
    "relu": lambda x: np.maximum(0, x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}
NO_TOKEN = -1  # Stands for the tokens before the start of the text.


def log_softmax(x):
    shifted = x - x.max()
    return shifted - np.log(np.exp(shifted).sum())


# The match model. tf/nn/match_model.py explains it.

MATCH_ORDERS = (0, 1, 2, 4, 8)


class Match(NamedTuple):
    token: int
    recency: float


def find_matches(text, window):
    """Returns a list of matches for each order n.

    A token among the text's last `window` matches if the n tokens before it are the text's last n.
    """
    longest = max(MATCH_ORDERS)
    padded = [NO_TOKEN] * longest + text
    end = len(padded)
    positions = range(max(longest, end - window), end)
    return [
        [
            Match(padded[position], recency(end - 1 - position))
            for position in positions
            if padded[position - order : position] == padded[end - order :]
        ]
        for order in MATCH_ORDERS
    ]


def recency(distance):
    """Returns 1 for the last token, and 1/2 for the 50th before it, rounded to 16 binary places."""
    return round(2**16 * 50 / (50 + distance)) / 2**16


def match_features(matches):
    """Returns whether each order has a match, and then the logarithm of each order's recency."""
    totals = [sum(match.recency for match in of_order) for of_order in matches]
    has_match = [total > 0 for total in totals]
    log_totals = [math.log(total) / 2 if total else 0 for total in totals]
    return 4 * np.array(has_match + log_totals)


class NumpyModel:
    """Reads one text, segment by segment.

    `weights` has the names of a checkpoint, without `transformer/`. The attribute `c` is the
    `ModelConfig`, and `w` has the weights, which a test may change between segments.
    """

    def __init__(self, config, context, weights):
        self.config = config
        self.context = context
        self.weights = {name: np.asarray(value, np.float64) for name, value in weights.items()}
        self.cluster_edges = config.cutoffs or (0, config.vocab_size)
        self.text = []  # The tokens that have been read.
        self.matches = []  # For each of those, what `find_matches` found when it was the last.
        self.memory = [np.zeros((context.mem_len, config.d_model)) for _ in range(config.n_layer)]

    def losses(self, inputs, labels):
        """Reads a segment, and returns -log P(label) for each of its tokens."""
        hidden = self.hidden(inputs)
        positions = zip(hidden, labels, self.matches[-len(inputs) :], strict=True)
        return np.array([-self.log_prob(h, label, matches) for h, label, matches in positions])

    def hidden(self, inputs):
        """Reads a segment, and returns the last layer's output for each of its tokens."""
        hidden = np.array([self.read_token(int(token)) for token in inputs])
        for layer in range(self.config.n_layer):
            layer_inputs = np.concatenate([self.memory[layer], hidden])
            self.memory[layer] = layer_inputs[len(inputs) :]
            hidden = np.array([self.layer(layer, layer_inputs, i) for i in range(len(inputs))])
        return hidden

    # The embedding.

    def read_token(self, token):
        """Adds a token to the text, and returns the first layer's input for it."""
        self.text.append(token)
        self.matches.append(find_matches(self.text, self.config.match_window))

        cluster = self.cluster_of(token)
        row = self.embedding_matrix("adaptive_embed", cluster)[self.index_in_cluster(token)]
        embedded = row @ self.embedding_projection(cluster)
        if self.config.ngram_rows:
            embedded += self.ngram_embedding()
        embedded *= np.sqrt(self.config.d_model)
        if self.config.match_window:
            embedded += match_features(self.matches[-1]) @ self.weights["match_model/input_kernel"]
        return embedded

    def ngram_embedding(self):
        """Returns half the sum of the embeddings of the text's last 2 tokens, last 3, and so on."""
        rows = self.config.ngram_rows  # Each length of n-gram has this many of its own.
        newest_first = self.text[::-1] + [NO_TOKEN] * self.config.ngram_order
        hashed = newest_first[0] + 1
        total = 0
        for index, earlier_token in enumerate(newest_first[1 : self.config.ngram_order]):
            hashed = (hashed * 1_597_334_677 + earlier_token + 1) % (2**31 - 1)
            total += self.weights["ngram_embed/lookup_table"][index * rows + hashed % rows]
        return total / 2

    def cluster_of(self, token):
        return max(cluster for cluster, start in enumerate(self.cluster_edges) if start <= token)

    def index_in_cluster(self, token):
        return token - self.cluster_edges[self.cluster_of(token)]

    def embedding_width(self, cluster):
        return self.config.d_embed // self.config.div_val**cluster

    def embedding_matrix(self, scope, cluster):
        """Returns [tokens of the cluster, width]. With div_val=1, all clusters share one matrix."""
        if self.config.div_val == 1:
            start, end = self.cluster_edges[cluster : cluster + 2]
            return self.weights[f"{scope}/lookup_table"][start:end]
        return self.weights[f"{scope}/cutoff_{cluster}/lookup_table"]

    def has_projection(self, cluster):
        """An embedding as wide as d_model needs none, but --proj_same_dim adds one with div_val."""
        if self.embedding_width(cluster) != self.config.d_model:
            return True
        return self.config.div_val > 1 and self.config.proj_same_dim

    def embedding_projection(self, cluster):
        """Returns [width, d_model]."""
        if not self.has_projection(cluster):
            return np.eye(self.config.d_model)
        if self.config.div_val == 1:
            return self.weights["adaptive_embed/proj_W"]
        return self.weights[f"adaptive_embed/cutoff_{cluster}/proj_W"]

    # A layer.

    def layer(self, layer, inputs, i):
        """Returns a layer's output for the segment's token i. `inputs` start with the memory."""
        attention = f"layer_{layer}/rel_attn"
        feed_forward = f"layer_{layer}/ff"
        query_index = self.context.mem_len + i
        first_key = i if self.context.same_length else 0
        visible = [self.block_input(attention, x) for x in inputs[first_key : query_index + 1]]

        h = self.add_residual(attention, inputs[query_index], self.attend(layer, visible))
        output = self.feed_forward(feed_forward, self.block_input(feed_forward, h))
        return self.add_residual(feed_forward, h, output)

    def attend(self, layer, visible):
        """Returns the attention's output for the last of the `visible` inputs, which sees all."""
        scope = f"layer_{layer}/rel_attn"
        heads = (self.config.n_head, self.config.d_head)
        u = self.weights["r_w_bias"][layer] if self.config.untie_r else self.weights["r_w_bias"]
        v = self.weights["r_r_bias"][layer] if self.config.untie_r else self.weights["r_r_bias"]

        def query_key_and_value(x):
            return (x @ self.weights[f"{scope}/qkv/kernel"]).reshape(3, *heads)

        query, _, _ = query_key_and_value(visible[-1])
        scores = []  # [keys, heads]
        values = []  # [keys, heads, d_head]
        for distance, x in enumerate(reversed(visible)):
            _, key, value = query_key_and_value(x)
            r = (self.position(distance) @ self.weights[f"{scope}/r/kernel"]).reshape(heads)
            content_score = ((query + u) * key).sum(axis=1)
            position_score = ((query + v) * r).sum(axis=1)
            scores.append((content_score + position_score) / np.sqrt(self.config.d_head))
            values.append(value)

        weights = np.exp([log_softmax(of_head) for of_head in np.transpose(scores)])
        by_head = np.einsum("nk,knh->nh", weights, values)
        return by_head.reshape(-1) @ self.weights[f"{scope}/o/kernel"]

    def position(self, distance):
        """Returns the positional encoding of a distance."""
        if self.context.clamp_len > 0:
            distance = min(distance, self.context.clamp_len)
        d_model = self.config.d_model
        angles = [distance * 10000 ** (-2 * k / d_model) for k in range(d_model // 2)]
        return np.concatenate([np.sin(angles), np.cos(angles)])

    def feed_forward(self, scope, x):
        inner = x @ self.weights[f"{scope}/layer_1/kernel"] + self.weights[f"{scope}/layer_1/bias"]
        inner = ACTIVATIONS[self.config.activation](inner)
        return (
            inner @ self.weights[f"{scope}/layer_2/kernel"] + self.weights[f"{scope}/layer_2/bias"]
        )

    def block_input(self, scope, x):
        return self.layer_norm(scope, x) if self.config.pre_lnorm else x

    def add_residual(self, scope, x, output):
        return x + output if self.config.pre_lnorm else self.layer_norm(scope, x + output)

    def layer_norm(self, scope, x):
        normalized = (x - x.mean()) / np.sqrt(x.var() + self.config.layer_norm_epsilon)
        return (
            normalized * self.weights[f"{scope}/LayerNorm/gamma"]
            + self.weights[f"{scope}/LayerNorm/beta"]
        )

    # The adaptive softmax. Cluster 0 is the head, which also has an output for each other cluster.

    def log_prob(self, h, token, matches):
        """Returns log P(token) after the hidden state `h`."""
        in_head = self.cluster_log_probs(0, h, matches)[self.output_for(0, token)]
        cluster = self.cluster_of(token)
        if cluster == 0:
            return in_head
        in_tail = self.cluster_log_probs(cluster, h, matches)[self.output_for(cluster, token)]
        return in_head + in_tail

    def output_for(self, cluster, token):
        """Returns the index of the cluster's output that stands for a token, or None."""
        own_cluster = self.cluster_of(token)
        if own_cluster == cluster:
            return self.index_in_cluster(token)
        if cluster == 0:
            return self.cluster_edges[1] + own_cluster - 1
        return None

    def cluster_log_probs(self, cluster, h, matches):
        """Returns the distribution over a cluster's outputs, with the match model's votes."""
        log_probs = log_softmax(self.logits(cluster, h))
        if not self.config.match_window:
            return log_probs
        mixture = np.exp(log_probs)
        for gate, of_order in zip(self.gates(cluster, h, matches), matches, strict=True):
            for match in of_order:
                output = self.output_for(cluster, match.token)
                if output is not None:
                    mixture[output] += gate * match.recency
        return np.log(mixture / mixture.sum())

    def gates(self, cluster, h, matches):
        """Returns what a match of each order is worth. The head has gates of its own."""
        inputs = np.concatenate([h, match_features(matches)])
        log_gates = inputs @ self.weights["match_model/gate_kernel"] - 4
        by_level = log_gates.reshape(-1, len(MATCH_ORDERS))
        level = 0 if cluster == 0 else 1
        return np.exp(np.minimum(by_level[level], 20))

    def logits(self, cluster, h):
        """Returns the logits of the cluster's tokens. In the head, the other clusters follow."""
        x = self.softmax_projection(cluster) @ h
        matrix_scope = "adaptive_embed" if self.config.tie_weight else "adaptive_softmax"
        scope = f"adaptive_softmax/cutoff_{cluster}"
        bias = self.weights[f"{scope}/b" if self.config.cutoffs else "adaptive_softmax/bias"]
        of_tokens = self.embedding_matrix(matrix_scope, cluster) @ x + bias
        has_tails = len(self.cluster_edges) > 2
        if cluster > 0 or not has_tails:
            return of_tokens
        of_tails = self.weights[f"{scope}/cluster_W"] @ x + self.weights[f"{scope}/cluster_b"]
        return np.concatenate([of_tokens, of_tails])

    def softmax_projection(self, cluster):
        """Returns [width, d_model]."""
        is_shared = not self.config.cutoffs or (
            cluster > 0 and self.config.proj_share_all_but_first
        )
        if is_shared or not self.has_projection(cluster):
            return self.embedding_projection(cluster)
        return self.weights[f"adaptive_softmax/cutoff_{cluster}/proj"]
