#!/bin/sh
# run.sh BUILD PYTHON [BENCHMARK ARGUMENTS]: checks and times a CUDA build on this machine's GPU.
set -eu
build=$(realpath "$1") python=$2
shift 2
stage() { printf '\n== %s (after %d s)\n' "$1" $(($(date +%s) - start)); }
start=$(date +%s)

rm -rf "$build/site"
cmake -E copy_directory python/opwright "$build/site/opwright"
cmake --install "$build" --prefix "$build/site" > /dev/null
export PYTHONPATH="$build/site" PYTHONUNBUFFERED=1

stage "Against the references"
(cd "$build" && ctest --output-on-failure --parallel "$JOBS" --exclude-regex sanitized)

stage "In PyTorch"
"$python" tests/cuda/test_torch.py

stage "Beside PyTorch"
"$python" -m bench.cuda "$@"

stage "Under compute-sanitizer"
(cd "$build" && ctest --output-on-failure --parallel "$JOBS" --tests-regex sanitized)

stage "Passed"
