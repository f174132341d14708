/* Tensors of expert ids: reading, checking, counting and sorting them. */
#ifndef OW_OPS_MOE_IDS_H
#define OW_OPS_MOE_IDS_H

#include "base/arena.h"
#include "base/view.h"
#include "machine/parallel.h"

/* Ids of any dtype and strides pass through the stack in pieces of this many. */
enum { OW_ID_PIECE = 512 };

bool ow_ids_are_dense(const ow_view *ids);

/* Elements [first, first + count) in row-major order: where they lie if they are dense int64, else
 * in `buffer`. */
const int64_t *ow_ids_load(const ow_view *ids, int64_t first, int64_t count, int64_t *buffer);
void ow_ids_store(const ow_view *ids, int64_t first, int64_t count, const int64_t *values);

/* Fails on the first element outside [least, most], with its position and value. */
opw_status ow_ids_check(const ow_view *ids, int64_t least, int64_t most, const char *op,
                        const char *name);

/* Whether an id names an expert. All others mark routes to skip. */
static inline bool ow_is_expert(int64_t id, int64_t experts) {
    return (uint64_t)id < (uint64_t)experts;
}

/* Choice j of token t in a tensor [T, k] of ids or weights. */
static inline char *ow_route_at(const ow_view *routes, int64_t t, int64_t j) {
    return routes->data + t * routes->stride[0] + j * routes->stride[1];
}

/* ---- Counting ---- */

/* The ids cut into parts. Since a part knows how many routes to each expert come before it, the
 * parts can be worked on at once, with the result of one pass from the first id to the last. */
typedef struct ow_tally {
    const ow_view *ids;
    int64_t experts, parts;
    char *counts; /* parts + 1 rows */
} ow_tally;

/* How many of `threads` the ids repay. */
int ow_tally_threads(int64_t ids, int64_t experts, int threads);
int64_t ow_tally_bytes(int64_t parts, int64_t experts);

/* All counts start at 0. */
ow_tally ow_tally_in(char *memory, const ow_view *ids, int64_t experts, int64_t parts);

/* Fills all rows: it counts each part into the row after its own, then accumulates the rows. */
void ow_tally_count(const ow_tally *tally, const ow_team *team);
void ow_tally_count_part(const ow_tally *tally, int64_t part);
void ow_tally_accumulate(const ow_tally *tally);

/* Loops read this many ids before they touch the first one's count. Where loads may not pass stores
 * of unknown address, as in many virtual machines, each id would otherwise wait for the last. */
enum { OW_ID_BATCH = 8 };

/* Skipped routes have a slot after the experts', which spares a branch that cannot be predicted. */
static inline int64_t ow_tally_slot(int64_t id, int64_t experts) {
    return (int64_t)((uint64_t)id < (uint64_t)experts ? (uint64_t)id : (uint64_t)experts);
}

static inline int64_t ow_tally_stride(int64_t experts) {
    return ow_skewed_stride((experts + 1) * (int64_t)sizeof(int64_t));
}

/* For each expert, its routes before a part. Row `parts` has the totals. */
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
