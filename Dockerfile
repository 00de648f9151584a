# TensorFlow 2.17 with CUDA, NCCL and Horovod built in.
ARG FROM_IMAGE_NAME=nvcr.io/nvidia/tensorflow:25.02-tf2-py3
FROM ${FROM_IMAGE_NAME}

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /workspace/transformer-xl
COPY . .

# The image's Horovod fits only the image's TensorFlow and NumPy, so pip must keep all three.
# The install is editable, so that a checkout mounted here takes this copy's place.
RUN keep="$(mktemp)" \
    && python -m pip list --format=freeze | grep -iE '^(tensorflow|numpy|horovod)==' >"${keep}" \
    && python -m pip install --no-cache-dir --constraint "${keep}" --editable '.[bpe,import]' \
    && rm "${keep}"

WORKDIR /workspace/transformer-xl/tf
