/* Choosing the tier and the blocks, and for each matrix its path. */
#include "gemm/lowbit/lowbit.h"

#include "gemm/split.h"
#include "machine/tuning.h"

static const ow_lowbit_tier *tier_for(const ow_cpu *cpu) {
    static const ow_lowbit_tier *const best_first[] = {
#ifdef OW_HAVE_AVX512_VNNI
        &ow_lowbit_avx512_vnni,
#endif
#ifdef OW_HAVE_AVX2_VNNI
        &ow_lowbit_avx2_vnni,
#endif
#ifdef OW_HAVE_AVX512
        &ow_lowbit_avx512,
#endif
#ifdef OW_HAVE_AVX2
        &ow_lowbit_avx2,
#endif
#ifdef OW_HAVE_NEON_DOTPROD
        &ow_lowbit_neon_dotprod,
#endif
#ifdef OW_HAVE_NEON
        &ow_lowbit_neon,
#endif
        &ow_lowbit_portable,
    };
    int i = 0;
    while (i + 1 < OW_COUNT(best_first) && !ow_cpu_has(cpu, best_first[i]->isa))
        i++;
    return best_first[i];
}

void ow_lowbit_plan(ow_lowbit_tiling *tiling, int64_t mc, int64_t n, int64_t k, const ow_cpu *cpu) {
    /* A GEMV's streams should be long. A blocked product's totals share L2 with a slice of A. */
    enum { GEMV_NC = 2048, NC = 128, WIDEST_TILE = OW_LOWBIT_STREAMS * OW_LOWBIT_COLUMNS };
    const ow_tuning *tuning = ow_tuning_of(cpu);
    const ow_lowbit_tier *tier = tier_for(cpu);
    const bool is_gemv = mc <= OW_LOWBIT_FEW_ROWS;
    const int64_t in_half_of_l1 = cpu->l1_bytes / 2 / (tier->panels * OW_LOWBIT_COLUMNS);
    const int64_t max_kc = ow_max(in_half_of_l1 / OW_LOWBIT_MAX_BLOCK, 1) * OW_LOWBIT_MAX_BLOCK;
    *tiling = (ow_lowbit_tiling){
        .tier = tier,
        .widener = OW_SIMD_SELECT(ow_lowbit_widen, cpu),
        .quantizer = OW_SIMD_SELECT(ow_quantize, cpu),
        .convert = OW_SIMD_SELECT(ow_convert, cpu),
        .is_gemv = is_gemv,
        .has_many_streams = tier->panels == 1 || tuning->reads_many_streams,
        .prefetches_each_line = tier->panels == 1 || tuning->prefetches_each_line,
        .mc = mc,
        .nc = even_part(n, is_gemv ? GEMV_NC : NC, WIDEST_TILE),
        .kc = even_part(k, max_kc, OW_LOWBIT_MAX_BLOCK),
    };
    if (!is_gemv) {
        const ow_float_traits a = {OPW_FLOAT32, .is_dense_in_k = true, .is_words = true};
        const ow_float_traits b = {OPW_FLOAT32, .uses_buffer = true};
        ow_float_plan_blocks(&tiling->floats, &(ow_float_problem){mc, n, k, a, b}, cpu, mc,
                             tiling->nc);
    }
    ow_arena loading = {0}, multiplying = {0};
    ow_lowbit_lay_out_row(&loading, ow_round_up(k, OW_LOWBIT_MIN_BLOCK));
    ow_lowbit_lay_out(&multiplying, tiling);
    tiling->scratch_bytes =
        ow_max(ow_max(loading.used, multiplying.used), tiling->floats.scratch_bytes);
}

int64_t ow_lowbit_max_row_bytes(int64_t k) {
    return ow_skewed_stride(ow_round_up(k, OW_LOWBIT_MIN_BLOCK) * (int64_t)sizeof(float));
}

static bool is_narrow(const ow_lowbit_header *header, const ow_lowbit_tier *tier) {
    bool fits = header->kind == OW_LOWBIT_U4;
    for (int i = 0; header->has_table && i < OW_COUNT(header->table); i++)
        fits &= ow_abs(header->table[i]) <= tier->offset;
    return fits;
}

ow_lowbit_product ow_lowbit_product_of(const ow_lowbit_tiling *tiling, const char *packed,
                                       bool has_float_activations) {
    const ow_lowbit_tier *tier = tiling->tier;
    const ow_lowbit_matrix matrix = ow_lowbit_matrix_at(packed);
    const bool is_float = has_float_activations || matrix.header.kind == OW_LOWBIT_E4M3;
    const bool narrow = is_narrow(&matrix.header, tier);
    const int64_t a_size = is_float ? (int64_t)sizeof(float) : narrow ? 1 : tier->wide_size;
    const int64_t run = narrow ? ow_min(matrix.scale_block, tier->narrow_run) : matrix.scale_block;
    const int64_t runs_bytes = ow_ceil_div(matrix.depth, run) * (int64_t)sizeof(ow_lowbit_run);
    return (ow_lowbit_product){
        .tiling = tiling,
        .packed = packed,
        .matrix = matrix,
        .is_float = is_float,
        .is_narrow = narrow,
        .a_size = a_size,
        .run = run,
        .row_bytes =
            is_float ? ow_lowbit_max_row_bytes(matrix.depth) : matrix.depth * a_size + runs_bytes,
    };
}
