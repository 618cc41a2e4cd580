#!/usr/bin/env bash
# Builds the package another way, under build/, and runs the tests on that build.
#
#   tools/test_build.sh FLAVOUR [pytest's arguments]
#   tools/test_build.sh FLAVOUR fuzz [the fuzzer's arguments]
#
# docs/testing.md describes each flavour and what it needs. `python` must have the test extra.
set -euo pipefail
cd "$(dirname "$0")/.."

flavour=${1:?give one of: sanitize clang serial oldest nehalem haswell arm}
shift
folder=build/$flavour
python=(python)
select="not examples"
ignored=()
need_peers=(--ignore-glob="tests/interop/test_"{torch,onnx,dask}"*")
test_extra=(pytest threadpoolctl ml_dtypes hypothesis)

build() {
    FASTCONV_BUILD_DIR=$folder env "$@" python setup.py --quiet build --build-lib "$folder/lib"
}

# It shares its object files with `make build`.
usual_build() {
    folder=build/usual
    build FASTCONV_BUILD_DIR=build
}

emulate() {
    python=("$@")
    select+=" and not plain_memory"
    ignored=("${need_peers[@]}")
    export FASTCONV_TEST_EMULATED=1
}

# Debian's Python for arm64, with the packages that the tests need. It installs nothing on the system.
fetch_arm_python() {
    local root=$1 version
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
    mkdir -p "$root"/apt/{lists,archives}/partial
    touch "$root/apt/status"
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libgomp1 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    version=$(readlink "$root/usr/bin/python3")
    python -m pip install --quiet --only-binary :all: --python-version "${version#python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --target "$root/usr/lib/python3/dist-packages" numpy scipy "${test_extra[@]}"
    touch "$root/complete"
}

case $flavour in
sanitize)
    build FASTCONV_BUILD_SANITIZE=1
    # The interpreter keeps memory until it exits, and tests ask for sizes that must fail.
    python=(env LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libubsan.so)"
        ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 python)
    select+=" and not plain_memory"
    export PYTEST_ADDOPTS=--capture=sys # or the sanitizer's report is lost with the process
    ;;
clang)
    build CC=clang LDSHARED="clang -shared"
    ;;
serial)
    build FASTCONV_BUILD_OPENMP=0
    ;;
oldest)
    usual_build
    python -m venv build/oldest
    read -ra pins < <(python -c 'import tomllib
print(*(name.replace(">=", "==") for name in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]))')
    build/oldest/bin/pip install --quiet "${pins[@]}" "${test_extra[@]}"
    python=("$PWD/build/oldest/bin/python")
    ignored=("${need_peers[@]}")
    ;;
nehalem | haswell)
    usual_build
    emulate qemu-x86_64 -cpu "${flavour^},check=off" "$(command -v python)"
    ;;
arm)
    root=$PWD/$folder/root
    [ -e "$root/complete" ] || fetch_arm_python "$root"
    build _PYTHON_HOST_PLATFORM=linux-aarch64 CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared"
    emulate qemu-aarch64 -L "$root" "$root/usr/bin/python3"
    ;;
*)
    echo "unknown flavour: $flavour" >&2
    exit 2
    ;;
esac

# The build must be found before the checkout's fastconv, in child processes too.
export PYTHONSAFEPATH=1 PYTHONPATH=$PWD/$folder/lib:$PWD/tests:$PWD
if [ "${1:-}" = fuzz ]; then
    exec "${python[@]}" -m support.fuzz "${@:2}"
fi
exec "${python[@]}" -m pytest -o "pythonpath=$folder/lib . docs/examples" -m "$select" \
    --ignore tests/examples --ignore tests/test_race.py "${ignored[@]}" "$@"
