#!/usr/bin/env bash
# Builds the package another way, under build/, and runs the tests on that build.
#
#   tools/test_build.sh FLAVOUR [pytest's arguments]
#   tools/test_build.sh FLAVOUR fuzz [the fuzzer's arguments]
#
# docs/testing.md describes each flavour and what it needs. `python` must have the test extra.
set -euo pipefail
cd "$(dirname "$0")/.."

flavour=${1:?give one of: sanitize clang serial oldest nehalem haswell sapphire arm}
shift
folder=build/$flavour
root=$PWD/$folder/root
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

emulate() { # the emulator's name, and the command that starts Python on it
    export FASTCONV_TEST_EMULATED=$1
    python=("${@:2}")
    select+=" and not plain_memory"
    ignored=("${need_peers[@]}")
}

# Debian's Python with the packages that the tests need.
fetch_python() { # the architecture, by Debian's name and by Python's
    local version
    tools/debian_root.sh "$root" "$1" python3 libgomp1 libstdc++6 busybox-static
    version=$(readlink "$root/usr/bin/python3")
    python -m pip install --quiet --no-compile --only-binary :all: --python-version "${version#python}" \
        --platform "manylinux_2_28_$2" --platform "manylinux2014_$2" \
        --target "$root/usr/lib/python3/dist-packages" numpy scipy "${test_extra[@]}"
    rm -r "$root"/usr/lib/python3/dist-packages/scipy/{*,*/*}/tests
    touch "$root/complete"
}

# The guest sees only its own root, so that gets a copy of the build and the tests, under the same path.
copy_to_guest() {
    local libraries=$root/usr/lib/x86_64-linux-gnu
    rm -rf "${root:?}$PWD"
    mkdir -p "$root$PWD"
    find "$folder/lib" fastconv tests benchmarks tools pyproject.toml -type f ! -name '*.pyc' ! -path 'fastconv/*.so' |
        tar -c -T - | tar -x -C "$root$PWD"
    # Compiling takes Python a minute here, and would take it an hour there.
    "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/usr/bin/python3" -I -m compileall -qq \
        -s "$root" -p / "$root"/usr/lib/python3* "$root$PWD"/{"$folder",tests} || true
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
    emulate qemu qemu-x86_64 -cpu "${flavour^},check=off" "$(command -v python)"
    ;;
sapphire)
    [ -e "$root/complete" ] || fetch_python amd64 x86_64
    usual_build
    copy_to_guest
    # OpenBLAS's kernels for this CPU end in an illegal instruction on Bochs.
    emulate bochs tools/run_in_bochs.sh "$PWD/build/sapphire" "$root" busybox sh -c 'cd "$0" && exec env "$@"' "$PWD" \
        PYTHONSAFEPATH=1 PYTHONPATH="$folder/lib:tests:." FASTCONV_TEST_EMULATED=bochs HOME=/tmp \
        OPENBLAS_CORETYPE=Haswell \
        PYTEST_ADDOPTS="--assert=plain -p no:hypothesispytest -k 'not baseline and (vnni or not avx2)'" /usr/bin/python3
    ;;
arm)
    [ -e "$root/complete" ] || fetch_python arm64 aarch64
    build _PYTHON_HOST_PLATFORM=linux-aarch64 CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared"
    echo "Features : asimddp" > "$root/proc/cpuinfo" # or the guest reads this machine's
    # QEMU's default CPU signs pointers, which is very slow to emulate.
    emulate qemu qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3"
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
if [ -n "${FASTCONV_TEST_EMULATED:-}" ] && [[ "$*" != *tests* ]]; then
    mapfile -t listed < tests/emulated.txt
    set -- "$@" "${listed[@]/#/tests/}"
fi
exec "${python[@]}" -m pytest -o "pythonpath=$folder/lib . docs/examples" -m "$select" \
    --ignore tests/examples --ignore tests/test_race.py "${ignored[@]}" "$@"
