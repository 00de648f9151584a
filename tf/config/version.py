from . import VERSION  # noqa: F401
