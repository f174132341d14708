/* Tensors of expert ids: counting and sorting them. A route is one choice of one token, and is
 * numbered by the flat position of its id. */
#ifndef OW_OPS_MOE_IDS_H
#define OW_OPS_MOE_IDS_H

#include "base/arena.h"
#include "base/view.h"
#include "machine/parallel.h"
#include "ops/ids.h"

/* Whether an id names an expert. All others mark routes to skip. */
static inline bool ow_is_expert(int64_t id, int64_t experts) {
    return (uint64_t)id < (uint64_t)experts;
}

/* Choice j of token t in a tensor [T, k] of ids or weights. */
static inline char *ow_route_at(const ow_view *routes, int64_t t, int64_t j) {
    return routes->data + t * routes->stride[0] + j * routes->stride[1];
}

static inline int64_t ow_route_id(const ow_view *ids, int64_t t, int64_t j) {
    return ow_load_index(ow_route_at(ids, t, j), ids->dtype);
}

/* ---- Counting ---- */

/* A histogram of each part of the ids, then its prefix sums over the parts. Each part thus knows
 * how many routes to each expert precede it, so parts can be pruned or sorted in parallel with the
 * result of one sequential pass. */
typedef struct ow_tally {
    const ow_view *ids;
    int64_t experts, parts;
    char *counts; /* parts + 1 rows; see ow_tally_before */
} ow_tally;

/* How many of `threads` are worth using on so many ids. */
int ow_tally_threads(int64_t ids, int64_t experts, int threads);

ow_tally ow_tally_take(ow_arena *arena, int64_t experts, int64_t parts);

/* Sets the ids to count, and all counts to 0. */
void ow_tally_begin(ow_tally *tally, const ow_view *ids);

/* Counts part p into row p + 1, for all parts in parallel, and then accumulates the rows. */
void ow_tally_count(const ow_tally *tally, const ow_team *team);
void ow_tally_count_part(const ow_tally *tally, int64_t part);
void ow_tally_accumulate(const ow_tally *tally);

/* Loops load this many ids before they increment a count. Where speculative store bypass is
 * disabled, as in many virtual machines, each load would otherwise wait for the previous store. */
enum { OW_ID_BATCH = 8 };

/* Skipped routes count in a slot after the experts', which avoids an unpredictable branch. */
static inline int64_t ow_tally_slot(int64_t id, int64_t experts) {
    return (int64_t)((uint64_t)id < (uint64_t)experts ? (uint64_t)id : (uint64_t)experts);
}

static inline int64_t ow_tally_stride(int64_t experts) {
    return ow_skewed_stride((experts + 1) * (int64_t)sizeof(int64_t));
}

/* For each expert, the routes to it that precede a part. Row `parts` has the totals. */
static inline int64_t *ow_tally_before(const ow_tally *tally, int64_t part) {
    return (int64_t *)(tally->counts + part * ow_tally_stride(tally->experts));
}

static inline int64_t ow_tally_start(const ow_tally *tally, int64_t part) {
    return ow_part_start(tally->ids->numel, tally->parts, part);
}

/* ---- Sorting ---- */

/* A stable counting sort by expert. Expert e gets the rows [offsets[e], offsets[e + 1]). */
typedef struct ow_routes {
    int64_t experts;
    int64_t rows;     /* the routes that are not skipped */
    int64_t *offsets; /* [experts + 1] */
    int64_t *route;   /* [ids]: for each row, the flat position of its id */
    ow_tally tally;
} ow_routes;

/* Takes the arrays for sorting so many ids on up to `threads` threads. */
ow_routes ow_routes_take(ow_arena *arena, int64_t ids, int64_t experts, int threads);

/* Fills `rows`, `offsets` and `route`. */
void ow_routes_sort(ow_routes *routes, const ow_view *ids, const ow_team *team);

#endif
