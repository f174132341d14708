#include "base/overlap.h"

enum { MAX_TERMS = 2 * OPW_MAX_RANK + 1 };

/* The sums of step * i over all terms, each i in [0, last]. Steps are positive and descend. */
typedef struct lattice {
    int count;
    struct {
        int64_t step, last;
    } term[MAX_TERMS];
} lattice;

static void add_term(lattice *sums, int64_t step, int64_t last) {
    if (step == 0 || last == 0)
        return;
    int at = sums->count++;
    for (; at > 0 && sums->term[at - 1].step < step; at--)
        sums->term[at] = sums->term[at - 1];
    sums->term[at].step = step;
    sums->term[at].last = last;
}

static void add_axes(lattice *sums, const ow_view *view) {
    for (int axis = 0; axis < view->rank; axis++)
        add_term(sums, ow_abs(view->stride[axis]), view->shape[axis] - 1);
}

/* The largest sum of the terms [first, end). */
static int64_t reach(const lattice *sums, int first, int end) {
    int64_t total = 0;
    for (int t = first; t < end; t++)
        total += sums->term[t].step * sums->term[t].last;
    return total;
}

static int64_t gcd(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* A cut of the terms into coarse ones and fine ones, which start at `at`. The coarse ones must sum
 * to i * divisor with i in [lowest, highest], or the fine ones cannot supply the rest. */
typedef struct cut {
    int at;
    int64_t divisor, lowest, highest;
} cut;

/* The one that leaves the fewest sums to try. Between the axes of a dense buffer there are at most
 * two, however its slices skip along each axis. */
static cut best_cut(const lattice *sums, int first, int end, int64_t target) {
    cut best = {.highest = INT64_MAX};
    int64_t divisor = 0, coarse = 0, fine = reach(sums, first, end);
    for (int t = first; t < end - 1; t++) {
        divisor = gcd(divisor, sums->term[t].step);
        coarse += reach(sums, t, t + 1);
        fine -= reach(sums, t, t + 1);
        const cut here = {t + 1, divisor, ow_ceil_div(ow_max(target - fine, 0), divisor),
                          ow_min(target, coarse) / divisor};
        if (here.highest - here.lowest < best.highest - best.lowest)
            best = here;
    }
    return best;
}

/* Whether the terms [first, end) can sum to `target`. A "no" holds only if the budget has not gone
 * below 0. */
// NOLINTNEXTLINE(misc-no-recursion): at most MAX_TERMS deep
static bool reaches(const lattice *sums, int first, int end, int64_t target, int *budget) {
    int64_t divisor = 0;
    for (int t = first; t < end; t++)
        divisor = gcd(divisor, sums->term[t].step);
    if (divisor == 0 || target <= 0)
        return target == 0;
    if (target % divisor || target > reach(sums, first, end))
        return false;
    if (end - first == 1)
        return true;
    const cut by = best_cut(sums, first, end, target);
    for (int64_t i = by.highest; i >= by.lowest && (*budget)-- > 0; i--)
        if (reaches(sums, by.at, end, target - i * by.divisor, budget) &&
            reaches(sums, first, by.at, i * by.divisor, budget))
            return true;
    return false;
}

/* Joins each term to a finer one that fills its gaps, as the axes of a dense block do. */
static void merge_terms(lattice *sums) {
    for (int t = sums->count - 1; t > 0; t--) {
        const int64_t ratio = sums->term[t - 1].step / sums->term[t].step;
        if (sums->term[t - 1].step % sums->term[t].step || sums->term[t].last + 1 < ratio)
            continue;
        sums->term[t].last += ratio * sums->term[t - 1].last;
        memmove(&sums->term[t - 1], &sums->term[t], (size_t)(sums->count - t) * sizeof *sums->term);
        sums->count--;
    }
}

ow_extent ow_view_extent(const ow_view *view) {
    ow_extent extent = {0, ow_dtype_size(view->dtype) - 1};
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t span = view->stride[axis] * (view->shape[axis] - 1);
        *(span < 0 ? &extent.low : &extent.high) += span;
    }
    return extent;
}

ow_overlap ow_views_overlap(const ow_view *a, const ow_view *b) {
    if (a->numel == 0 || b->numel == 0)
        return OW_DISJOINT;
    const ow_extent of_a = ow_view_extent(a), of_b = ow_view_extent(b);
    if (!ow_extents_meet(a->data, of_a, b->data, of_b))
        return OW_DISJOINT;
    const uintptr_t a_low = (uintptr_t)a->data + (uintptr_t)of_a.low;
    const uintptr_t b_high = (uintptr_t)b->data + (uintptr_t)of_b.high;

    /* A shared byte is some way up from a_low and some way down from b_high. */
    lattice sums = {0};
    add_axes(&sums, a);
    add_axes(&sums, b);
    add_term(&sums, 1, ow_dtype_size(a->dtype) + ow_dtype_size(b->dtype) - 2);
    merge_terms(&sums);
    int budget = OW_OVERLAP_STEPS;
    if (reaches(&sums, 0, sums.count, (int64_t)(b_high - a_low), &budget))
        return OW_OVERLAPPING;
    return budget < 0 ? OW_UNDECIDED : OW_DISJOINT;
}

ow_overlap ow_view_overlaps_itself(const ow_view *view) {
    if (view->numel <= 1)
        return OW_DISJOINT;
    for (int axis = 0; axis < view->rank; axis++)
        if (view->stride[axis] == 0 && view->shape[axis] > 1)
            return OW_OVERLAPPING;

    lattice axes;
    axes.count = 0;
    add_axes(&axes, view);
    int budget = OW_OVERLAP_STEPS;
    /* Let t be the coarsest axis on which two indices differ, by d in [1, last]. The finer axes
     * must make up for it with differences in [-last, last]; shift all ranges to start at 0. */
    for (int t = 0; t < axes.count; t++) {
        const int64_t finer = reach(&axes, t + 1, axes.count), step = axes.term[t].step;
        if (finer < step)
            continue;
        lattice differences = {0};
        add_term(&differences, step, axes.term[t].last - 1);
        for (int u = t + 1; u < axes.count; u++)
            add_term(&differences, axes.term[u].step, 2 * axes.term[u].last);
        if (reaches(&differences, 0, differences.count, finer - step, &budget))
            return OW_OVERLAPPING;
    }
    return budget < 0 ? OW_UNDECIDED : OW_DISJOINT;
}
