"""Downloads single files from the Hugging Face hub into its cache on this machine."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..system.errors import UserError

_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def is_model_id(name: str) -> bool:
    """Returns whether `name` has the form OWNER/NAME, or NAME alone."""
    return bool(_MODEL_ID.fullmatch(name))


def download_first(model_id: str, revision: str | None, file_names: Sequence[str]) -> Path:
    """Downloads the first of `file_names` that the model has, and returns its path."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ModuleNotFoundError:
        raise UserError(
            f"There is no folder {model_id}, and a download needs huggingface_hub."
            " Run: pip install huggingface_hub"
        ) from None

    failure: BaseException
    for file_name in file_names:
        try:
            return Path(hf_hub_download(model_id, file_name, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            # The hub is out of reach, but the cache may hold one of the other files.
            failure = error.__cause__ or error
        except errors.EntryNotFoundError as error:
            failure = error
        except Exception as error:  # The library's versions use different HTTP clients.
            failure = error
            break
    reason = str(failure).strip().partition("\n")[0].rstrip(".")
    raise UserError(
        f"There is no folder {model_id}, and its {' or '.join(file_names)} could not be downloaded"
        f" from the hub ({reason}). Check the name and the connection, or import a folder."
    )
