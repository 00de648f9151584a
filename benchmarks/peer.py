"""Times Hugging Face's Transformer-XL at the base size. Runs in the peer's own environment.

Usage: peer.py train|eval|decode IDS.npy STEPS. IDS holds [batches, rows, length] ids. Prints JSON.
"""

import json
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHUNKS = 4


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


def main(work: str, path: str, steps: int) -> None:
    batches = iter(torch.from_numpy(np.load(path)).long().to(DEVICE))
    training = work == "train"
    model = (base_model(192, -1) if training else base_model(640, 400)).train(training)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    memory = None

    def forward(ids: torch.Tensor, labelled: bool) -> torch.Tensor:
        nonlocal memory
        output = model(ids, mems=memory, labels=ids if labelled else None, return_dict=True)
        memory = output.mems
        return output.loss if labelled else output.prediction_scores

    def train() -> int:
        for _ in range(CHUNKS):
            ids = next(batches)
            (forward(ids, labelled=True) / CHUNKS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25).item()
        optimizer.step()
        optimizer.zero_grad()
        return int(CHUNKS * ids.numel())

    def evaluate() -> int:
        ids = next(batches)
        forward(ids, labelled=True).item()
        return int(ids.numel())

    token = torch.zeros((1, 1), dtype=torch.long, device=DEVICE)

    def decode() -> int:
        token.fill_(torch.multinomial(forward(token, labelled=False)[0, -1].softmax(-1), 1).item())
        return 1

    step: Callable[[], int] = {"train": train, "eval": evaluate, "decode": decode}[work]
    with torch.set_grad_enabled(training):
        step()  # Warm-up.
        start = time.perf_counter()
        tokens = sum(step() for _ in range(steps))
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"tokens_per_second": tokens / seconds, "peak_bytes": peak}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
