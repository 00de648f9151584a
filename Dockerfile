# TensorFlow 2.17 with CUDA, NCCL and Horovod built in. For a CPU, python:3.12 will do.
ARG FROM_IMAGE_NAME=nvcr.io/nvidia/tensorflow:25.02-tf2-py3
FROM ${FROM_IMAGE_NAME}

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /workspace/transformer-xl
COPY . .

# An image's TensorFlow, Horovod and CUDA libraries were built for each other, so pip must keep
# them. Its TensorFlow is left out of the requirements, as pip would otherwise install what it names.
# The install is editable, so that a checkout mounted here takes this copy's place.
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
