#!/usr/bin/env bash
# Builds Horovod against the installed TensorFlow, caches the wheel and installs it.
#
#   PYTHON     the interpreter to install into (default: the checkout's .venv, else python3)
#   MAKEFLAGS  compile jobs (default: one per core, at most 8)
#   HOROVOD_*  Horovod's own build options, which override what is detected here
set -euo pipefail

readonly VERSION=0.28.1
readonly SHA256=92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
if [[ -z ${PYTHON:-} && -x $checkout/.venv/bin/python ]]; then
  PYTHON=$checkout/.venv/bin/python
fi
PYTHON=${PYTHON:-python3}
export TF_CPP_MIN_LOG_LEVEL=3

fail() {
  echo "Error: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

pip() { "$PYTHON" -m pip --quiet --disable-pip-version-check "$@"; }

horovod_works() { "$PYTHON" -c 'import horovod.tensorflow' &>/dev/null; }

choose_options() {
  export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1
  export HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1
  if [[ -z ${HOROVOD_WITHOUT_MPI:-} ]] && has mpicxx &&
    mpicxx -E -x c++ - <<<'#include <mpi.h>' &>/dev/null; then
    export HOROVOD_WITH_MPI=1
  elif [[ -z ${HOROVOD_WITH_MPI:-} ]]; then
    export HOROVOD_WITHOUT_MPI=1
  fi
  if [[ -z ${HOROVOD_GPU_OPERATIONS:-} ]] && nvidia-smi --list-gpus &>/dev/null; then
    has nvcc || [[ -x ${HOROVOD_CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]] ||
      fail "There is a GPU but no nvcc. Install the CUDA toolkit and NCCL, or set" \
        "HOROVOD_CUDA_HOME. Training also works without Horovod."
    export HOROVOD_GPU_OPERATIONS=NCCL
  fi
}

# Everything that a wheel depends on, this script's patches included.
build_key() {
  {
    "$PYTHON" -c 'import platform, sys; print(sys.version, platform.machine(), platform.libc_ver())'
    env | grep '^HOROVOD_' | sort
    [[ -z ${HOROVOD_WITH_MPI:-} ]] || mpicxx -show
    [[ -z ${HOROVOD_GPU_OPERATIONS:-} ]] || ! has nvcc || nvcc --version
    declare -f patch_source
  } | sha256sum | cut -c1-12
}

patch_source() {
  # This file no longer compiles. It serves only all-reduces inside XLA, and ours is outside.
  : >horovod/tensorflow/xla_mpi_ops.cc
  # TensorFlow 2.21 stopped exporting AsGpuStreamValue.
  sed -i -e '/^GpuStreamHandle AsGpuStreamValue/d' \
    -e 's/stream_executor::gpu::AsGpuStreamValue/NativeStream/' \
    -e '/^#undef LOG$/a #define NativeStream(s) static_cast<GpuStreamHandle>((s)->platform_specific_handle().stream)' \
    horovod/tensorflow/mpi_ops.cc
  # Gloo's data connections ignore the chosen interface and use the host name's address, which
  # may be public, or loopback, or missing (a crash).
  sed -i '/^void GlooContext::InitializeForProcessSet/,/CreateDevice/s/= gloo_iface_;/= global_context.gloo_iface_;/' \
    horovod/common/gloo/gloo_context.cc
  # CUDA 13 has dropped C++11.
  sed -i 's/CMAKE_CUDA_STANDARD 11/CMAKE_CUDA_STANDARD 17/' horovod/common/ops/cuda/CMakeLists.txt
  # GCC 13 no longer includes these by the way. Debug information and a second, unused copy of
  # Gloo only lengthen the build.
  sed -i -e 's/-Wall -ftree-vectorize/-ftree-vectorize -include cstdint -include stdexcept -include string/' \
    -e 's/"-O2" "-O3"/"-O2 -g" "-O3"/' \
    -e 's|add_subdirectory(third_party/gloo)|add_subdirectory(third_party/gloo EXCLUDE_FROM_ALL)|' \
    CMakeLists.txt
}

build_wheel() {
  local cache=$1 cores
  has c++ || fail "Horovod needs a C++ compiler. On Debian or Ubuntu: apt-get install g++ make cmake"
  has cmake || fail "Horovod needs CMake. On Debian or Ubuntu: apt-get install cmake"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  pip install setuptools wheel cffi
  echo "horovod==$VERSION --hash=sha256:$SHA256" >"$work/source.txt"
  pip download --no-deps --no-build-isolation --no-binary horovod --require-hashes \
    --requirement "$work/source.txt" --dest "$work"
  tar -xzf "$work/horovod-$VERSION.tar.gz" -C "$work"
  (cd "$work/horovod-$VERSION" && patch_source)

  mkdir -p "$cache"
  echo "Compiling Horovod $VERSION, which takes a few minutes. The log is $cache/build.log"
  cores=$(nproc)
  # CMake 4 refuses the old minimum version that Gloo declares.
  MAKEFLAGS=${MAKEFLAGS:--j$((cores < 8 ? cores : 8))} CMAKE_POLICY_VERSION_MINIMUM=3.5 \
    "$PYTHON" -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$work/wheel" \
    "$work/horovod-$VERSION" &>"$cache/build.log" ||
    fail "Horovod did not compile: see $cache/build.log. Training also works without it."
  mv "$work"/wheel/horovod-*.whl "$cache"
}

has "$PYTHON" || fail "PYTHON=$PYTHON is not a program."
if horovod_works; then
  echo "Horovod is already installed."
  exit
fi
tensorflow=$("$PYTHON" -c 'import tensorflow; print(tensorflow.__version__)' 2>/dev/null) ||
  fail "$PYTHON has no TensorFlow. Run \`pip install -r requirements.txt\` first."

choose_options
cache=${XDG_CACHE_HOME:-$HOME/.cache}/transformer-xl/horovod/tensorflow-$tensorflow-$(build_key)
pip install cloudpickle packaging psutil pyyaml
compgen -G "$cache/horovod-*.whl" >/dev/null || build_wheel "$cache"
pip install --no-deps --force-reinstall "$cache"/horovod-*.whl
horovod_works || fail "Horovod was built but does not load. To see why:" \
  "$PYTHON -c 'import horovod.tensorflow'"
echo "Installed Horovod $VERSION for TensorFlow $tensorflow."
