from .description import differences  # noqa: F401
