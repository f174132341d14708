#include "ops/moe/ids.h"

/* ---- Counting ---- */

int ow_tally_threads(int64_t ids, int64_t experts, int threads) {
    /* One thread sums the rows of counts, so a part needs many more ids than there are experts. */
    enum { LEAST_IDS_PER_EXPERT = 16, CYCLES_PER_ID = 1 };
    const int64_t most = ids / (LEAST_IDS_PER_EXPERT * ow_max(experts, 1));
    return (int)ow_max(ow_min(ow_threads_worth(threads, CYCLES_PER_ID * (double)ids), most), 1);
}

ow_tally ow_tally_take(ow_arena *arena, int64_t experts, int64_t parts) {
    return (ow_tally){NULL, experts, parts,
                      ow_arena_take(arena, parts + 1, ow_tally_stride(experts))};
}

void ow_tally_begin(ow_tally *tally, const ow_view *ids) {
    tally->ids = ids;
    memset(tally->counts, 0, (size_t)((tally->parts + 1) * ow_tally_stride(tally->experts)));
}

OW_INLINE void count_batch(int64_t *counts, const int64_t *ids, int count, int64_t experts) {
    int64_t slot[OW_ID_BATCH];
    OW_UNROLL
    for (int i = 0; i < count; i++)
        slot[i] = ow_tally_slot(ids[i], experts);
    OW_UNROLL
    for (int i = 0; i < count; i++)
        counts[slot[i]]++;
}

void ow_tally_count_part(const ow_tally *tally, int64_t part) {
    const int64_t experts = tally->experts, end = ow_tally_start(tally, part + 1);
    int64_t buffer[OW_ID_PIECE], *counts = ow_tally_before(tally, part + 1);
    for (int64_t first = ow_tally_start(tally, part); first < end; first += OW_ID_PIECE) {
        const int64_t count = ow_min(OW_ID_PIECE, end - first);
        const int64_t *id = ow_ids_load(tally->ids, first, count, buffer);
        int64_t i = 0;
        for (; i + OW_ID_BATCH <= count; i += OW_ID_BATCH)
            count_batch(counts, id + i, OW_ID_BATCH, experts);
        for (; i < count; i++)
            count_batch(counts, id + i, 1, experts);
    }
}

void ow_tally_accumulate(const ow_tally *tally) {
    for (int64_t row = 2; row <= tally->parts; row++) {
        int64_t *counts = ow_tally_before(tally, row);
        const int64_t *earlier = ow_tally_before(tally, row - 1);
        for (int64_t e = 0; e < tally->experts; e++)
            counts[e] += earlier[e];
    }
}

static void count_parts(const void *tally, ow_worker *worker) {
    for (int64_t part; (part = ow_next_task(worker)) >= 0;)
        ow_tally_count_part(tally, part);
}

void ow_tally_count(const ow_tally *tally, const ow_team *team) {
    ow_parallel(team, tally->parts, count_parts, tally);
    ow_tally_accumulate(tally);
}

/* ---- Sorting ---- */

static void place_parts(const void *context, ow_worker *worker) {
    const ow_routes routes = *(const ow_routes *)context;
    int64_t buffer[OW_ID_PIECE];
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        int64_t *next_row = ow_tally_before(&routes.tally, part);
        for (int64_t e = 0; e < routes.experts; e++)
            next_row[e] += routes.offsets[e];
        const int64_t end = ow_tally_start(&routes.tally, part + 1);
        for (int64_t first = ow_tally_start(&routes.tally, part); first < end;
             first += OW_ID_PIECE) {
            const int64_t count = ow_min(OW_ID_PIECE, end - first);
            const int64_t *id = ow_ids_load(routes.tally.ids, first, count, buffer);
            for (int64_t i = 0; i < count; i++)
                if (ow_is_expert(id[i], routes.experts))
                    routes.route[next_row[id[i]]++] = first + i;
        }
    }
}

ow_routes ow_routes_take(ow_arena *arena, int64_t ids, int64_t experts, int threads) {
    ow_routes routes = {.experts = experts};
    routes.offsets = OW_ARENA_TAKE(arena, int64_t, experts + 1);
    routes.route = OW_ARENA_TAKE(arena, int64_t, ids);
    routes.tally = ow_tally_take(arena, experts, ow_tally_threads(ids, experts, threads));
    return routes;
}

void ow_routes_sort(ow_routes *routes, const ow_view *ids, const ow_team *team) {
    ow_tally_begin(&routes->tally, ids);
    ow_tally_count(&routes->tally, team);
    const int64_t *totals = ow_tally_before(&routes->tally, routes->tally.parts);
    routes->offsets[0] = 0;
    for (int64_t e = 0; e < routes->experts; e++)
        routes->offsets[e + 1] = routes->offsets[e] + totals[e];
    routes->rows = routes->offsets[routes->experts];
    ow_parallel(team, routes->tally.parts, place_parts, routes);
}
