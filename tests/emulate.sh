#!/bin/sh
# Runs the C tests of two builds under qemu: emulate.sh NATIVE_BUILD CROSS_BUILD. An instruction
# that leaks out of its tier is illegal on the older CPUs.
set -eu
case $(uname -m) in
aarch64) arm=$1 x86=$2 ;;
*) x86=$1 arm=$2 ;;
esac
export OPWRIGHT_TEST_EMULATED=1

# the best tier there, cases, build, command, tests
on() {
    for test in $5; do
        echo "OPWRIGHT_TEST_BEST_TIER=$1 OPWRIGHT_TEST_MOST_CASES=$2 $4 $3/test_$test"
    done
}

kernels="registry quant groups search mamba mamba1 conv delta moe compressor indexer sparse_attention mhc activation float_engine vector_math half api"
# A CPU that has AVX2 and no later tier runs these tests as Haswell would, so one is enough.
haswell=$kernels
if grep -qw avx2 /proc/cpuinfo && ! grep -qwE 'avx_vnni|avx512f' /proc/cpuinfo; then haswell=half; fi
{
    on neon_i8mm 6 "$arm" "qemu-aarch64 -cpu max" "promises $kernels"
    on neon 2 "$arm" "qemu-aarch64 -cpu cortex-a53" "registry quant"
    on portable 3 "$x86" "qemu-x86_64 -cpu Nehalem" "$kernels"
    on avx2 3 "$x86" "OPWRIGHT_TEST_QEMU_F16C=1 qemu-x86_64 -cpu Haswell" "$haswell"
    # qemu has no AVX-VNNI, so the tests carry out that one instruction when it traps.
    [ "$x86" != "$1" ] || on avx2_vnni 30 "$x86" OPWRIGHT_TEST_TRAP_VNNI=1 "quant groups"
} | xargs -P "${JOBS:-1}" -I {} sh -c \
    'log=$({} 2>&1) && echo "passed: {}" || { echo "$log"; echo "FAILED: {}"; exit 1; }'
