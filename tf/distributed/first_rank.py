from .engine import on_first_rank  # noqa: F401
