#include "ops/indexer/target/kernel.h"

#include "simd/rows.h"

static void visit(ow_indexer_target_task *task, const ow_indexer_token *token) {
    const ow_lightning_indexer_target *args = &task->args;
    const ow_chosen_kernel *kernel = &OW_SIMD_NAME(ow_indexer_chosen);
    const ow_view *lse = args->softmax_lse;
    const int64_t H = args->H;
    const float scale =
        (float)(args->softmax_scale != 0 ? args->softmax_scale : 1 / sqrt((double)args->D));
    const ow_block by_tokens = {lse->data + token->row * lse->stride[0], lse->dtype, lse->stride[2],
                                lse->stride[3]};
    vf_load_block(task->lse, ow_block_from(by_tokens, token->column, 0), 1, H);
    for (int64_t h = H; h % VF_LANES; h++)
        task->lse.data[h] = INFINITY; /* so that the lanes past the heads add 0 */
    kernel->multiply(&task->chosen, &task->batch, args->cmp_sparse_indices, token);
    for (int64_t j = 0; j < task->chosen.count; j++) {
        vf sum = vf_splat(0);
        for (int64_t v = 0; v < vf_count(H); v++)
            sum += vf_exp(
                vf_fma(vf_row(task->chosen.dots, j)[v], vf_splat(scale), -vf_row(task->lse, 0)[v]));
        task->shares[j] = vf_reduce_add(sum) / (float)H;
    }
    kernel->scatter(&task->chosen, args->attn_softmax_l1_norm, token, task->shares);
}

const ow_indexer_target_kernel OW_SIMD_NAME(ow_indexer_target) = {visit};
