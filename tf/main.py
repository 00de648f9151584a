"""Trains, evaluates and uses a Transformer-XL. `python main.py --help` lists the commands."""

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    run_as_package_module("main")

from .cli.commands import run


def main() -> int:
    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
