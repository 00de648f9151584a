"""What --help says about each command, beside its flags' own help. help_text.py lays it out."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config.command_settings import EvaluationContext


class HelpPage(NamedTuple):
    examples: Sequence[str]  # Command lines, without the program's name.
    common_flags: Sequence[str] = ()
    note: str = ""


FIRST_EXAMPLES = (
    "train --data_dir=book.txt --model_dir=model --minutes=10",
    'generate --model_dir=model --prompt="Once upon a time"',
    "eval --model_dir=model --eval_split=test",
)

# The flags of `train` whose defaults do not apply under --preset=auto.
CHOSEN_BY_AUTO = (
    *("tokenizer", "max_vocab", "min_count"),
    *("n_layer", "d_model", "d_embed", "n_head", "d_head", "d_inner", "untie_r", "tie_weight"),
    *("ngram_rows", "match_window", "tgt_len", "mem_len", "init_std", "dropout", "ngram_dropout"),
    *("optimizer", "learning_rate", "warmup_steps", "cooldown", "min_lr_ratio", "weight_decay"),
    *("decay_vectors", "table_lr_ratio", "ngram_lr_ratio", "ngram_decay"),
    *("train_batch_size", "train_steps", "max_passes", "rotate", "amp", "log_interval"),
    *("eval_interval", "use_best", "eval_batch_size", "max_eval_batch"),
    *EvaluationContext.flags(),
)

_CONTEXT_IS_THE_MODELS = (
    "The context (--tgt_len, --mem_len, --same_length and --clamp_len) is the model's own unless"
    " you give it."
)

PAGES = {
    "prepare": HelpPage(
        [
            "prepare --data_dir=wikitext-103 --eval_batch_size=0",
            "prepare --data_dir=book.txt --tokenizer=char",
        ],
        [
            *("data_dir", "dataset", "tokenizer", "max_vocab", "tgt_len", "train_batch_size"),
            *("valid_batch_size", "eval_batch_size", "num_passes"),
        ],
        "You can skip this command: train and eval prepare whatever they lack. With"
        " --preset=auto, auto chooses --tokenizer, --max_vocab and --min_count.",
    ),
    "preview": HelpPage(
        ["preview --data_dir=book.txt", "preview --data_dir=posts.csv --text_field=body"],
        ["data_dir", "files", "text_field", "documents", "encoding", "output"],
        "train takes the same flags, except --output, and reads the corpus in the same way.",
    ),
    "train": HelpPage(
        [
            FIRST_EXAMPLES[0],
            "train --model_dir=model",
            "train --data_dir=data/wikitext-103 --preset=wt103_base",
        ],
        [
            *("data_dir", "model_dir", "minutes", "preset", "tokenizer", "text_field"),
            *("warm_start_path", "restart", "ranks", "verbose"),
        ],
        "Ctrl-C saves the run, and the second example resumes it.",
    ),
    "eval": HelpPage(
        [FIRST_EXAMPLES[2], "eval --model_dir=model --input=other.txt --mem_len=256 --json"],
        [
            *("model_dir", "eval_split", "input", "mem_len", "cache", "dynamic_eval", "json"),
            "verbose",
        ],
        f"{_CONTEXT_IS_THE_MODELS} The corpus and --eval_batch_size are those of the training run."
        " If that was a run of auto, auto has chosen the context and the batch size.",
    ),
    "score": HelpPage(
        [
            "score --model_dir=model --input=sentences.txt",
            "score --model_dir=model --input=items.csv --output=scores.csv",
        ],
        [
            *("model_dir", "input", "output", "text_field", "per_word", "word_table", "word_rows"),
            *("group_by", "context"),
        ],
        _CONTEXT_IS_THE_MODELS,
    ),
    "generate": HelpPage(
        [FIRST_EXAMPLES[1], "generate --model_dir=model --samples=3 --top_p=0.9 --seed=1"],
        [
            *("model_dir", "prompt", "max_tokens", "temperature", "top_p", "samples", "seed"),
            "interactive",
        ],
        _CONTEXT_IS_THE_MODELS,
    ),
    "info": HelpPage(
        ["info model", "info small large --plot=loss.png"],
        ["json", "plot"],
        "One folder gives a description, which has the flags that auto has chosen. Several folders"
        " give a table of their scores and of the flags that differ.",
    ),
    "share": HelpPage(
        ["share --model_dir=model --output=published"],
        ["model_dir", "output"],
        "The new folder has one checkpoint, without the optimizer's state or any of your paths.",
    ),
    "export": HelpPage(
        [
            "export --model_dir=model --export_dir=web --format=onnx --int8",
            "export --model_dir=model --export_dir=served/1",
        ],
        ["model_dir", "export_dir", "format", "int8"],
        _CONTEXT_IS_THE_MODELS,
    ),
    "import": HelpPage(
        ["import transfo-xl/transfo-xl-wt103 --model_dir=wt103"],
        ["model_dir", "revision"],
        "MODEL is a Transformer-XL of Hugging Face: its id on the hub, or its folder.",
    ),
    "harness": HelpPage(
        ["harness --model_args pretrained=model --tasks blimp"],
        note="The flags are those of lm-evaluation-harness.",
    ),
    "average": HelpPage(
        ["average --model_dir=model --last=3 --output=mean"], ["model_dir", "last", "output"]
    ),
}
