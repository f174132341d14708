#!/bin/sh
# Makes sure that the system packages for these jobs are there: build, test, c++, python, lint, clang,
# cross, ccache and speech.
# As root on Debian or Ubuntu it installs what is missing; elsewhere it says what to install.
set -eu

has() { command -v "$1" > /dev/null; }
has_header() { echo "#include <$1>" | ${CC:-cc} -include stdarg.h -E - > /dev/null 2>&1; }
has_python() {
    "${PYTHON:-python3}" -c 'import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info < (3, 11) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' 2> /dev/null
}
has_libomp() { ls /usr/lib/llvm-*/lib/clang/*/include/omp.h > /dev/null 2>&1; }
has_clang_runtime() { [ -d "$(clang -print-resource-dir 2> /dev/null)/lib/linux" ]; }

case $(uname -m) in
aarch64) foreign=x86_64 debian_foreign=amd64 ;;
*) foreign=aarch64 debian_foreign=arm64 ;;
esac

missing=
need() {
    packages=$1
    shift
    "$@" || missing="$missing $packages"
}

for job in "$@"; do
    case $job in
    build)
        need "gcc libc6-dev" has_header stdio.h
        need cmake has cmake
        ;;
    test)
        need libcmocka-dev has_header cmocka.h
        need libdlpack-dev has_header dlpack/dlpack.h
        need g++ has "${CXX:-c++}"
        need pkg-config has pkg-config
        ;;
    c++)
        need g++ has "${CXX:-c++}"
        ;;
    python)
        need "python3-venv python3-dev" has_python
        ;;
    lint)
        need clang-format has clang-format
        need clang-tidy has run-clang-tidy
        need libomp-dev has_libomp
        ;;
    ccache)
        need ccache has ccache
        ;;
    speech)
        need espeak-ng has espeak-ng
        ;;
    clang)
        need "clang libclang-rt-dev" has_clang_runtime
        need libomp-dev has_libomp
        ;;
    cross)
        need qemu-user has "qemu-$foreign"
        need "gcc-$(echo $foreign | tr _ -)-linux-gnu libc6-dev-$debian_foreign-cross" \
            has "$foreign-linux-gnu-gcc"
        need "libcmocka-dev:$debian_foreign libgomp1:$debian_foreign" \
            test -e "/usr/lib/$foreign-linux-gnu/libcmocka.so"
        ;;
    esac
done
[ -n "$missing" ] || exit 0
case $missing in
*:*) first="dpkg --add-architecture $debian_foreign" ;;
*) first= ;;
esac

# Ubuntu keeps other architectures on other servers, which its user must add.
if has apt-get && [ "$(id -u)" = 0 ] && { [ -z "$first" ] || grep -qx ID=debian /etc/os-release; }; then
    echo "Installing$missing"
    $first
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing > /dev/null
    case $missing in
    *python3*) has_python || { echo "Python 3.11 or newer is needed: make PYTHON=..." >&2 && exit 1; } ;;
    esac
else
    echo "Some packages are missing. On Debian or Ubuntu, as root:" >&2
    echo "    ${first:+$first && }apt-get update && apt-get install$missing" >&2
    exit 1
fi
