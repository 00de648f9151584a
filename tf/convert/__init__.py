"""Converts models to and from other formats. Each command has its own file here.

    import    huggingface.py            reads a Hugging Face model
    average   averaging.py              takes the mean of checkpoints
    share     shared_folder.py          writes a model folder for other people
    export    onnx_export.py            writes ONNX graphs, with a script and a web page
              saved_model_export.py     writes a SavedModel

All of them write a `NewModel`. publishing.py decides what `share` and `export` may reveal.
"""
