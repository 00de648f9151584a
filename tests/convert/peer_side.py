"""The half of test_peer.py that runs in the environment with PyTorch and `transformers`."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel, TransfoXLTokenizer
from transformers.models.transfo_xl import load_tf_weights_in_transfo_xl


def save_random_model(model, folder, words, form):
    for name, weight in model.named_parameters():
        weight.normal_(float(name.endswith("layer_norm.weight")), 0.2)
    model.save_pretrained(folder, safe_serialization=form == "pickle")
    if form == "legacy":  # With transposed views, as a conversion from TensorFlow has.
        for weight in model.parameters():
            weight.data = weight.data.t().contiguous().t()
        file = folder / "pytorch_model.bin"
        torch.save(model.state_dict(), file, _use_new_zipfile_serialization=False)
    tokenizer = TransfoXLTokenizer(vocab_file=str(words))
    tokenizer.save_pretrained(folder)
    if form != "pickle":
        (folder / "vocab.pkl").unlink()
        as_zip = form == "zip"
        torch.save(vars(tokenizer), folder / "vocab.bin", _use_new_zipfile_serialization=as_zip)


def log_probs(model, ids, length):
    """Returns the log-probability of each id but the first, reading segments of `length`."""
    found = []
    memory = None
    for segment in ids[:-1].split(length):
        output = model(segment[None], mems=memory)
        found.append(output.prediction_scores[0])
        memory = output.mems
    return torch.cat(found).gather(1, ids[1:, None])[:, 0].numpy()


def main(root, site_packages):
    job = json.loads((root / "job.json").read_text())
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, case in job["cases"].items():
        model = TransfoXLLMHeadModel(TransfoXLConfig(**case["config"])).eval()
        if "checkpoint" in case:
            sys.path.append(site_packages)  # For TensorFlow, and last so that it shadows nothing.
            load_tf_weights_in_transfo_xl(model, model.config, case["checkpoint"])
        else:
            save_random_model(model, root / name, root / "words.txt", case["form"])
        np.save(root / f"{name}.npy", log_probs(model, torch.tensor(job["ids"]), job["length"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
