from .text_model import Prefix  # noqa: F401  TEMPORARY, for score_file
