#!/bin/sh
# Runs the C tests of two builds under qemu: emulate.sh NATIVE_BUILD CROSS_BUILD. An instruction
# that leaks out of its tier is illegal on the older CPUs.
set -eu
case $(uname -m) in
aarch64) arm=$1 x86=$2 ;;
*) x86=$1 arm=$2 ;;
esac

# cases, build, command, tests
on() {
    for test in $4; do
        echo "OPWRIGHT_TEST_MOST_CASES=$1 $3 $2/test_$test"
    done
}

kernels="registry quant mamba moe compressor activation float_engine vector_math half api"
{
    on 6 "$arm" "qemu-aarch64 -cpu max" "$kernels promises"
    on 2 "$arm" "qemu-aarch64 -cpu cortex-a53" "registry quant" # neither sdot nor smmla
    on 4 "$x86" "qemu-x86_64 -cpu Nehalem" "$kernels"           # no AVX
    on 4 "$x86" "qemu-x86_64 -cpu Haswell" "$kernels"           # AVX2 alone
    # qemu has no AVX-VNNI, so the tests carry out that one instruction when it traps.
    [ "$x86" != "$1" ] || on 30 "$x86" OPWRIGHT_TEST_TRAP_VNNI=1 quant
} | xargs -P "${JOBS:-1}" -I {} sh -c \
    'log=$({} 2>&1) && echo "passed: {}" || { echo "$log"; echo "FAILED: {}"; exit 1; }'
