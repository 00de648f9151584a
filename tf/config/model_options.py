"""The settings of a model: its sizes, context, dropout, initial values and precision."""

from itertools import pairwise
from numbers import Integral

from ..system.errors import UserError
from .fields import Settings, setting

MAX_IDS, MAX_CLUSTERS = 2**31 - 1, 1024


def _is_id(value: object) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= MAX_IDS
    )


class ModelConfig(Settings):
    """Model. A checkpoint knows these itself; a flag that contradicts it is refused.

    `vocab_size` and `cutoffs` come from the corpus, or from the checkpoint.
    """

    KEPT = "model"

    n_layer: int = setting(16, "Number of layers.", minimum=1, maximum=1024)
    d_model: int = setting(512, "Width of the hidden state.", minimum=2, maximum=2**16)
    d_embed: int = setting(
        512, "Width of the embeddings of the most frequent words.", minimum=1, maximum=2**16
    )
    n_head: int = setting(8, "Attention heads in each layer.", minimum=1, maximum=1024)
    d_head: int = setting(64, "Width of each head.", minimum=1, maximum=2**16)
    d_inner: int = setting(2048, "Width of the feed-forward block.", minimum=1, maximum=2**20)
    untie_r: bool = setting(False, "Give each layer its own attention biases.")
    tie_weight: bool = setting(True, "Use the embedding's tables in the softmax too.")
    div_val: int = setting(
        1, "Each cluster's embeddings are this many times narrower.", minimum=1, maximum=1024
    )
    proj_share_all_but_first: bool = setting(
        False, "Use the embedding's projections in the softmax's tail clusters too."
    )
    proj_same_dim: bool = setting(
        True, "With div_val above 1, also project a cluster that is already d_model wide."
    )
    pre_lnorm: bool = setting(False, "Norm what each sublayer reads, and not the sum after it.")
    activation: str = setting("relu", "Of the feed-forward block.", choices=("relu", "gelu"))
    ngram_rows: int = setting(
        0, "Rows in each hashed table of token pairs, triples, ...", minimum=0, maximum=2**22
    )
    ngram_order: int = setting(
        3, "The most tokens that pick one such row.", minimum=2, maximum=5, needs="ngram_rows"
    )
    vocab_size: int = 1
    cutoffs: tuple[int, ...] = ()
    layer_norm_epsilon: float = 1e-12

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_id(self.vocab_size):
            raise UserError(f'"vocab_size" must be a count, up to {MAX_IDS}.')
        listed = isinstance(self.cutoffs, list | tuple) and len(self.cutoffs) <= MAX_CLUSTERS
        if not (listed and all(map(_is_id, self.cutoffs))):
            raise UserError(f'"cutoffs" must be a list of up to {MAX_CLUSTERS} ids.')
        object.__setattr__(self, "cutoffs", tuple(self.cutoffs))  # JSON has only lists.
        epsilon = self.layer_norm_epsilon
        if type(epsilon) not in (int, float) or not 0 < epsilon <= 1:
            raise UserError('"layer_norm_epsilon" must be above 0 and at most 1.')
        if self.d_model % 2:
            raise UserError(
                f"--d_model must be even, as positions are pairs of a sine and a cosine."
                f" Use {self.d_model - 1} or {self.d_model + 1}."
            )
        if self.ngram_rows and self.vocab_size >= 2**24:  # Ids are remembered as float32.
            raise UserError("--ngram_rows allows up to 16 million words. Use --max_vocab.")
        edges = self.edges
        if edges[0] != 0 or edges[-1] != self.vocab_size or min(self.cluster_sizes, default=0) < 1:
            raise UserError(
                f"The cutoffs {list(self.cutoffs)} must rise from 0 to the vocabulary's size,"
                f" {self.vocab_size}. Correct them in corpus-info.json or with --cutoffs."
            )
        if self.cluster_widths[-1] < 1:
            raise UserError(
                f"--div_val={self.div_val} leaves the last of {len(edges) - 1} clusters no width"
                f" at --d_embed={self.d_embed}. Lower --div_val or raise --d_embed."
            )

    @property
    def ids_before(self) -> int:
        """How many of the ids before a token its embedding depends on."""
        return self.ngram_order - 1 if self.ngram_rows else 0

    @property
    def edges(self) -> tuple[int, ...]:
        """The cutoffs, with a plain softmax written as one cluster."""
        return self.cutoffs or (0, self.vocab_size)

    @property
    def cluster_sizes(self) -> list[int]:
        return [end - start for start, end in pairwise(self.edges)]

    @property
    def cluster_widths(self) -> list[int]:
        return [self.d_embed // self.div_val**i for i in range(len(self.edges) - 1)]


class ContextConfig(Settings):
    """Context. These are free to change between training and evaluation."""

    KEPT = "model"

    tgt_len: int = setting(192, "Tokens in a segment.", minimum=1, maximum=2**20)
    mem_len: int = setting(
        192, "Earlier tokens that each layer remembers.", minimum=0, maximum=2**24
    )
    same_length: bool = setting(False, "Let every token see exactly mem_len tokens before it.")
    clamp_len: int = setting(
        -1, "If above 0, treat greater distances as this one.", minimum=-1, maximum=2**24
    )


class DropoutConfig(Settings):
    """Dropout."""

    dropout: float = setting(0.1, "Rate on embeddings and hidden states.", minimum=0, below=1)
    dropatt: float = setting(0.0, "Rate on attention weights.", minimum=0, below=1)
    dropin: float | None = setting(None, "Rate on the embeddings instead.", minimum=0, below=1)
    dropfinal: float | None = setting(None, "Rate before the softmax instead.", minimum=0, below=1)
    ngram_dropout: float = setting(
        0.0, "Rate on whole rows of --ngram_rows.", minimum=0, below=1, needs="ngram_rows"
    )


class InitConfig(Settings):
    """Initial values."""

    seed: int = setting(
        0, "Fixes the weights, the dropout and the order of the data.", minimum=0, below=2**31
    )
    init: str = setting(
        "normal", "How weights are drawn.", choices=("normal", "uniform"), kept="start"
    )
    init_std: float = setting(
        0.02, "Standard deviation under --init=normal.", minimum=0, maximum=100, kept="start"
    )
    proj_init_std: float = setting(
        0.01, "Standard deviation of the projections.", minimum=0, maximum=100, kept="start"
    )
    init_range: float = setting(
        0.1, "Half the width under --init=uniform.", minimum=0, maximum=100, kept="start"
    )


class DeviceConfig(Settings):
    """Precision and compilation."""

    amp: bool = setting(False, "Mixed precision: multiply in 16 bits, keep weights in float32.")
    amp_dtype: str | None = setting(
        None,
        "The 16-bit type. Unset, it is float16 on a GPU, and on a CPU whatever is fast there.",
        choices=("float16", "bfloat16"),
        needs="amp",
    )
    tf32: bool = setting(True, "Let GPUs since Ampere multiply float32 on tensor cores.")
    execution: str = setting(
        "auto",
        "xla compiles whole layers, graph only the work between matrix products. auto picks the"
        " faster one for the device.",
        choices=("auto", "xla", "graph"),
    )
