#include "ops/indexer/topk/kernel.h"

#include "simd/rows.h"

/* ---- Scores ---- */

/* Between the bits of a float and its key, either way: negative floats count backwards. */
#define FLIPPED(bits) ((bits) ^ ((bits) >> 31 & INT32_MAX))

OW_INLINE vi keys_of(vf scores) {
    const vi bits = (vi)vf_unify_nan(scores + 0.0f); /* -0 becomes 0 */
    return FLIPPED(bits);
}

static void pack(const ow_indexer_task *task, ow_floats to, bool as_rows, ow_block from,
                 int64_t outer) {
    OW_SIMD_NAME(ow_float_pack)
        .pack((char *)to.data, to.stride * OW_WORD, as_rows, task->tier->word_depth, from, outer,
              task->op->batch.D);
}

static void score(const ow_indexer_task *task, const ow_indexer_tile *tile, int64_t first,
                  int64_t end) {
    const ow_lightning_indexer *args = &task->op->args;
    const ow_float_tier *tier = task->tier;
    for (int i = 0; i < tile->count; i++) {
        pack(task, ow_floats_from(task->q, i * args->H), true,
             ow_indexer_part(args->q, &tile->token[i]), args->H);
        vf_load_block(ow_floats_from(task->w, i), ow_indexer_part(args->w, &tile->token[i]), 1,
                      args->H);
    }
    ow_indexer_product product = {args->H, ow_ceil_div(args->D, tier->word_depth),
                                  .panel = task->panel};
    const int64_t issues = ow_ceil_div(args->H, tier->mr);
    for (int64_t entry = first, next; entry < end; entry = next) {
        const ow_block panel = ow_indexer_entries(args->k, tile->token[0].row, entry);
        next = ow_min(entry + tier->nr, end);
        if (next - entry < tier->nr) /* what the scratch held may be subnormal, and slow */
            vf_clear_rows(task->panel, product.words);
        pack(task, task->panel, false, panel, next - entry);
        if (next < end)
            product.next = ow_prefetch_cursor_over(ow_block_from(panel, tier->nr, 0),
                                                   ow_min(tier->nr, end - next), args->D, issues);
        for (int i = 0; i < tile->count; i++) {
            const ow_indexer_token *token = &tile->token[i];
            if (next <= token->first || token->first + token->entries <= entry)
                continue;
            int32_t *keys = tile->keys + i * tile->key_stride + entry - tile->first;
            product.q = ow_floats_from(task->q, i * args->H);
            product.w = ow_floats_row(task->w, i);
            task->scorer->score(&product, task->scores);
            for (int64_t v = 0; v < vf_count(next - entry); v++)
                vi_store(keys + v * VF_LANES, keys_of(((const vf *)task->scores)[v]));
        }
    }
}

/* ---- The choice. A chosen entry is its key << 32 | its index. ---- */

static int64_t count_above(const int32_t *keys, int64_t vectors, int32_t bound) {
    vi counts = {0};
    for (int64_t v = 0; v < vectors; v++)
        counts -= vi_load(keys + v * VF_LANES) > bound;
    int64_t count = 0;
    for (int lane = 0; lane < VF_LANES; lane++)
        count += counts[lane];
    return count;
}

/* A bound that at least `topk` keys reach and at most `topk` exceed, by bisection. That is at most
 * 32 passes without a branch, whatever the scores are. */
static int32_t find_bound(const int32_t *keys, int64_t vectors, int64_t topk) {
    int64_t bound = INT32_MIN;
    for (int64_t step = INT64_C(1) << 31, count = -1; step > 0 && count != topk; step /= 2) {
        count = count_above(keys, vectors, (int32_t)(bound + step - 1));
        bound += count >= topk ? step : 0;
    }
    return (int32_t)bound;
}

/* The best `topk` of `count` keys, by ascending index. */
static void select_best(uint64_t *chosen, int32_t *keys, int64_t count, int64_t topk) {
    vi_store(keys + count, vi_splat(INT32_MIN)); /* below any key */
    const int32_t bound = count > topk ? find_bound(keys, vf_count(count), topk) : INT32_MIN;
    int64_t ties = topk - count_above(keys, vf_count(count), bound);
    for (int64_t j = 0; j < count; j++) {
        const bool takes_tie = (keys[j] == bound) & (ties > 0);
        *chosen = (uint64_t)keys[j] << 32 | (uint64_t)j;
        chosen += (keys[j] > bound) | takes_tie;
        ties -= takes_tie;
    }
}

/* A stable radix sort by descending key. Its passes are even, so the result is in `chosen`. */
static void sort_best_first(uint64_t *chosen, uint64_t *spare, int64_t count) {
    enum { DIGITS = 256 };
    const uint64_t descending = INT64_MAX;
    for (int shift = 32; shift < 64; shift += 8) {
        int32_t start[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++)
            start[((chosen[i] ^ descending) >> shift) % DIGITS + 1]++;
        for (int digit = 1; digit < DIGITS; digit++)
            start[digit] += start[digit - 1];
        for (int64_t i = 0; i < count; i++)
            spare[start[((chosen[i] ^ descending) >> shift) % DIGITS]++] = chosen[i];
        uint64_t *sorted = spare;
        spare = chosen;
        chosen = sorted;
    }
}

/* A token's row of results: the lower halves of `count` words, and then `padding`. */
static void store_results(const ow_view *view, const ow_indexer_token *token, const uint64_t *words,
                          int64_t count, const void *padding) {
    const ow_block row = ow_indexer_part(view, token);
    ow_copy_strided(row.data, row.column_stride, (const char *)words, sizeof *words, count, 4);
    if (count < view->shape[3])
        ow_copy_strided(ow_block_from(row, 0, count).data, row.column_stride, padding, 0,
                        view->shape[3] - count, 4);
}

static void choose(const ow_indexer_task *task, const ow_indexer_token *token, int32_t *keys) {
    const ow_lightning_indexer *args = &task->op->args;
    const int64_t count = ow_min(token->entries, args->topk);
    uint64_t *chosen = task->chosen;
    if (keys)
        select_best(chosen, keys, token->entries, count);
    for (int64_t j = 0; !keys && j < count; j++)
        chosen[j] = (uint64_t)j;
    if (args->return_value && count > 1)
        sort_best_first(chosen, task->spare, count);
    store_results(args->sparse_indices, token, chosen, count, &(int32_t){-1});
    if (!args->return_value)
        return;
    for (int64_t i = 0; i < count; i++)
        chosen[i] = (uint32_t)FLIPPED((int32_t)(chosen[i] >> 32));
    store_results(args->sparse_values, token, chosen, count, &(float){-INFINITY});
}

const ow_indexer_kernel OW_SIMD_NAME(ow_indexer_topk) = {score, choose};
