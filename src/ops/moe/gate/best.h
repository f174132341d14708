/* Top-k selection, in O(log k) per score. */
#ifndef OW_OPS_MOE_GATE_BEST_H
#define OW_OPS_MOE_GATE_BEST_H

#include "ops/rank.h"

/* An entry is key << 32 | ~id: the larger has the higher score or, in a tie, the lower id. */
static inline uint64_t ow_entry_for(float value, int64_t id) {
    return (uint64_t)ow_rank_key(value) << 32 | ~(uint32_t)id;
}

static inline int64_t ow_entry_id(uint64_t entry) {
    return ~(uint32_t)entry;
}

/* The best `count` entries so far; an empty place holds 0. Up to OW_MOST_SORTED places are kept
 * sorted, since that insertion has no branch to mispredict. More form a min-heap until
 * ow_best_sort. */
typedef struct ow_best {
    uint64_t *place;
    int64_t count;
} ow_best;

enum { OW_MOST_SORTED = 32 };

static inline ow_best ow_best_in(uint64_t *places, int64_t count) {
    return (ow_best){memset(places, 0, (size_t)count * sizeof *places), count};
}

/* Inserts into sorted places, of which the last drops out. */
static inline void ow_insert_sorted(uint64_t *place, int64_t count, uint64_t entry) {
    for (int64_t i = 0; i < count; i++) {
        const uint64_t holder = place[i];
        place[i] = holder > entry ? holder : entry;
        entry = holder > entry ? entry : holder;
    }
}

static inline void ow_replace_root(uint64_t *heap, int64_t count, uint64_t entry) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (entry <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

/* Inserts those of values[first:end] that beat the worst entry. */
static inline void ow_best_offer(ow_best best, const float *values, int64_t first, int64_t end) {
    const bool is_heap = best.count > OW_MOST_SORTED;
    const uint64_t *worst = is_heap ? best.place : best.place + best.count - 1;
    for (int64_t id = first; id < end; id++) {
        const uint64_t entry = ow_entry_for(values[id], id);
        if (entry <= *worst)
            continue;
        if (is_heap)
            ow_replace_root(best.place, best.count, entry);
        else
            ow_insert_sorted(best.place, best.count, entry);
    }
}

/* Puts the best entry first. Nothing may be offered after that. */
static inline void ow_best_sort(ow_best best) {
    for (int64_t last = best.count - 1; best.count > OW_MOST_SORTED && last > 0; last--) {
        const uint64_t entry = best.place[last];
        best.place[last] = best.place[0];
        ow_replace_root(best.place, last, entry);
    }
}

#endif
