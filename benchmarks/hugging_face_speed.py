"""Times Hugging Face's implementation of Transformer-XL, and prints its speed as JSON.

speed.py runs this script with a Python that has peer-requirements.txt, and not this package.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NARROW_VOCAB_SIZE = 1408  # As in workloads.py.
MIN_TIMED_SECONDS = 3
MAX_WORDS = 200_000


def base_model(mem_len: int, clamp_len: int) -> TransfoXLLMHeadModel:
    """Returns NVIDIA's base model for WikiText-103, with random weights."""
    config = TransfoXLConfig(
        vocab_size=267_735,
        cutoffs=[19_997, 39_997, 199_997],
        n_layer=16,
        d_model=512,
        d_embed=512,
        n_head=8,
        d_head=64,
        d_inner=2048,
        div_val=1,
        dropout=0.1,
        mem_len=mem_len,
        clamp_len=clamp_len,
        same_length=clamp_len > 0,
    )
    return TransfoXLLMHeadModel(config).to(DEVICE)


def narrow_model(n_layer: int, d_model: int) -> TransfoXLLMHeadModel:
    """Returns the model that `NarrowModel` in workloads.py describes, with random weights."""
    config = TransfoXLConfig(
        vocab_size=NARROW_VOCAB_SIZE,
        cutoffs=[],
        n_layer=n_layer,
        d_model=d_model,
        d_embed=d_model,
        n_head=d_model // 32,
        d_head=32,
        d_inner=4 * d_model,
        div_val=1,
        dropout=0.0,
        mem_len=64,
        clamp_len=-1,
        same_length=False,
    )
    return TransfoXLLMHeadModel(config).to(DEVICE)


def text_segments(
    text: Path, vocabulary: Path, batch_size: int, tgt_len: int
) -> Iterator[torch.Tensor]:
    """Returns the ids of the start of `text`, as segments [batch_size, tgt_len] without end."""
    id_of_word = {word: i for i, word in enumerate(vocabulary.read_text("utf-8").split())}
    unknown_id = id_of_word["<unk>"]
    with text.open(encoding="utf-8") as lines:
        words = (word for line in lines for word in [*line.split(), "<eos>"])
        ids = [id_of_word.get(word, unknown_id) for word in itertools.islice(words, MAX_WORDS)]
    in_whole_segments = len(ids) - len(ids) % (batch_size * tgt_len)
    sequences = torch.tensor(ids[:in_whole_segments], device=DEVICE).view(batch_size, -1)
    return itertools.cycle(segment.contiguous() for segment in sequences.split(tgt_len, dim=1))


def mean_seconds(work: Callable[[], object]) -> float:
    """Returns the mean time of `work`, after a first call that compiles and allocates."""
    work()
    start = time.perf_counter()
    calls = 0
    while time.perf_counter() - start < MIN_TIMED_SECONDS:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


class TimedModel:
    """A model with its input and its memory. Each public method returns tokens per second.

    A call of `.item()` in the timed functions waits until the device has finished.
    """

    def __init__(
        self,
        model: TransfoXLLMHeadModel,
        segments: Iterator[torch.Tensor],
        batch_size: int,
        tgt_len: int,
        bfloat16: bool,
    ) -> None:
        self._model = model
        self._segments = segments
        self._segment_tokens = batch_size * tgt_len
        self._autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16)
        self._memory = model.init_mems(batch_size)

    def training_speed(self, micro_batches: int) -> float:
        """Times a micro-batch and the optimizer apart, as a whole step may take a minute."""
        weights = list(self._model.parameters())
        optimizer = torch.optim.Adam(weights, lr=1e-4, fused=True)

        def run_micro_batch() -> None:
            with self._autocast:
                loss = self._loss_of_next_segment()
            (loss / micro_batches).backward()
            loss.item()

        def run_optimizer() -> None:
            norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), 0.25)
            optimizer.step()
            norm.item()

        # The optimizer goes first, on made-up gradients. So Adam's moments take up memory during
        # the micro-batches, as they do in a real run.
        for weight in weights:
            weight.grad = torch.full_like(weight, 1e-3)
        optimizer_seconds = mean_seconds(run_optimizer)
        step_seconds = micro_batches * mean_seconds(run_micro_batch) + optimizer_seconds
        return micro_batches * self._segment_tokens / step_seconds

    def evaluation_speed(self) -> float:
        with torch.no_grad(), self._autocast:  # Within one autocast, each weight is cast only once.
            return self._segment_tokens / mean_seconds(lambda: self._loss_of_next_segment().item())

    def decoding_speed(self) -> float:
        """Samples one token after another, from the whole distribution."""
        token = torch.zeros((1, 1), dtype=torch.long, device=DEVICE)

        def sample_next_token() -> None:
            output = self._model(token, mems=self._memory, return_dict=True)
            self._memory = output.mems
            probabilities = output.prediction_scores[0, -1].float().softmax(-1)
            token.fill_(torch.multinomial(probabilities, 1).item())

        with torch.no_grad(), self._autocast:
            return 1 / mean_seconds(sample_next_token)

    def _loss_of_next_segment(self) -> torch.Tensor:
        ids = next(self._segments)
        output = self._model(ids, mems=self._memory, labels=ids, return_dict=True)
        self._memory = output.mems
        return output.loss


def set_up_base_model(flags: argparse.Namespace) -> TimedModel:
    """Gives the model the context that NVIDIA trains or evaluates it with."""
    if flags.task == "train":
        model = base_model(mem_len=192, clamp_len=-1).train()
        tgt_len = 192
    else:
        model = base_model(mem_len=640, clamp_len=400).eval()
        tgt_len = 64
    if flags.compile:
        # The adaptive softmax is not compiled, because its shapes change with every batch.
        for layer in model.transformer.layers:
            layer.compile()
    text, vocabulary = flags.words
    segments = text_segments(text, vocabulary, flags.batch_size, tgt_len)
    return TimedModel(model, segments, flags.batch_size, tgt_len, flags.bfloat16)


def set_up_narrow_model(flags: argparse.Namespace) -> TimedModel:
    """Gives the model random ids. Without an adaptive softmax, they do not affect the time."""
    model = narrow_model(*flags.narrow).train(flags.task == "train")
    if flags.compile:
        model.compile()
    tgt_len = 64
    ids = torch.randint(NARROW_VOCAB_SIZE, (flags.batch_size, tgt_len), device=DEVICE)
    return TimedModel(model, itertools.repeat(ids), flags.batch_size, tgt_len, flags.bfloat16)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("train", "eval", "decode"))
    parser.add_argument("batch_size", type=int, help="in training, that of a micro-batch")
    add_model = parser.add_mutually_exclusive_group(required=True).add_argument
    add_model("--words", type=Path, nargs=2, metavar=("TEXT", "VOCABULARY"), help="the base model")
    add_model("--narrow", type=int, nargs=2, metavar=("LAYERS", "WIDTH"), help="a small model")
    parser.add_argument("--bfloat16", action="store_true", help="run under autocast")
    parser.add_argument("--compile", action="store_true", help="run under torch.compile")
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    model = set_up_narrow_model(flags) if flags.narrow else set_up_base_model(flags)
    if flags.task == "train":
        speed = model.training_speed(micro_batches=1 if flags.narrow else 4)
    elif flags.task == "eval":
        speed = model.evaluation_speed()
    else:
        speed = model.decoding_speed()
    print(json.dumps({"tokens_per_second": speed}))


if __name__ == "__main__":
    main()
