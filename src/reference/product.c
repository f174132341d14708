#include "reference/product.h"

void ow_dense_multiply(const ow_dense *dense, double *c, ow_factor a, ow_factor b, int64_t m,
                       int64_t n, int64_t k) {
    const ow_call *call = dense->call;
    const double ours = 2 * (double)m * (double)n * (double)k;
    const double all = call->op->operations ? call->op->operations(call) : 0;
    ow_cpu cpu;
    if (ow_cpu_get(&cpu, call->op->info.name) != OPW_OK)
        cpu.features = 0; /* every build gives the same bits */
    OW_ASSUME(dense->team.scratch_stride >= OW_DENSE_PRODUCTS * (int64_t)sizeof(double));
    if (k > 0)
        ow_dense_for(dense, ow_ceil_div(m, OW_PRODUCT_ROWS) * ow_ceil_div(n, OW_PRODUCT_COLUMNS),
                     ours < all ? ours / all : 1, OW_SIMD_SELECT(ow_product_block, &cpu)->add_block,
                     &(ow_product){c, a, b, m, n, k});
}
