"""Writes the folder of `export --format=saved_model`. saved_model.py builds the graph itself."""

from pathlib import Path

from ..compat.model_formats import SAVED_MODEL_FORMAT
from ..system.files import write_json
from .new_model import NewModel
from .saved_model import StatelessModel
from .text_rules import special_ids


def export_saved_model(model: NewModel, folder: Path, *, hide_empty: bool) -> None:
    """Writes the SavedModel, with the metadata and export.json in its folder `assets`."""
    network = model.build()
    context = model.description.context
    graph = StatelessModel(network, context, hide_empty)
    graph.save(folder)
    model.save_metadata(folder / "assets")

    ids = special_ids(model.text_model(network))
    # Version 2 added only the end-of-document token. Without it, a reader of version 1 will do.
    version = 1 if ids["document_end_id"] is None else SAVED_MODEL_FORMAT.version
    facts = {
        "format_version": version,
        "memory_shape": graph.memory_shape,
        "context": vars(context),
        "hide_empty": hide_empty,
        **ids,
    }
    write_json(folder / "assets" / "export.json", facts)
