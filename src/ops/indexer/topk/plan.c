/* A task scores a tile and chooses for its tokens. Where the tiles are few, as in decoding, the
 * entries are cut into parts too: the keys are then shared, and the last task to end chooses. */
#include <stdatomic.h>

#include "gemm/float/float.h"
#include "ops/indexer/topk/kernel.h"

typedef struct tiling {
    const ow_float_tier *tier;
    const ow_indexer_scorer *scorer;
    const ow_indexer_kernel *kernel;
    int64_t tokens; /* of a tile */
    int64_t parts;
} tiling;

typedef struct job {
    ow_indexer_call op;
    tiling tiling;
    int64_t row_tiles, tiles, key_stride;
    /* With several parts. */
    int32_t *keys;    /* [tiles, tokens, key_stride] */
    atomic_int *done; /* [tiles]: the parts that have ended */
} job;

static bool needs_scores(const ow_lightning_indexer *args, int64_t entries) {
    return entries > (args->return_value ? 0 : args->topk);
}

static void lay_out_shared(ow_arena *arena, job *it) {
    const ow_lightning_indexer *args = &it->op.args;
    it->row_tiles = ow_ceil_div(args->S, it->tiling.tokens);
    it->tiles = args->B * it->row_tiles;
    it->key_stride = it->tiles && needs_scores(args, args->n)
                         ? ow_round_up(args->n, OW_LINE_WORDS) + OW_LINE_WORDS
                         : 0;
    if (it->tiling.parts > 1) {
        it->keys = OW_ARENA_TAKE(arena, int32_t, it->tiles * it->tiling.tokens * it->key_stride);
        it->done = OW_ARENA_TAKE(arena, atomic_int, it->tiles);
    }
}

/* Returns the keys of a tile that has one part. */
static int32_t *lay_out(ow_arena *arena, ow_indexer_task *task, const job *it) {
    const ow_lightning_indexer *args = &it->op.args;
    const ow_float_tier *tier = it->tiling.tier;
    const int64_t words = ow_ceil_div(args->D, tier->word_depth), tokens = it->tiling.tokens;
    const int64_t places = it->tiles ? ow_min(args->topk, args->n) + 1 : 0;
    *task = (ow_indexer_task){&it->op, tier, .scorer = it->tiling.scorer};
    task->q = ow_arena_floats(arena, tokens * args->H, words);
    task->w = ow_arena_floats(arena, tokens, args->H);
    task->panel = (ow_floats){OW_ARENA_TAKE(arena, float, words * tier->nr), tier->nr};
    task->scores = OW_ARENA_TAKE(arena, float, tier->nr);
    task->chosen = OW_ARENA_TAKE(arena, uint64_t, places);
    task->spare = OW_ARENA_TAKE(arena, uint64_t, places);
    return OW_ARENA_TAKE(arena, int32_t, it->tiling.parts > 1 ? 0 : tokens * it->key_stride);
}

static void run_task(const job *it, const ow_indexer_task *task, int32_t *keys, int64_t index,
                     int64_t part) {
    const ow_lightning_indexer *args = &it->op.args;
    const tiling *how = &it->tiling;
    const int64_t row = index / it->row_tiles, start = index % it->row_tiles * how->tokens;
    ow_indexer_tile tile = {.first = args->n, .keys = keys, .key_stride = it->key_stride};
    for (int64_t t = start; t < ow_min(start + how->tokens, args->S); t++) {
        const ow_indexer_token token = ow_indexer_query_at(&it->op, row * args->S + t);
        if (needs_scores(args, token.entries)) {
            tile.token[tile.count++] = token;
            tile.first = ow_min(tile.first, token.first);
            tile.end = ow_max(tile.end, token.first + token.entries);
        } else if (part == 0)
            how->kernel->choose(task, &token, NULL);
    }
    if (tile.count == 0)
        return;
    const int64_t nr = how->tier->nr, panels = ow_ceil_div(tile.end - tile.first, nr);
    const int64_t first = tile.first + ow_part_start(panels, how->parts, part) * nr;
    const int64_t end = tile.first + ow_part_start(panels, how->parts, part + 1) * nr;
    if (first < end)
        how->kernel->score(task, &tile, first, ow_min(end, tile.end));
    if (how->parts > 1 && atomic_fetch_add(&it->done[index], 1) < how->parts - 1)
        return;
    for (int i = 0; i < tile.count; i++)
        how->kernel->choose(task, &tile.token[i],
                            keys + i * tile.key_stride + (tile.token[i].first - tile.first));
}

/* Later tiles see more entries, so they go first. */
static void run_tasks(const void *context, ow_worker *worker) {
    const job *it = context;
    const int64_t parts = it->tiling.parts, tile_keys = it->tiling.tokens * it->key_stride;
    ow_indexer_task task;
    int32_t *own_keys = lay_out(&(ow_arena){worker->scratch, 0}, &task, it);
    for (int64_t index; (index = ow_next_task(worker)) >= 0;) {
        const int64_t tile = it->tiles - 1 - index / parts;
        run_task(it, &task, parts > 1 ? it->keys + tile * tile_keys : own_keys, tile,
                 index % parts);
    }
}

/* Their q fills at most half of L2, and their keys no more than a core's share of L3. */
static int64_t tokens_of_a_tile(const ow_lightning_indexer *args, const ow_cpu *cpu,
                                const ow_float_tier *tier) {
    enum { KEY_BYTES = 4 << 20 };
    const int64_t q_bytes = args->H * ow_ceil_div(args->D, tier->word_depth) * OW_WORD;
    const int64_t fit = ow_min(cpu->l2_bytes / 2 / q_bytes, KEY_BYTES / OW_WORD / (args->n + 1));
    return ow_max(ow_min(ow_min(fit, OW_INDEXER_MAX_TILE), args->S), 1);
}

static const ow_indexer_scorer *scorer_for(const ow_float_tier *tier, const ow_cpu *cpu) {
#ifdef OW_HAVE_AVX512_BF16
    if (tier->isa == OW_ISA_AVX512_BF16)
        return &ow_indexer_avx512_bf16;
#endif
    (void)tier;
    return OW_SIMD_SELECT(ow_indexer_f32, cpu);
}

void ow_lightning_indexer_plan(opw_plan *plan) {
    enum { TASKS_PER_THREAD = 8, LEAST_PART = 64 };
    job it = {.op = ow_indexer_call_of(&plan->call)};
    const ow_lightning_indexer *args = &it.op.args;
    const ow_float_tier *tier = ow_float_tier_for(&plan->cpu, args->q->dtype);
    const int64_t scored = needs_scores(args, args->n) ? args->n : 0;
    const double cycles = (double)args->q->numel * (double)scored / tier->macs_per_cycle +
                          (double)args->sparse_indices->numel;
    plan->threads = ow_readers_worth(&plan->cpu, plan->threads, cycles);

    const int64_t tokens = tokens_of_a_tile(args, &plan->cpu, tier);
    const int64_t tiles = ow_max(args->B * ow_ceil_div(args->S, tokens), 1);
    const int64_t wanted = plan->threads > 1 ? TASKS_PER_THREAD * plan->threads : 1;
    const int64_t parts = ow_max(ow_min(ow_ceil_div(wanted, tiles), scored / LEAST_PART), 1);
    it.tiling = (tiling){tier, scorer_for(tier, &plan->cpu),
                         OW_SIMD_SELECT(ow_indexer_topk, &plan->cpu), tokens, parts};
    *OW_PLAN_STATE(plan, tiling) = it.tiling;
    plan->kernel = "indexer_topk";
    plan->isa = tier->isa;
    plan->threads = (int)ow_min(plan->threads, tiles * parts);
    lay_out_shared(&plan->shared, &it);
    lay_out(&plan->scratch, &(ow_indexer_task){0}, &it);
}

void ow_lightning_indexer_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    job it = {ow_indexer_call_of(call), .tiling = *OW_PLAN_STATE(plan, const tiling)};
    lay_out_shared(&(ow_arena){team->shared, 0}, &it);
    for (int64_t i = 0; it.done && i < it.tiles; i++)
        atomic_init(&it.done[i], 0);
    ow_parallel(team, it.tiles * it.tiling.parts, run_tasks, &it);
}
