"""The model `transformer_xl` of lm-evaluation-harness. Importing this module registers it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import api
from .config.inference_options import GenerateConfig, ScoreConfig
from .inference.generation import generate
from .inference.runner import Scorer
from .inference.scored_texts import ScoringTokenizer, Text
from .inference.scoring import score_groups
from .inference.text_batches import read_independently
from .inference.text_model import Prefix, TextModel
from .nn.padding import PADDING
from .system.console import progress_bar
from .system.errors import UserError

try:
    import lm_eval.models  # noqa: F401  Without this, the harness finds none of its own models.
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ImportError:
    raise UserError(
        'This needs lm-evaluation-harness. Run: pip install "lm-eval>=0.4.10,<0.5"'
    ) from None

_REQUESTS_AT_ONCE = 2048
_LOAD_OPTIONS = ("mem_len", "tgt_len", "same_length", "clamp_len", "hide_empty", "data_dir", "amp")
# Generation options that are not supported, each with the value at which it has no effect.
_NEUTRAL_VALUES = {"num_beams": 1, "repetition_penalty": 1, "skip_special_tokens": True}

# Takes the arguments of some requests. Yields the index and the answer of each, in any order.
Answerer = Callable[[list[Any]], Iterator[tuple[int, Any]]]


@register_model("transformer_xl")
class HarnessModel(LM):
    """`pretrained` is a model folder, and `options` are those of `transformer_xl.load`.

    The harness gives every model a `device`, which is ignored: a GPU is used if there is one.
    """

    def __init__(
        self,
        pretrained: Any = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if pretrained is None or options.keys() - _LOAD_OPTIONS:
            raise UserError(
                f"--model_args takes pretrained=MODEL_DIR, and may add {', '.join(_LOAD_OPTIONS)}."
            )
        self._model = api.load(str(pretrained), **options)._model

        # The harness's default is 1. Scores do not depend on it, so it counts as "auto".
        wanted = int(batch_size) if str(batch_size).isdecimal() and int(batch_size) > 1 else None
        fitting = self._model.batch_size_that_fits(wanted, self._model.decoding_context)
        self._batch_size = min(fitting, max_batch_size or fitting)
        self._score_config = ScoreConfig(end_of_line=False, batch_size=self._batch_size)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding writes it."""
        return self._answer("loglikelihood", requests, self._score_continuations)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Returns each text's log-probability. The memory rolls, so every token is read once."""
        return self._answer("loglikelihood_rolling", requests, self._score_documents)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Returns a continuation of each prompt."""
        return self._answer("generate_until", requests, self._generate)

    def _answer(self, kind: str, requests: list[Instance], answerer: Answerer) -> list[Any]:
        """Answers the requests in groups, and saves each answer in the harness's cache."""
        # Sorting by the first text puts similar lengths in one batch, and equal contexts together.
        first_texts = [request.args[0] for request in requests]
        order = sorted(range(len(requests)), key=lambda i: (-len(first_texts[i]), first_texts[i]))

        answers: list[Any] = [None] * len(requests)
        with progress_bar(kind, len(requests)) as bar:
            for start in range(0, len(order), _REQUESTS_AT_ONCE):
                group = order[start : start + _REQUESTS_AT_ONCE]
                arguments = [requests[index].args for index in group]
                for index, answer in answerer(arguments):
                    answers[group[index]] = answer
                    self.cache_hook.add_partial(kind, arguments[index], answer)
                    bar.update()
        return answers

    def _score_continuations(self, pairs: list[tuple[str, str]]) -> Iterator[tuple[int, Any]]:
        texts = []
        for context, continuation in pairs:
            # As in the harness's own models, spaces at the border belong to the continuation.
            border = len(context.rstrip())
            texts.append(Text(context[border:] + continuation, context[:border]))

        tokenized = ScoringTokenizer(self._model, self._score_config).tokenize_independent(texts)
        measure = _GreedyScores(self._model)
        measured = read_independently(self._model, tokenized, measure, self._batch_size)
        for index, (text, scores) in enumerate(zip(tokenized, measured, strict=True)):
            is_greedy = not text.encoded.unknown_tokens and bool(scores["is_greedy"].all())
            yield index, (math.fsum(scores["log_prob"]), is_greedy)

    def _score_documents(self, arguments: list[tuple[str]]) -> Iterator[tuple[int, float]]:
        document_start = Prefix(self._model)
        texts = [Text(text, document_start) for (text,) in arguments]
        [scores] = score_groups(self._model, [texts], self._score_config)
        return enumerate(score.log_prob for score in scores)

    def _generate(self, arguments: list[tuple[str, dict[str, Any]]]) -> Iterator[tuple[int, str]]:
        indices_by_config: dict[GenerateConfig, list[int]] = {}
        for index, (_, options) in enumerate(arguments):
            indices_by_config.setdefault(_generate_config(options), []).append(index)

        for config, indices in indices_by_config.items():
            prompts = (Prefix(self._model, arguments[index][0]) for index in indices)
            # The batch size is a power of two, so that few shapes are compiled.
            batch_size = min(self._batch_size, 2 ** math.ceil(math.log2(len(indices))))
            seed = int(np.random.randint(2**31))  # The harness's --seed has seeded NumPy.
            seeded = dataclasses.replace(config, seed=seed)
            pieces = generate(self._model, prompts, seeded, batch_size)
            by_sample = itertools.groupby(pieces, key=lambda sample_and_piece: sample_and_piece[0])
            for index, (_, sample_pieces) in zip(indices, by_sample, strict=True):
                yield index, "".join(piece for _, piece in sample_pieces)


class _GreedyScores:
    """The `Measure` of `loglikelihood`: each label's log-probability, and if it is the likeliest.

    The harness asks only whether all labels of a text are. So a text is checked no further than its
    first label that is not, which saves computing most of the distributions.
    """

    dtype = np.dtype([("log_prob", "f4"), ("is_greedy", "?")])
    needs_outputs = True

    def __init__(self, model: TextModel) -> None:
        self._backend = model.backend
        self._unk_id = model.vocabulary.unk_id

    def __call__(self, scorer: Scorer, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        result = scorer.read(ids, labels, outputs=True)
        scores = np.zeros(labels.shape, self.dtype)
        scores["log_prob"] -= result.losses
        scores["is_greedy"] = True

        # A label with more than half of the probability must be the likeliest.
        is_unchecked = (labels != PADDING) & ~(result.losses < math.log(2))
        while True:
            rows = np.flatnonzero(is_unchecked.any(axis=1) & scores["is_greedy"].all(axis=1))
            if len(rows) == 0:
                return scores
            first_unchecked = (rows, is_unchecked[rows].argmax(axis=1))
            likeliest = self._likeliest_tokens(result.outputs[first_unchecked])
            scores["is_greedy"][first_unchecked] = labels[first_unchecked] == likeliest
            is_unchecked[first_unchecked] = False

    def _likeliest_tokens(self, outputs: np.ndarray) -> np.ndarray:
        likeliest = []
        for log_probs in self._backend.distributions(outputs):
            if self._unk_id is not None:  # Generation never writes it.
                log_probs[:, self._unk_id] = -np.inf
            likeliest.append(log_probs.argmax(axis=1))
        return np.concatenate(likeliest)


def _generate_config(options: dict[str, Any]) -> GenerateConfig:
    """Translates a request's options, and refuses those that would be ignored."""
    remaining = dict(normalize_gen_kwargs(options))
    del remaining["do_sample"]  # If it is false, the harness has set the temperature to 0.
    config = GenerateConfig(
        max_tokens=remaining.pop("max_gen_toks"),
        stop=tuple(stop for stop in remaining.pop("until") if stop),
        no_repeat_ngram=remaining.pop("no_repeat_ngram_size", 0),
        temperature=float(remaining.pop("temperature", 0)),
        top_k=max(0, remaining.pop("top_k", None) or 0),
        top_p=float(remaining.pop("top_p", None) or 1),
    )
    for name, value in remaining.items():
        if value and value != _NEUTRAL_VALUES.get(name):
            raise UserError(
                f"This model cannot generate with {name}={value!r}. Take it out of the task, or"
                f" give --gen_kwargs {name}=0."
            )
    return config
