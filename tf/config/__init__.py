"""The settings. One dataclass field is one flag. Nothing here imports TensorFlow."""

VERSION = "1.2.0"
