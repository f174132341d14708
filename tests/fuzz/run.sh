#!/bin/sh
# Runs both fuzzers of a build at once: run.sh BUILD [libFuzzer options]. The corpora grow in
# BUILD/corpus, and an input that fails is left in BUILD.
set -eu
cd "$1"
shift

mkdir -p corpus/call corpus/bench
./opwright-bench --list | awk '/^[^ ]/ { op = $1; next } {
    file = "corpus/bench/seed" NR
    printf "%s%s%s", NR % 4 ? "" : "--threads\t2\t--batch\tfile\f", op, $0 > file
    close(file) }'

fuzz() {
    name=$1
    shift
    "./fuzz_$name" -timeout=25 -print_funcs=0 -artifact_prefix="$name-" "$@" "corpus/$name" < /dev/null 2> "$name.log" &&
        echo "fuzz_$name: $(tail -n 1 "$name.log")" && return
    tail -n 60 "$name.log" >&2
    return 1
}

fuzz call -max_len=160 -len_control=0 "$@" &
status=0
fuzz bench -max_len=1500 "$@" || status=1
wait $! || status=1
exit $status
