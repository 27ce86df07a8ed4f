# Sourced by the other scripts: finds the checkout, and installs what they need.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}
checked_flags='-O1 -g1 -D_GLIBCXX_ASSERTIONS'
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
if ! command -v nvcc >/dev/null && [ -x /usr/local/cuda/bin/nvcc ]; then PATH=$PATH:/usr/local/cuda/bin; fi

say() { echo "taut: $*" >&2; }

die() {
  say "$@"
  exit 1
}

# Installs the missing ones among these Debian packages, if this user can without a password.
# Elsewhere CMake fetches the libraries itself, and names any tool that is missing.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local package missing=() as_root=()
  for package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || as_root=(sudo -n)
  say "installing ${missing[*]}"
  # The lock on the checkout makes scripts that run side by side take turns.
  { flock 9 && "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
  } 9<"$root" </dev/null >/dev/null || say "could not install them; going on without"
}

# Makes .venv with what any build needs, and puts it first on the path.
enter_venv() {
  install_packages g++ libhwy-dev nlohmann-json3-dev
  if [ ! -x "$venv/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv python3-dev
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  export PATH=$venv/bin:$PATH
}

# The CUDA architectures of this machine's GPUs, as a CMake list. Empty without a GPU that Taut runs on, or without nvcc.
local_architectures() {
  command -v nvcc >/dev/null || return 0
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    sed -nE 's/^([89]|[1-9][0-9])\.([0-9])$/\1\2/p' | sed -E 's/^90$/90a-real/; s/^...$/90-virtual/' | sort -u | paste -sd ';'
}

# Builds the package into .venv, for this machine's GPUs only, unless they and the sources are those of the last build.
install_taut() {
  local architectures setting= state
  architectures=$(local_architectures)
  if [ -n "$architectures" ]; then
    setting=-DTAUT_CUDA_ARCHITECTURES=$architectures
  elif [ -e /etc/nv_tegra_release ]; then # A Jetson's nvidia-smi may not tell.
    setting=-DTAUT_CUDA_ARCHITECTURES=87
  elif [ ! -e /dev/nvidiactl ]; then
    setting=-DTAUT_CUDA=OFF
  fi
  state=$(cd "$root" && { echo "$setting $(command -v nvcc)"; find CMakeLists.txt pyproject.toml cmake include python src \
    -type f -not -path '*/__pycache__/*' -print0 | sort -z | xargs -0 sha256sum; } | sha256sum)
  [ "$state" != "$(cat "$venv/built-from" 2>/dev/null)" ] || return 0
  enter_venv
  [ "$setting" != -DTAUT_CUDA=OFF ] || say "no NVIDIA GPU was found, so this build is for the CPU only"
  say "building into .venv, which takes a few minutes"
  CMAKE_ARGS="$setting ${CMAKE_ARGS:-}" CMAKE_BUILD_PARALLEL_LEVEL=$jobs pip install --quiet "$root" </dev/null >&2
  echo "$state" >"$venv/built-from"
}

install_test_requirements() {
  enter_venv
  pip install --quiet --no-compile -r "$root/tests/requirements.txt"
}

# Runs a GoogleTest program in one process for each job.
run_sharded() {
  seq 0 $((jobs - 1)) | GTEST_TOTAL_SHARDS=$jobs xargs -P "$jobs" -I @ env GTEST_SHARD_INDEX=@ "$@" --gtest_brief=1 |
    grep -vE ': Skipped$|^no GPU$'
}
