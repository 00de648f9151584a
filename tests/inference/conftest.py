import pytest
from support import run_here


@pytest.fixture(scope="session")
def any_model_dir(tmp_path_factory):
    from tiny_models import write_model  # TensorFlow must not load before pytest is configured.

    return write_model(tmp_path_factory.mktemp("model"), n_layer=1)


@pytest.fixture
def command(any_model_dir, tmp_path, monkeypatch):
    """Runs a command on a toy model. `text` is written to a file with that `suffix`, as --input."""

    def run(model, name, *flags, text=None, suffix=".txt", status=0):
        loader = "transformer_xl.cli.model_flags.load_text_model"
        monkeypatch.setattr(loader, lambda *_: model._model)
        if text is not None:
            path = tmp_path / f"input{suffix}"
            path.write_bytes(text.encode())
            flags = (*flags, f"--input={path}")
        return run_here(name, f"--model_dir={any_model_dir}", *flags, status=status)

    return run
