#include "core/overlap.h"

enum { MAX_TERMS = 2 * OPW_MAX_RANK + 1, SEARCH_BUDGET = 20000 };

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

/* The largest sum of the terms from `first` on. */
static int64_t reach(const lattice *sums, int first) {
    int64_t total = 0;
    for (int t = first; t < sums->count; t++)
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

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_TERMS deep
static bool reaches(const lattice *sums, int first, int64_t target, int *budget) {
    if (first == sums->count || target <= 0)
        return target == 0;
    const int64_t step = sums->term[first].step;
    int64_t divisor = step;
    for (int t = first + 1; t < sums->count; t++)
        divisor = gcd(divisor, sums->term[t].step);
    if (target % divisor)
        return false;
    const int64_t lowest = ow_ceil_div(ow_max(target - reach(sums, first + 1), 0), step);
    const int64_t highest = ow_min(target / step, sums->term[first].last);
    for (int64_t i = highest; i >= lowest && (*budget)-- > 0; i--)
        if (reaches(sums, first + 1, target - i * step, budget))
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

/* The addresses of a view's first and last byte. */
static void extent(const ow_view *view, uintptr_t *low, uintptr_t *high) {
    *low = (uintptr_t)view->data;
    *high = *low + opw_dtype_size(view->dtype) - 1;
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t span = view->stride[axis] * (view->shape[axis] - 1);
        *(span < 0 ? low : high) += (uintptr_t)span;
    }
}

bool ow_views_overlap(const ow_view *a, const ow_view *b) {
    if (a->numel == 0 || b->numel == 0)
        return false;
    uintptr_t a_low, a_high, b_low, b_high;
    extent(a, &a_low, &a_high);
    extent(b, &b_low, &b_high);
    if (a_high < b_low || b_high < a_low)
        return false;

    /* A shared byte is some way up from a_low and some way down from b_high. */
    lattice sums = {0};
    add_axes(&sums, a);
    add_axes(&sums, b);
    add_term(&sums, 1, ow_dtype_size(a->dtype) + ow_dtype_size(b->dtype) - 2);
    merge_terms(&sums);
    int budget = SEARCH_BUDGET;
    return reaches(&sums, 0, (int64_t)(b_high - a_low), &budget);
}

bool ow_view_overlaps_itself(const ow_view *view) {
    if (view->numel <= 1)
        return false;
    for (int axis = 0; axis < view->rank; axis++)
        if (view->stride[axis] == 0 && view->shape[axis] > 1)
            return true;

    lattice axes;
    axes.count = 0;
    add_axes(&axes, view);
    int budget = SEARCH_BUDGET;
    /* Let t be the coarsest axis on which two indices differ, by d in [1, last]. The finer axes
     * must make up for it with differences in [-last, last]; shift all ranges to start at 0. */
    for (int t = 0; t < axes.count; t++) {
        const int64_t finer = reach(&axes, t + 1), step = axes.term[t].step;
        if (finer < step)
            continue;
        lattice differences = {0};
        add_term(&differences, step, axes.term[t].last - 1);
        for (int u = t + 1; u < axes.count; u++)
            add_term(&differences, axes.term[u].step, 2 * axes.term[u].last);
        if (reaches(&differences, 0, finer - step, &budget))
            return true;
    }
    return false;
}
