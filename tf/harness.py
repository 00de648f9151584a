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
from .inference.scoring import Text, read_apart, score_groups, tokenize
from .inference.text_model import Prefix
from .nn.padding import PADDING
from .system.console import progress_bar
from .system.errors import UserError

try:
    import lm_eval.models  # noqa: F401  Or the harness would find none of its own models.
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ImportError:
    raise UserError('This needs lm-evaluation-harness: pip install ".[harness]"') from None

_REQUESTS_AT_ONCE = 2048
_LOAD_OPTIONS = ("mem_len", "hide_empty", "data_dir", "amp")
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "skip_special_tokens": True}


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
        # The harness's default is 1, which here would only be slower: scores do not depend on it.
        chosen = int(batch_size) if str(batch_size).isdecimal() and int(batch_size) > 1 else None
        fitting = self._model.streams_that_fit(chosen, self._model.stepping)
        self._batch_size = min(fitting, max_batch_size or fitting)
        self._config = ScoreConfig(end_of_line=False, batch_size=self._batch_size)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy generation would write it."""
        return self._answer("loglikelihood", requests, self._continuations)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Each text's log-probability. The memory rolls, so every token is read once."""
        return self._answer("loglikelihood_rolling", requests, self._texts)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._answer("generate_until", requests, self._generated)

    def _answer(self, kind: str, requests: list[Instance], answer: Callable[..., Any]) -> list[Any]:
        """Requests go by the length of their first text, which also brings equal ones together."""
        arguments, answers = [request.args for request in requests], {}
        order = sorted(range(len(requests)), key=lambda i: (-len(arguments[i][0]), arguments[i][0]))
        with progress_bar(kind, len(order)) as bar:
            for start in range(0, len(order), _REQUESTS_AT_ONCE):
                chosen = order[start : start + _REQUESTS_AT_ONCE]
                for number, found in answer([arguments[i] for i in chosen]):
                    answers[chosen[number]] = found
                    self.cache_hook.add_partial(kind, arguments[chosen[number]], found)
                    bar.update()
        return [answers[i] for i in range(len(requests))]

    def _continuations(self, pairs: list[tuple[str, str]]) -> Iterator[tuple[int, Any]]:
        # As in the harness's own models, spaces at the border belong to the continuation.
        texts = [Text(c[len(c.rstrip()) :] + rest, c.rstrip()) for c, rest in pairs]
        cut = tokenize(self._model, texts, self._config)
        read = read_apart(self._model, cut, self._batch_size, self._with_greedy)
        for i, found in enumerate(read):
            yield i, (math.fsum(found[:, 0]), not cut[i].unknown and bool(found[:, 1].all()))

    def _with_greedy(self, runner: Scorer, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each label's log-probability, and 1 if it is the likeliest, up to a stream's first 0."""
        losses, hidden, _ = runner.read(ids, labels, hidden=True)
        greedy, unknown = np.ones(labels.shape, bool), self._model.vocabulary.unk_id
        # A token that has more than half of the probability is surely the likeliest.
        doubtful = (labels != PADDING) & ~(losses < math.log(2))
        while len(streams := np.flatnonzero(doubtful.any(1) & greedy.all(1))):
            first, likeliest = (streams, doubtful[streams].argmax(1)), []
            for block in self._model.backend.distributions(hidden[first]):
                block[:, [] if unknown is None else unknown] = -np.inf
                likeliest += block.argmax(1).tolist()
            greedy[first], doubtful[first] = labels[first] == likeliest, False
        return np.stack([0 - losses, greedy], -1)

    def _texts(self, texts: list[tuple[str]]) -> Iterator[tuple[int, float]]:
        start = Prefix(self._model)
        [scores] = score_groups(self._model, [[Text(t, start) for (t,) in texts]], self._config)
        return enumerate(score.log_prob for score in scores)

    def _generated(self, pairs: list[tuple[str, dict[str, Any]]]) -> Iterator[tuple[int, str]]:
        configs = [_generation(options) for _, options in pairs]
        for config in dict.fromkeys(configs):
            members = [i for i, own in enumerate(configs) if own == config]
            prompts = (Prefix(self._model, pairs[i][0]) for i in members)
            # A power of two, so that few shapes are compiled.
            streams = min(self._batch_size, 2 ** math.ceil(math.log2(len(members))))
            seeded = dataclasses.replace(config, seed=int(np.random.randint(2**31)))  # By --seed.
            pieces = generate(self._model, prompts, seeded, streams)
            samples = itertools.groupby(pieces, lambda pair: pair[0])
            for i, (_, own) in zip(members, samples, strict=True):
                yield i, "".join(piece for _, piece in own)


def _generation(options: dict[str, Any]) -> GenerateConfig:
    given = dict(normalize_gen_kwargs(options))
    del given["do_sample"]  # Without it, the temperature has been set to 0.
    config = GenerateConfig(
        max_tokens=given.pop("max_gen_toks"),
        stop=tuple(filter(None, given.pop("until"))),
        no_repeat_ngram=given.pop("no_repeat_ngram_size", 0),
        temperature=float(given.pop("temperature", 0)),
        top_k=max(0, given.pop("top_k", None) or 0),
        top_p=float(given.pop("top_p", None) or 1),
    )
    for name, value in given.items():
        if value and value != _WITHOUT_EFFECT.get(name):
            raise UserError(
                f"This model cannot generate with {name}={value!r}. Take it out of the task, or"
                f" give --gen_kwargs {name}=0."
            )
    return config
