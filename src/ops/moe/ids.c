#include "ops/moe/ids.h"

#include <inttypes.h>

#include "core/status.h"

/* ---- Reading and writing ---- */

const int64_t *ow_ids_load(const ow_view *ids, int64_t first, int64_t count, int64_t *buffer) {
    int64_t stride;
    if (!ow_view_merge_axes(ids, ids->rank, &stride)) {
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ow_view_index(ids, first + i);
        return buffer;
    }
    const char *from = ids->data + first * stride;
    if (ids->dtype == OPW_INT32 && stride == sizeof(int32_t))
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ow_load_index(from + i * sizeof(int32_t), OPW_INT32);
    else if (ids->dtype == OPW_INT32 || stride != sizeof(int64_t) || (uintptr_t)from % stride)
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ow_load_index(from + i * stride, ids->dtype);
    else
        return (const int64_t *)from;
    return buffer;
}

void ow_ids_store(const ow_view *ids, int64_t first, int64_t count, const int64_t *values) {
    const int64_t size = ow_dtype_size(ids->dtype);
    int64_t stride;
    /* The low bytes of a value come first. */
    if (!ow_view_merge_axes(ids, ids->rank, &stride))
        for (int64_t i = 0; i < count; i++)
            memcpy(ow_view_element(ids, first + i), values + i, (size_t)size);
    else if (count)
        ow_copy_strided(ids->data + first * stride, stride, (const char *)values, sizeof *values,
                        count, size);
}

/* ---- Checking ---- */

/* By sign bits, which any vector unit can gather. */
static bool surely_within(const int64_t *id, int64_t count, int64_t least, int64_t most) {
    uint64_t signs = 0;
    for (int64_t i = 0; i < count; i++)
        signs |= ((uint64_t)id[i] - (uint64_t)least) | ((uint64_t)most - (uint64_t)id[i]);
    return signs >> 63 == 0;
}

opw_status ow_ids_check(const ow_view *ids, int64_t least, int64_t most, const char *op,
                        const char *name) {
    int64_t buffer[OW_ID_PIECE];
    for (int64_t first = 0; first < ids->numel; first += OW_ID_PIECE) {
        const int64_t count = ow_min(OW_ID_PIECE, ids->numel - first);
        const int64_t *id = ow_ids_load(ids, first, count, buffer);
        for (int64_t i = surely_within(id, count, least, most) ? count : 0; i < count; i++)
            if (id[i] < least || id[i] > most)
                return ow_fail(OPW_ERROR_ARGUMENT, op,
                               "`%s` has %" PRId64 " at flat position %" PRId64
                               "; the %s allowed is %" PRId64,
                               name, id[i], first + i, id[i] < least ? "least" : "most",
                               id[i] < least ? least : most);
    }
    return OPW_OK;
}

/* ---- Counting ---- */

int ow_tally_threads(int64_t ids, int64_t experts, int threads) {
    /* One thread sums the rows of counts, so a part needs many more ids than there are experts. */
    const int64_t most = ids / (16 * ow_max(experts, 1));
    return (int)ow_max(ow_min(ow_threads_worth(threads, (double)ids), most), 1);
}

int64_t ow_tally_bytes(int64_t ids, int64_t experts, int threads) {
    return (ow_tally_threads(ids, experts, threads) + 1) * ow_skewed_stride(experts * 8);
}

ow_tally ow_tally_in(char *memory, const ow_view *ids, int64_t experts, int threads) {
    return (ow_tally){ids, experts, ow_tally_threads(ids->numel, experts, threads),
                      memset(memory, 0, (size_t)ow_tally_bytes(ids->numel, experts, threads))};
}

static void count_parts(const void *job, ow_worker *worker) {
    const ow_tally *tally = job;
    const int64_t experts = tally->experts;
    int64_t buffer[OW_ID_PIECE];
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        int64_t *counts = ow_tally_before(tally, part + 1);
        const int64_t end = ow_tally_start(tally, part + 1);
        for (int64_t first = ow_tally_start(tally, part); first < end; first += OW_ID_PIECE) {
            const int64_t count = ow_min(OW_ID_PIECE, end - first);
            const int64_t *id = ow_ids_load(tally->ids, first, count, buffer);
            for (int64_t i = 0; i < count; i++)
                if (ow_is_expert(id[i], experts))
                    counts[id[i]]++;
        }
    }
}

void ow_tally_count(const ow_tally *tally, int64_t part, const ow_team *team) {
    ow_parallel(team, part, count_parts, tally);
    for (int64_t row = 2; row <= part; row++) {
        int64_t *counts = ow_tally_before(tally, row);
        const int64_t *earlier = ow_tally_before(tally, row - 1);
        for (int64_t e = 0; e < tally->experts; e++)
            counts[e] += earlier[e];
    }
}

/* ---- Sorting ---- */

typedef struct sort_job {
    ow_tally tally;
    ow_routes routes;
} sort_job;

static void place_parts(const void *context, ow_worker *worker) {
    const sort_job *job = context;
    const ow_routes routes = job->routes;
    int64_t buffer[OW_ID_PIECE];
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        int64_t *next_row = ow_tally_before(&job->tally, part);
        for (int64_t e = 0; e < routes.experts; e++)
            next_row[e] += routes.offsets[e];
        const int64_t end = ow_tally_start(&job->tally, part + 1);
        for (int64_t first = ow_tally_start(&job->tally, part); first < end; first += OW_ID_PIECE) {
            const int64_t count = ow_min(OW_ID_PIECE, end - first);
            const int64_t *id = ow_ids_load(job->tally.ids, first, count, buffer);
            for (int64_t i = 0; i < count; i++)
                if (ow_is_expert(id[i], routes.experts))
                    routes.route[next_row[id[i]]++] = first + i;
        }
    }
}

static int64_t result_bytes(int64_t ids, int64_t experts) {
    return ow_round_up((experts + 1 + ids) * 8, OW_CACHE_LINE);
}

int64_t ow_routes_bytes(int64_t ids, int64_t experts, int threads) {
    return result_bytes(ids, experts) + ow_tally_bytes(ids, experts, threads);
}

ow_routes ow_routes_sort(char *memory, const ow_view *ids, int64_t experts, const ow_team *team) {
    int64_t *offsets = (int64_t *)memory;
    sort_job job = {
        ow_tally_in(memory + result_bytes(ids->numel, experts), ids, experts, team->threads),
        {.experts = experts, .offsets = offsets, .route = offsets + experts + 1}};
    ow_tally_count(&job.tally, job.tally.parts, team);
    const int64_t *totals = ow_tally_before(&job.tally, job.tally.parts);
    offsets[0] = 0;
    for (int64_t e = 0; e < experts; e++)
        offsets[e + 1] = offsets[e] + totals[e];
    job.routes.rows = offsets[experts];
    ow_parallel(team, job.tally.parts, place_parts, &job);
    return job.routes;
}
