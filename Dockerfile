# TensorFlow 2.17 with CUDA, NCCL and Horovod built in. For a CPU, python:3.12 will do.
ARG FROM_IMAGE_NAME=nvcr.io/nvidia/tensorflow:25.02-tf2-py3
FROM ${FROM_IMAGE_NAME}

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /workspace/transformer-xl
COPY . .

# The base image's TensorFlow, Horovod and CUDA libraries were built for each other, so the list
# `keep` pins them. If the image has TensorFlow, that is also removed from the list `add`, or pip
# would install TensorFlow's own requirements over the image's. This package is installed as
# editable, so that a checkout that is mounted here replaces the copy.
RUN lists="$(mktemp -d)" \
    && python -m pip list --format=freeze \
        | sed -nE '/^(tensor(flow|board|rt)|keras|tf.keras|numpy|protobuf|horovod|nvidia|cuda)/Ip' \
        >"${lists}/keep" \
    && cp requirements.txt "${lists}/add" \
    && if grep -qi '^tensorflow==' "${lists}/keep"; then sed -i '/^tensor[fb]/d' "${lists}/add"; fi \
    && python -m pip install --no-cache-dir --constraint "${lists}/keep" --requirement "${lists}/add" \
    && python -m pip install --no-cache-dir --no-deps --editable . \
    && rm -r "${lists}"

# The scripts would otherwise take the .venv of a mounted checkout, which was made for the host.
ENV PYTHON=python
WORKDIR /workspace/transformer-xl/tf
