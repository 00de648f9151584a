"""Times Hugging Face's Transformer-XL. Runs in the peer's own environment.

It prints one line of JSON.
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
SUBWORDS = 1408
SECONDS = 3  # The least time over which a step is timed.


def base_model(mem_len: int, clamp_len: int) -> TransfoXLLMHeadModel:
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


def narrow_model(layers: int, width: int) -> TransfoXLLMHeadModel:
    config = TransfoXLConfig(
        vocab_size=SUBWORDS,
        cutoffs=[],
        n_layer=layers,
        d_model=width,
        d_embed=width,
        n_head=width // 32,
        d_head=32,
        d_inner=4 * width,
        div_val=1,
        dropout=0.0,
        mem_len=64,
        clamp_len=-1,
        same_length=False,
    )
    return TransfoXLLMHeadModel(config).to(DEVICE)


def segments(text: Path, vocabulary: Path, rows: int, length: int) -> Iterator[torch.Tensor]:
    """The start of `text`, with the ids of a model folder's vocabulary, as [rows, length]."""
    index = {word: number for number, word in enumerate(vocabulary.read_text("utf-8").split())}
    with text.open(encoding="utf-8") as lines:
        words = (word for line in lines for word in [*line.split(), "<eos>"])
        ids = [index.get(word, index["<unk>"]) for word in itertools.islice(words, 200_000)]
    streams = torch.tensor(ids[: len(ids) // (rows * length) * rows * length], device=DEVICE)
    return itertools.cycle(part.contiguous() for part in streams.view(rows, -1).split(length, 1))


def seconds_for(step: Callable[[], object]) -> float:
    """The mean time of a step, after one that compiles and allocates."""
    step()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        step()
        count += 1
    return (time.perf_counter() - start) / count


class Peer:
    def __init__(self, flags: argparse.Namespace) -> None:
        training = flags.work == "train"
        length, self.chunks = (192, 4) if training and flags.words else (64, 1)
        if flags.narrow:  # Without clusters, the ids do not matter to the time.
            self.model = narrow_model(*flags.narrow)
            ids = torch.randint(SUBWORDS, (flags.rows, length), device=DEVICE)
            self.segments: Iterator[torch.Tensor] = itertools.repeat(ids)
        else:
            self.model = base_model(192, -1) if training else base_model(640, 400)
            self.segments = segments(flags.words[0], flags.words[1], flags.rows, length)
        self.model.train(training)
        if flags.compile and flags.narrow:
            self.model.compile()
        elif flags.compile:
            # One program serves all layers. The softmax's shapes change with every batch.
            for layer in self.model.transformer.layers:
                layer.compile()
        self.tokens = flags.rows * length
        self.autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=flags.bfloat16)
        self.memory = self.model.init_mems(flags.rows)

    def forward(self, ids: torch.Tensor, labelled: bool) -> torch.Tensor:
        labels = ids if labelled else None
        output = self.model(ids, mems=self.memory, labels=labels, return_dict=True)
        self.memory = output.mems
        return output.loss if labelled else output.prediction_scores

    def train(self) -> float:
        """A whole update takes most of a minute, so a chunk and the optimizer are timed apart."""
        optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-4, fused=True)

        def chunk() -> None:
            with self.autocast:
                loss = self.forward(next(self.segments), labelled=True)
            (loss / self.chunks).backward()
            loss.item()

        def apply() -> None:
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.25)
            optimizer.step()
            norm.item()

        # Adam's moments exist before the first chunk, as they do in all but a run's first update.
        for weight in self.model.parameters():
            weight.grad = torch.full_like(weight, 1e-3)
        applying = seconds_for(apply)
        return float(self.chunks * self.tokens / (self.chunks * seconds_for(chunk) + applying))

    def eval(self) -> float:
        def step() -> None:
            self.forward(next(self.segments), labelled=True).item()

        with torch.no_grad(), self.autocast:  # Within one autocast, each weight is cast once.
            return float(self.tokens / seconds_for(step))

    def decode(self) -> float:
        token = torch.zeros((1, 1), dtype=torch.long, device=DEVICE)

        def step() -> None:
            scores = self.forward(token, labelled=False)[0, -1]
            token.fill_(torch.multinomial(scores.float().softmax(-1), 1).item())

        with torch.no_grad(), self.autocast:
            return 1 / seconds_for(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("train", "eval", "decode"))
    parser.add_argument("rows", type=int)
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--words", type=Path, nargs=2, metavar=("TEXT", "VOCABULARY"))
    size.add_argument("--narrow", type=int, nargs=2, metavar=("LAYERS", "WIDTH"))
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    parser.add_argument("--compile", action="store_true", help="under torch.compile")
    flags = parser.parse_args()
    speed = getattr(Peer(flags), flags.work)()
    print(json.dumps({"tokens_per_second": speed}))


if __name__ == "__main__":
    main()
