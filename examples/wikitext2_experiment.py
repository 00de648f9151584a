"""A small experiment on WikiText-2: sweep the learning rate, and then see what the memory is worth.

    bash getdata.sh wt2
    python examples/wikitext2_experiment.py data/wikitext-2

It trains one model for each learning rate, and saves three plots: their validation curves, the best
model's perplexity against the length of its memory, and one of its attention maps. If you run it
again, it reuses the finished models. It needs matplotlib.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import transformer_xl

LEARNING_RATES = (5e-4, 2e-3)
MEMORY_LENGTHS = (0, 16, 32, 64, 128, 256)
CONTEXT = "The band recorded the album in London during the summer . "
SENTENCE = "The album was released by the band in London ."


def run_experiment(corpus, output, steps, **more_flags):
    """Trains, evaluates and plots. `more_flags` go to `transformer_xl.train`."""
    flags = {"preset": "wt2_small", "train_steps": steps, "eval_interval": max(1, steps // 4)}
    models = {}
    for rate in LEARNING_RATES:
        folder = output / f"lr-{rate:g}"
        models[rate] = transformer_xl.train(
            corpus,
            folder,
            learning_rate=rate,
            raport_file=output / f"lr-{rate:g}.json",
            **flags | more_flags,
        )

    valid = {rate: model.evaluate(split="valid").perplexity for rate, model in models.items()}
    for rate, perplexity in valid.items():
        print(f"Learning rate {rate:g}: validation perplexity {perplexity:.1f}")
    best = models[min(valid, key=valid.get)]

    # Without same_length, each token sees its own segment and the whole memory before that.
    test = {}
    for mem_len in MEMORY_LENGTHS:
        test[mem_len] = best.evaluate(split="test", mem_len=mem_len, same_length=False).perplexity
        print(f"Memory of {mem_len} tokens: test perplexity {test[mem_len]:.1f}")

    plot_validation(models).savefig(output / "validation.png")
    plot_memory(test).savefig(output / "memory.png")
    plot_attention(best).savefig(output / "attention.png")


def plot_validation(models):
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for rate, model in models.items():
        curve = model.history["valid"]
        axes.plot(curve["step"], curve["perplexity"], marker="o", label=f"{rate:g}")
    axes.set(xlabel="Step", ylabel="Validation perplexity")
    axes.legend(title="Learning rate")
    return figure


def plot_memory(perplexities):
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(list(perplexities), list(perplexities.values()), marker="o")
    axes.set(xlabel="Memory length (tokens)", ylabel="Test perplexity", xticks=list(perplexities))
    return figure


def plot_attention(model):
    """Shows the last layer's attention to the sentence and its context, as a mean over heads."""
    queries = model.score(SENTENCE, context=CONTEXT).pieces
    keys = model.score(CONTEXT, end_of_line=False).pieces + queries
    weights = model.attention(SENTENCE, context=CONTEXT)  # [layer, head, query, key]

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(weights[-1, :, :, -len(keys) :].mean(axis=0), cmap="Blues")
    axes.set_xticks(range(len(keys)), keys, rotation=90)
    axes.set_yticks(range(len(queries)), queries)
    axes.set(xlabel="Key", ylabel="Query")
    figure.colorbar(image, label="Attention weight", shrink=0.7)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="the folder of WikiText-2")
    parser.add_argument("--output", type=Path, default=Path("wikitext2-experiment"))
    parser.add_argument("--steps", type=int, default=2000, help="training steps for each model")
    arguments = parser.parse_args()
    run_experiment(arguments.corpus, arguments.output, arguments.steps)
