"""Transformer-XL one query and one key at a time, in float64. It shares no code with ours."""

import math

import numpy as np

# The changes to ModelConfig that every way of running the model is held to.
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


def log_softmax(x):
    return x - x.max() - np.log(np.exp(x - x.max()).sum())


def match_features(matches):
    totals = [sum(recency for _, recency in of_order) for of_order in matches]
    return 4 * np.array([total > 0 for total in totals] + [math.log(t or 1) / 2 for t in totals])


class NumpyModel:
    """Reads one text. `weights` has the checkpoint's names, without `transformer/`."""

    def __init__(self, config, context, weights):
        self.c, self.context = config, context
        self.w = {name: np.asarray(value, np.float64) for name, value in weights.items()}
        self.cluster_edges = config.cutoffs or (0, config.vocab_size)
        self.read = [-1] * config.ngram_order
        self.matches = []  # For each token that was read, what `find_matches` found after it.
        self.memory = [np.zeros((context.mem_len, config.d_model)) for _ in range(config.n_layer)]

    def losses(self, inputs, labels):
        hidden = self.hidden(inputs)
        matches = self.matches[-len(hidden) :]
        return -np.array([self.log_prob(*row) for row in zip(hidden, labels, matches, strict=True)])

    def hidden(self, inputs):
        """Reads one segment."""
        hidden = np.array([self.embed(token) for token in inputs])
        for layer in range(self.c.n_layer):
            seen = np.concatenate([self.memory[layer], hidden])
            self.memory[layer] = seen[len(hidden) :]
            hidden = np.array([self.layer(layer, seen, i) for i in range(len(hidden))])
        return hidden

    def cluster_of(self, token):
        return max(i for i, start in enumerate(self.cluster_edges) if start <= token)

    def table(self, scope, i):
        if self.c.div_val == 1:
            return self.w[f"{scope}/lookup_table"][
                self.cluster_edges[i] : self.cluster_edges[i + 1]
            ]
        return self.w[f"{scope}/cutoff_{i}/lookup_table"]

    def embedding_projection(self, i):
        width, identity = self.c.d_embed // self.c.div_val**i, np.eye(self.c.d_model)
        if self.c.div_val == 1:
            return identity if width == self.c.d_model else self.w["adaptive_embed/proj_W"]
        if width == self.c.d_model and not self.c.proj_same_dim:
            return identity
        return self.w[f"adaptive_embed/cutoff_{i}/proj_W"]

    def softmax_projection(self, i):
        if not self.c.cutoffs or (i > 0 and self.c.proj_share_all_but_first):
            return self.embedding_projection(i)
        width = self.c.d_embed // self.c.div_val**i
        if width == self.c.d_model and (self.c.div_val == 1 or not self.c.proj_same_dim):
            return np.eye(width)
        return self.w[f"adaptive_softmax/cutoff_{i}/proj"]

    def embed(self, token):
        i = self.cluster_of(token)
        row = self.table("adaptive_embed", i)[token - self.cluster_edges[i]]
        row, size, code = row @ self.embedding_projection(i), self.c.ngram_rows, int(token) + 1
        for k in range(self.c.ngram_order - 1 if size else 0):
            code = (code * 1_597_334_677 + self.read[-1 - k] + 1) % (2**31 - 1)
            row = row + self.w["ngram_embed/lookup_table"][k * size + code % size] / 2
        self.read.append(int(token))
        self.matches.append(self.find_matches())
        embedded = row * np.sqrt(self.c.d_model)
        if self.c.match_window:
            embedded += match_features(self.matches[-1]) @ self.w["match_model/input_kernel"]
        return embedded

    def find_matches(self):
        """For each order, the tokens in the window that came after the text's last tokens.

        Each is paired with its recency.
        """
        text = [-1] * 8 + self.read
        last = len(text) - 1
        window = [
            at for at in range(len(text)) if last - at < self.c.match_window and text[at] >= 0
        ]
        return [
            [
                (text[at], round(2**16 * 50 / (50 + last - at)) / 2**16)
                for at in window
                if text[at - order : at] == text[len(text) - order :]
            ]
            for order in (0, 1, 2, 4, 8)
        ]

    def add_votes(self, log_probs, h, matches, level, output_of):
        """`output_of` gives the index in `log_probs` that a token votes for, or None."""
        if not self.c.match_window:
            return log_probs
        inputs = np.concatenate([h, match_features(matches)])
        log_gates = (inputs @ self.w["match_model/gate_kernel"] - 4).reshape(-1, 5)[level]
        weights = np.exp(log_probs)
        for log_gate, of_order in zip(log_gates, matches, strict=True):
            for token, recency in of_order:
                if output_of(token) is not None:
                    weights[output_of(token)] += np.exp(min(log_gate, 20)) * recency
        return np.log(weights / weights.sum())

    def logits(self, h, i):
        x = self.softmax_projection(i) @ h
        table = self.table("adaptive_embed" if self.c.tie_weight else "adaptive_softmax", i)
        bias = f"adaptive_softmax/cutoff_{i}/b" if self.c.cutoffs else "adaptive_softmax/bias"
        logits = table @ x + self.w[bias]
        if i == 0 and len(self.cluster_edges) > 2:
            head = "adaptive_softmax/cutoff_0/cluster_"
            logits = np.concatenate([logits, self.w[head + "W"] @ x + self.w[head + "b"]])
        return logits

    def head_output(self, token):
        i = self.cluster_of(token)
        return self.cluster_edges[1] + i - 1 if i else token

    def log_prob(self, h, token, matches=()):
        head = self.add_votes(log_softmax(self.logits(h, 0)), h, matches, 0, self.head_output)
        i = self.cluster_of(token)
        if i == 0:
            return head[token]

        def output_in_tail(other):
            return other - self.cluster_edges[i] if self.cluster_of(other) == i else None

        tail = self.add_votes(log_softmax(self.logits(h, i)), h, matches, 1, output_in_tail)
        return head[self.head_output(token)] + tail[output_in_tail(token)]

    def position(self, distance):
        if self.context.clamp_len > 0:
            distance = min(distance, self.context.clamp_len)
        angles = [distance * 10000 ** (-2 * k / self.c.d_model) for k in range(self.c.d_model // 2)]
        return np.concatenate([np.sin(angles), np.cos(angles)])

    def layer(self, layer, seen, i):
        def w(name):
            return self.w[f"layer_{layer}/{name}"]

        def norm(x, block):
            x = (x - x.mean()) / np.sqrt(x.var() + self.c.layer_norm_epsilon)
            return x * w(f"{block}/LayerNorm/gamma") + w(f"{block}/LayerNorm/beta")

        def before(x, block):
            return norm(x, block) if self.c.pre_lnorm else x

        def after(x, block):
            return x if self.c.pre_lnorm else norm(x, block)

        heads, mem_len = (self.c.n_head, self.c.d_head), self.context.mem_len
        u, v = (self.w[n][layer] if self.c.untie_r else self.w[n] for n in ("r_w_bias", "r_r_bias"))
        h = seen[mem_len + i]
        query = (before(h, "rel_attn") @ w("rel_attn/qkv/kernel")).reshape(3, *heads)[0]
        scores, values = [], []
        for j, row in enumerate(seen):
            distance = mem_len + i - j
            if distance < 0 or (self.context.same_length and distance > mem_len):
                continue
            _, key, value = (before(row, "rel_attn") @ w("rel_attn/qkv/kernel")).reshape(3, *heads)
            r = (self.position(distance) @ w("rel_attn/r/kernel")).reshape(heads)
            scores.append(((query + u) * key + (query + v) * r).sum(1) / np.sqrt(self.c.d_head))
            values.append(value)
        attention = np.exp([log_softmax(head) for head in np.transpose(scores)])
        mixed = np.einsum("nk,knh->nh", attention, values).reshape(-1)
        h = after(h + mixed @ w("rel_attn/o/kernel"), "rel_attn")
        inner = before(h, "ff") @ w("ff/layer_1/kernel") + w("ff/layer_1/bias")
        inner = ACTIVATIONS[self.c.activation](inner)
        return after(h + inner @ w("ff/layer_2/kernel") + w("ff/layer_2/bias"), "ff")
