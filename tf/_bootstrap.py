"""Lets `python main.py` work in a checkout, where this folder is not called `transformer_xl`.

`python _bootstrap.py distributed.horovod_backend` runs the `main` of any other module.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import NoReturn

_PACKAGE = "transformer_xl"
_FOLDER = Path(__file__).resolve().parent


def run_as_package_module(module: str) -> NoReturn:
    """Imports `transformer_xl.<module>` from this folder and exits with its `main()`."""
    # Python puts a script's folder on the path, where `data` or `config` would hide other packages.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _FOLDER]
    # A process that `multiprocessing` spawns starts by running the main script. It is given this
    # file instead, which makes the package importable there too.
    sys.modules["__main__"].__file__ = __file__
    try:
        _import_folder_as_package()
        entry_point = importlib.import_module(f"{_PACKAGE}.{module}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: {sys.executable} has no module {error.name}. At the top of the checkout, run"
            " `pip install -r requirements.txt`, or `make setup` and `source .venv/bin/activate`."
        )
    sys.exit(entry_point.main())


def _import_folder_as_package() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE, _FOLDER / "__init__.py")
    assert spec is not None and spec.loader is not None
    package = importlib.util.module_from_spec(spec)
    sys.modules[_PACKAGE] = package
    spec.loader.exec_module(package)


if __name__ == "__main__":
    run_as_package_module(sys.argv[1])
elif __name__ == "__mp_main__":
    _import_folder_as_package()
