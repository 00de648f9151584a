#!/usr/bin/env bash
# Builds Horovod against the installed TensorFlow, caches the wheel and installs it.
# A Horovod that already fits this TensorFlow and this machine is left alone.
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

need_compiler() {
  has c++ || fail "Horovod needs a C++ compiler. On Debian or Ubuntu: apt-get install g++ make cmake"
}

pip() { "$PYTHON" -m pip --quiet --disable-pip-version-check "$@"; }

# Prints what is wrong with the installed Horovod, if anything.
horovod_fault() {
  "$PYTHON" - "$cuda" 2>/dev/null <<'PYTHON' || echo "does not load"
import os, pathlib, re, sys
import horovod.tensorflow as hvd

libraries = pathlib.Path(hvd.__file__).parent.glob("mpi_lib*.so")
linked = re.search(rb"libcudart\.so\.(\d+)", b"".join(file.read_bytes() for file in libraries))
if os.environ.get("HOROVOD_GPU_OPERATIONS") == "NCCL" and not hvd.nccl_built():
    print("was built without NCCL")
elif linked and linked[1].decode() != sys.argv[1]:
    print(f"was built with CUDA {linked[1].decode()}, which is not TensorFlow's")
elif os.environ.get("HOROVOD_WITH_MPI") and not hvd.mpi_built():
    print("was built without MPI")
PYTHON
}

# Prints TensorFlow's version and, if it was built for CUDA, CUDA's major version.
describe_tensorflow() {
  "$PYTHON" - 2>/dev/null <<'PYTHON'
import pathlib, re
import tensorflow as tf

cuda = tf.sysconfig.get_build_info().get("cuda_version", "")
# Recent versions name CUDA's version only in their headers.
header = pathlib.Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h")
if not cuda and header.exists():
    cuda = "".join(re.findall(r'TF_CUDA_VERSION "(.*)"', header.read_text()))
print(tf.__version__, cuda.partition(".")[0])
PYTHON
}

# Sets Horovod's build options for this machine's MPI and GPUs, unless the user has set them.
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
    export HOROVOD_GPU_OPERATIONS=NCCL
  fi
}

# Fails unless nvcc and NCCL suit TensorFlow, and sets $nvcc. Horovod's own build takes minutes to
# notice what is missing, and never notices the wrong CUDA.
check_gpu_tools() {
  local without="Training also works without Horovod." release toolkit
  [[ -n $cuda ]] || fail "This TensorFlow was built without CUDA, so it cannot use a GPU."
  nvcc=${HOROVOD_CUDA_HOME:+$HOROVOD_CUDA_HOME/bin/nvcc}
  nvcc=${nvcc:-$(command -v nvcc || echo /usr/local/cuda/bin/nvcc)}
  [[ -x $nvcc ]] || fail "A build for GPUs needs nvcc, and $nvcc is not there. Install the" \
    "CUDA $cuda toolkit, or set HOROVOD_CUDA_HOME to its folder. $without"
  release=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
  [[ $release == "$cuda" ]] || fail "TensorFlow $tensorflow uses CUDA $cuda, and $nvcc is from" \
    "CUDA $release. Install the CUDA $cuda toolkit, and set HOROVOD_CUDA_HOME to its folder. $without"
  # Horovod compiles with the toolkit's nvcc, but asks the PATH's which architectures there are.
  toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
  PYTHON=$(command -v "$PYTHON")
  export PATH=${nvcc%/*}:$PATH
  [[ $HOROVOD_GPU_OPERATIONS == NCCL ]] || return 0
  need_compiler
  c++ -E -x c++ -I "$toolkit/include" ${HOROVOD_NCCL_HOME:+-I "$HOROVOD_NCCL_HOME/include"} \
    ${HOROVOD_NCCL_INCLUDE:+-I "$HOROVOD_NCCL_INCLUDE"} - &>/dev/null \
    <<<$'#if !__has_include(<nccl.h>)\n#error\n#endif' ||
    fail "A build for GPUs needs NCCL, and nccl.h is not there. Install libnccl-dev for" \
      "CUDA $cuda, or set HOROVOD_NCCL_HOME to its folder. $without"
}

# Prints a hash of everything that a wheel depends on, including this script's patches.
build_key() {
  {
    "$PYTHON" -c 'import platform, sys; print(sys.version, platform.machine(), platform.libc_ver())'
    env | grep '^HOROVOD_' | sort
    [[ -z ${HOROVOD_WITH_MPI:-} ]] || mpicxx -show
    [[ -z ${HOROVOD_GPU_OPERATIONS:-} ]] || "$nvcc" --version
    declare -f patch_source
  } | sha256sum | cut -c1-12
}

# Makes Horovod's source, in the current folder, compile with today's TensorFlow and compilers.
patch_source() {
  # This file no longer compiles. It is for all-reduces inside XLA, which training does not use.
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
  # GCC 13's headers no longer include these three. Debug information and a second, unused copy of
  # Gloo only lengthen the build.
  sed -i -e 's/-Wall -ftree-vectorize/-ftree-vectorize -include cstdint -include stdexcept -include string/' \
    -e 's/"-O2" "-O3"/"-O2 -g" "-O3"/' \
    -e 's|add_subdirectory(third_party/gloo)|add_subdirectory(third_party/gloo EXCLUDE_FROM_ALL)|' \
    CMakeLists.txt
}

# Downloads, patches and compiles Horovod, and moves the wheel into the given folder.
build_wheel() {
  local cache=$1 cores
  need_compiler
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

# Installs the cached wheel. Fails, with the reason in $fault, if it does not fit.
install_wheel() {
  pip install --no-deps --force-reinstall "$cache"/horovod-*.whl || true
  fault=$(horovod_fault)
  [[ -z $fault ]]
}

has "$PYTHON" || fail "PYTHON=$PYTHON is not a program."
read -r tensorflow cuda < <(describe_tensorflow) ||
  fail "$PYTHON has no TensorFlow. Run \`pip install -r requirements.txt\` first."
choose_options
fault=$(horovod_fault)
if [[ -z $fault ]]; then
  echo "Horovod is already installed."
  exit
fi
if "$PYTHON" -c 'import horovod' 2>/dev/null; then
  echo "The installed Horovod $fault, so it needs replacing."
fi
[[ -z ${HOROVOD_GPU_OPERATIONS:-} ]] || check_gpu_tools

cache=${XDG_CACHE_HOME:-$HOME/.cache}/transformer-xl/horovod/tensorflow-$tensorflow-$(build_key)
pip install cloudpickle packaging psutil pyyaml
if ! { compgen -G "$cache/horovod-*.whl" >/dev/null && install_wheel; }; then
  rm -f "$cache"/horovod-*.whl
  build_wheel "$cache"
  install_wheel || fail "The new Horovod $fault. See $cache/build.log, and try:" \
    "$PYTHON -c 'import horovod.tensorflow'"
fi
echo "Installed Horovod $VERSION for TensorFlow $tensorflow."
