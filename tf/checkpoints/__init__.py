"""Checkpoints, and the model folders that hold them.

    model_folder.py      a folder's files, and how a checkpoint is added safely
    description.py       model.json: the architecture, and how the model was trained
    history.py           history.json: the curves of training and validation
    bundle.py            reads and writes one TensorFlow checkpoint
    architecture.py      reads the architecture off a checkpoint of NVIDIA's
    saved_checkpoint.py  opens the checkpoint that a user means, with its description
    model_facts.py       what `info` reports about a model
    loss_plot.py         draws the curves of history.json
    onnx_folder.py       a model folder that holds an ONNX export
    ownership.py         which files a command may write

Only bundle.py and saved_checkpoint.py import TensorFlow.
"""
