"""The settings of a model: its architecture, context, dropout, initial values and precision."""

from itertools import pairwise
from numbers import Integral

from ..system.errors import UserError
from .fields import Settings, setting

MAX_IDS = 2**31 - 1
MAX_CLUSTERS = 1024
MATCH_ORDERS = (0, 1, 2, 4, 8)  # The lengths of context that the match model compares.
_MAX_IDS_IN_FLOAT32 = 2**24  # Checkpoints and exports hold recent ids as float32.


class ModelConfig(Settings):
    """Model. A checkpoint records these, and a flag that contradicts it is refused.

    Each `setting` here is a flag, is stored in model.json, and reaches model.py as `config.NAME`.
    To add one:

    1. Add its line below. Its default must be what stored models do.
    2. Use it in model.py, and in the ONNX export's copy of the model, convert/onnx_graphs.py.
    3. In compat/model_formats.py, raise the versions of `MODEL_FORMAT` and `CHECKPOINT_FORMAT`, so
       that an earlier release refuses a model that it cannot run.
    4. Use it in tests/helpers/numpy_model.py, and add a case to tests/model/test_variants.py.
    5. Run docs/flag_reference.py, which rewrites the manual's list of flags.
    """

    RECORDED = "for_every_command"

    n_layer: int = setting(16, "Number of layers.", minimum=1, maximum=1024)
    d_model: int = setting(512, "Width of the hidden state.", minimum=2, maximum=2**16)
    d_embed: int = setting(
        512,
        "Width of the token embeddings. With --div_val, rare tokens get narrower embeddings.",
        minimum=1,
        maximum=2**16,
    )
    n_head: int = setting(8, "Attention heads in each layer.", minimum=1, maximum=1024)
    d_head: int = setting(64, "Width of each attention head.", minimum=1, maximum=2**16)
    d_inner: int = setting(2048, "Inner width of the feed-forward block.", minimum=1, maximum=2**20)
    untie_r: bool = setting(False, "Give each layer its own attention biases u and v.")
    tie_weight: bool = setting(True, "Use the embedding matrix as the softmax's weights too.")
    div_val: int = setting(
        1,
        "Adaptive embeddings: divide the embeddings' width by this from each cluster to the next.",
        minimum=1,
        maximum=1024,
    )
    proj_share_all_but_first: bool = setting(
        False,
        "Tie the projections of the adaptive softmax to the embedding's, in all clusters but"
        " the first.",
    )
    proj_same_dim: bool = setting(
        True, "With --div_val above 1, also project embeddings that are already --d_model wide."
    )
    pre_lnorm: bool = setting(
        False, "Pre-norm: apply LayerNorm to each block's input, instead of to the residual sum."
    )
    activation: str = setting(
        "relu", "Activation function of the feed-forward block.", choices=("relu", "gelu")
    )
    ngram_rows: int = setting(
        0,
        "Number of hashed n-gram embeddings for each length of n-gram; 0 turns them off.",
        minimum=0,
        maximum=2**22,
    )
    ngram_order: int = setting(
        3,
        "Length of the longest n-grams that get embeddings.",
        minimum=2,
        maximum=5,
        needs="ngram_rows",
    )
    match_window: int = setting(
        0,
        "Let the model copy from this many earlier tokens, which may lie beyond its memory; 0 turns"
        " copying off.",
        minimum=0,
        maximum=2**15,
    )
    # These have no flag here. They come from the corpus, or from the checkpoint.
    vocab_size: int = 1
    cutoffs: tuple[int, ...] = ()  # Empty, or from 0 to `vocab_size`.
    layer_norm_epsilon: float = 1e-12

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fields_without_flags()
        object.__setattr__(self, "cutoffs", tuple(self.cutoffs))  # JSON gives a list.
        self._check_clusters()
        if self.d_model % 2:
            raise UserError(
                "--d_model must be even, because the positional encoding has pairs of a sine and a"
                f" cosine. Use {self.d_model - 1} or {self.d_model + 1}."
            )
        if self.ids_before and self.vocab_size >= _MAX_IDS_IN_FLOAT32:
            raise UserError(
                "--ngram_rows and --match_window need a vocabulary of under 16 million tokens."
                " Lower --max_vocab."
            )

    @property
    def attention_scale(self) -> float:
        """The factor on attention's scores, in TensorFlow and in ONNX.

        It is not stored, so changing it would change the results of every saved model.
        """
        return float(self.d_head**-0.5)

    @property
    def ids_before(self) -> int:
        """How many recent ids the model needs beside its memory."""
        if self.match_window:  # These are enough for the n-gram embeddings too.
            return self.match_window + MATCH_ORDERS[-1]
        return self.ngram_order - 1 if self.ngram_rows else 0

    @property
    def match_levels(self) -> int:
        """The match model votes in the softmax's head and, if there are tails, within those."""
        return min(len(self.cluster_sizes), 2)

    @property
    def d_output(self) -> int:
        """The width of what the output layer reads for each token: see nn/output_layer.py."""
        return self.d_model + (1 + self.match_levels) * self.match_window

    @property
    def cluster_edges(self) -> tuple[int, ...]:
        """The first id of each cluster, and then `vocab_size`. A plain softmax is one cluster."""
        return self.cutoffs or (0, self.vocab_size)

    @property
    def cluster_sizes(self) -> list[int]:
        return [end - start for start, end in pairwise(self.cluster_edges)]

    @property
    def cluster_widths(self) -> list[int]:
        """The width of each cluster's embeddings."""
        return [self.d_embed // self.div_val**index for index in range(len(self.cluster_sizes))]

    def _check_fields_without_flags(self) -> None:
        """These may come from a damaged model.json, so even their types are checked."""
        if not _is_id(self.vocab_size):
            raise UserError(f'"vocab_size" must be a count, up to {MAX_IDS}.')
        is_list = isinstance(self.cutoffs, list | tuple) and len(self.cutoffs) <= MAX_CLUSTERS
        if not (is_list and all(map(_is_id, self.cutoffs))):
            raise UserError(f'"cutoffs" must be a list of up to {MAX_CLUSTERS} ids.')
        epsilon = self.layer_norm_epsilon
        if type(epsilon) not in (int, float) or not 0 < epsilon <= 1:
            raise UserError('"layer_norm_epsilon" must be above 0 and at most 1.')

    def _check_clusters(self) -> None:
        edges = self.cluster_edges
        if edges[0] != 0 or edges[-1] != self.vocab_size or min(self.cluster_sizes, default=0) < 1:
            raise UserError(
                f"The cutoffs {list(self.cutoffs)} must rise from 0 to the vocabulary's size,"
                f" {self.vocab_size}. Correct them in corpus-info.json or with --cutoffs."
            )
        if self.cluster_widths[-1] < 1:
            raise UserError(
                f"--div_val={self.div_val} makes the embeddings of the last of {len(edges) - 1}"
                f" clusters 0 wide at --d_embed={self.d_embed}. Lower --div_val or raise --d_embed."
            )


def _is_id(value: object) -> bool:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    return is_integer and 0 <= int(value) <= MAX_IDS  # type: ignore[call-overload]


class ContextConfig(Settings):
    """Context. These may differ between training and evaluation."""

    RECORDED = "for_every_command"

    tgt_len: int = setting(
        192,
        "Tokens in a segment, which the model reads in one forward pass.",
        minimum=1,
        maximum=2**20,
    )
    mem_len: int = setting(
        192,
        "Length of the memory: the tokens before the segment that each layer attends to.",
        minimum=0,
        maximum=2**24,
    )
    same_length: bool = setting(
        False,
        "Let every token attend to exactly --mem_len tokens before it, wherever it is in its"
        " segment.",
    )
    clamp_len: int = setting(
        -1,
        "If above 0, the largest relative position. Greater distances get its encoding.",
        minimum=-1,
        maximum=2**24,
    )


class DropoutConfig(Settings):
    """Dropout."""

    dropout: float = setting(
        0.1, "Dropout rate of the embeddings and the hidden states.", minimum=0, below=1
    )
    dropatt: float = setting(0.0, "Dropout rate of the attention weights.", minimum=0, below=1)
    dropin: float | None = setting(
        None, "Dropout rate of the embeddings. By default it is --dropout.", minimum=0, below=1
    )
    dropfinal: float | None = setting(
        None,
        "Dropout rate of the last layer's output. By default it is --dropout.",
        minimum=0,
        below=1,
    )
    ngram_dropout: float = setting(
        0.0, "Dropout rate of whole n-gram embeddings.", minimum=0, below=1, needs="ngram_rows"
    )
    match_dropout: float = setting(
        0.125,
        "Fraction of training sequences with a shorter --match_window, as at the start of a text.",
        minimum=0,
        maximum=1,
        needs="match_window",
    )


class InitConfig(Settings):
    """Initial values."""

    seed: int = setting(
        0, "Seed of the weights, the dropout and the order of the data.", minimum=0, below=2**31
    )
    init: str = setting(
        "normal",
        "Distribution of the initial weights.",
        choices=("normal", "uniform"),
        recorded="for_information",
    )
    init_std: float = setting(
        0.02,
        "Standard deviation of the initial weights, with --init=normal.",
        minimum=0,
        maximum=100,
        recorded="for_information",
    )
    proj_init_std: float = setting(
        0.01,
        "Standard deviation of the embedding's and the softmax's initial projections.",
        minimum=0,
        maximum=100,
        recorded="for_information",
    )
    init_range: float = setting(
        0.1,
        "Largest magnitude of the initial weights, with --init=uniform.",
        minimum=0,
        maximum=100,
        recorded="for_information",
    )


class DeviceConfig(Settings):
    """Precision and compilation."""

    amp: bool = setting(
        False,
        "Mixed precision: multiply in 16 bits, and keep float32 weights. A CPU stays in float32"
        " where that is faster.",
    )
    amp_dtype: str | None = setting(
        None,
        "The 16-bit type of mixed precision. By default it is float16 on a GPU, and the fastest"
        " type on a CPU.",
        choices=("float16", "bfloat16"),
        needs="amp",
    )
    tf32: bool = setting(True, "Multiply float32 matrices in TF32, on Ampere and later GPUs.")
    execution: str = setting(
        "auto",
        "What XLA compiles: `xla` is whole layers, and `graph` is only the work between matrix"
        " products. `auto` picks the faster of the two for the device.",
        choices=("auto", "xla", "graph"),
    )
