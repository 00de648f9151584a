from .supervisor import on_stop_signal  # noqa: F401
