#include "ops/activation/prelu/cuda/walk.cuh"

#include <algorithm>
#include <bit>
#include <numeric>

namespace ow_prelu_cuda {
namespace {

/* ---- The line ---- */

bool has_slopes(const ow_prelu_axis &axis) {
    return axis.stride[SUM] != 0;
}

bool continues(const ow_prelu_axis &outer, const line &inner) {
    for (const int i : {X, VALUE, RESULT})
        if (outer.stride[i] != inner.step.at[i] * inner.length)
            return false;
    return true;
}

place step_of(const ow_prelu_axis &axis) {
    place step = {};
    memcpy(step.at, axis.stride, sizeof axis.stride);
    return step;
}

/* The elements of each slope that lie on axes [0, rank). */
int64_t sharers(const ow_prelu_space &space, int rank) {
    int64_t count = 1;
    for (int i = 0; i < rank; i++)
        count *= has_slopes(space.axis[i]) ? 1 : space.axis[i].size;
    return count;
}

/* Takes the line's axes off the end of `space`. A line of several slopes has a sum for each element
 * of a row, so it takes another axis only where enough rows are left to outweigh those. */
void take_line(walk &it, ow_prelu_space &space, int64_t element_size, bool sums) {
    constexpr int64_t SHORT_RUN_BYTES = 1024;
    const int64_t vector = OW_WIDEST_ACCESS / element_size, fewest_rows = sums ? 16 : 1;
    const ow_prelu_axis *last = &space.axis[--space.rank];
    line &inner = it.inner;
    inner = {.length = last->size, .slopes = has_slopes(*last) ? last->size : 1};
    inner.step = step_of(*last);
    inner.step.at[POSITION] = 1;

    if (const ow_prelu_axis &channels = last[-1]; !has_slopes(*last) && has_slopes(channels) &&
                                                  continues(channels, inner) &&
                                                  inner.length * element_size < SHORT_RUN_BYTES &&
                                                  sharers(space, space.rank) >= fewest_rows) {
        inner.run = inner.length;
        inner.slopes = channels.size;
        inner.length *= channels.size;
        inner.step.at[SLOPE] = channels.stride[SLOPE];
        inner.step.at[SUM] = channels.stride[SUM];
        space.rank--;
    }

    it.columns_per_line = inner.slopes.value > 1 ? ow_ceil_div(inner.length, vector) : 1;
    if (inner.slopes.value == 1 || space.rank == 0)
        return;
    /* So many lines fill whole vectors. */
    const int64_t periods = vector / std::gcd(inner.length, vector);
    if (const ow_prelu_axis &lines = space.axis[space.rank - 1];
        periods > 1 && !has_slopes(lines) && continues(lines, inner) && lines.size >= periods &&
        sharers(space, space.rank) / periods >= fewest_rows) {
        it.periods = periods;
        it.columns_per_line = periods * inner.length / vector;
        inner.length *= lines.size;
        space.rank--;
    }
}

int skew_mask(const line &inner, const ow_prelu_space &outer, int64_t element_size) {
    int64_t starts = 0;
    for (int i = 0; i < outer.rank; i++)
        starts |= outer.axis[i].stride[X];
    const bool helps =
        inner.slopes.value == 1 && inner.step.at[X] == element_size && starts % OW_WIDEST_ACCESS;
    return helps ? OW_WIDEST_ACCESS - 1 : 0;
}

/* ---- The matrix ---- */

/* Appends the outer axes that have slopes, or those that have none, and then `count` pieces of the
 * line. Gives the product of their sizes. */
int64_t add_axes(walk &it, const ow_prelu_space &outer, bool with_slopes, int64_t count,
                 int64_t piece) {
    const int first = it.rank;
    int64_t product = count;
    for (int i = 0; i < outer.rank; i++)
        if (const ow_prelu_axis &axis = outer.axis[i];
            axis.size > 1 && has_slopes(axis) == with_slopes) {
            it.axes[it.rank++] = {axis.size, step_of(axis)};
            product *= axis.size;
        }
    if (count > 1 || (it.rank == first && !with_slopes)) {
        axis &pieces = it.axes[it.rank++] = {count};
        for (const int i : {X, VALUE, RESULT, POSITION})
            pieces.step.at[i] = piece * it.inner.step.at[i];
    }
    return product;
}

/* Along the outermost axis of those that leave the fewest threads idle. */
void cut_into_slabs(walk &it) {
    const auto filling = [](const axis &of) {
        return (double)of.size.value / (double)ow_round_up(of.size.value, SLABS);
    };
    axis &cut = *std::ranges::max_element(it.axes + it.column_rank, it.axes + it.rank, {}, filling);
    it.depth = cut.size.value;
    cut.size = ow_ceil_div(it.depth, SLABS);
    cut.step.at[DEPTH] = 1;
    for (int i = 0; i < COORDINATES; i++)
        it.hop.at[i] = cut.size.value * cut.step.at[i];
    it.rows = it.rows / it.depth * cut.size.value;
}

/* A gradient that is dense across the line is read element by element. A tile that is narrow along
 * the line lets a warp's reads share their sectors. */
seating seat_across_gradient(const walk &it) {
    constexpr int FEW_VECTORS = 4, MANY_LINES = 16;
    if (it.inner.slopes.value == 1)
        return {MANY_LINES, THREADS / MANY_LINES, FEW_VECTORS};
    return {FEW_VECTORS, THREADS / FEW_VECTORS, 1};
}

void cut_into_tiles(walk &it) {
    /* A thread's set-up is repaid by more rows, but only once there are blocks for every SM. */
    constexpr int64_t FEWEST_BLOCKS = 1024, MOST_BLOCKS = 8192, ROUNDS = 4;
    const int64_t across = ow_ceil_div(it.columns, it.seats.across);
    const int64_t round_rows = it.seats.down;
    const int64_t rounds = ow_ceil_div(it.rows, round_rows);
    const int64_t wanted = ow_max(ow_ceil_div(rounds, ROUNDS), ow_ceil_div(FEWEST_BLOCKS, across));
    it.tiles_across = across;
    it.tile_rows =
        ow_ceil_div(rounds, ow_min(wanted, ow_ceil_div(MOST_BLOCKS, across))) * round_rows;
    it.parts = ow_ceil_div(it.rows, it.tile_rows);
}

} // namespace

seating seat_threads(int64_t rows, int64_t columns, bool is_column_major) {
    constexpr int WHOLE_ROW = 64; /* up to so many columns, a tile has them all */
    constexpr int USUAL_WIDTH = 32;
    const auto tallest = (int)std::bit_floor((unsigned)ow_min(ow_max(rows, 1), THREADS));
    const int64_t wanted = is_column_major ? 1 : columns <= WHOLE_ROW ? columns : USUAL_WIDTH;
    const auto across = (int)ow_min(ow_max(wanted, THREADS / tallest), columns);
    const int down = THREADS / across;
    return {across, down, is_column_major ? down : 1};
}

walk plan_walk(const ow_prelu_space &space, int64_t element_size, bool sums) {
    const int64_t vector = OW_WIDEST_ACCESS / element_size;
    walk it = {.gathers_slopes = space.gathers_slopes};
    memcpy(it.start.at, space.start, sizeof space.start);
    ow_prelu_space outer = space;
    take_line(it, outer, element_size, sums);
    line &inner = it.inner;
    inner.skew_mask = skew_mask(inner, outer, element_size);
    it.sums_per_vector = inner.slopes.value > 1 ? (int)vector : 1;

    const int64_t row_length = it.columns_per_line * vector;
    const int64_t longest = inner.length + inner.skew_mask / element_size;
    it.columns = add_axes(it, outer, true, it.columns_per_line, vector);
    it.column_rank = it.rank;
    it.rows = add_axes(it, outer, false, ow_ceil_div(longest, row_length), row_length);
    cut_into_slabs(it);

    it.seats = seat_threads(it.rows, it.columns, inner.slopes.value == 1);
    if (ow_abs(inner.step.at[VALUE]) > ow_max(inner.step.at[X], OW_WIDEST_ACCESS))
        if (const seating narrow = seat_across_gradient(it); narrow.across <= it.columns)
            it.seats = narrow;
    cut_into_tiles(it);
    return it;
}

} // namespace ow_prelu_cuda
