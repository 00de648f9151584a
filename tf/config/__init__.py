"""The settings of every command. One dataclass field is one flag. Nothing here imports TensorFlow.

fields.py            how a setting is declared and checked
*_options.py         the settings themselves, in groups
command_settings.py  which groups `train` and `eval` take
presets.py           the published hyperparameters
auto_*.py            the hyperparameters that --preset=auto chooses
resolve.py           merges the given flags with the model folder's and the preset's
"""

VERSION = "1.3.0"
