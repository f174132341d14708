/* prelu and prelu_grad.
 *
 *     for each box of the space, in parallel
 *         for each plane of the box's last two axes
 *             rectify it where it lies, or piece by piece through the stack if its columns are
 * strided for each slope, in parallel alpha_grad = the sum of its parts */
#include "base/half.h"
#include "machine/tuning.h"
#include "ops/activation/prelu/kernel.h"

enum { X = OW_PRELU_X, VALUE = OW_PRELU_VALUE, RESULT = OW_PRELU_RESULT };
enum { SLOPE = OW_PRELU_SLOPE, SUM = OW_PRELU_SUM, OPERANDS = OW_PRELU_OPERANDS };

/* `result` and `alpha_grad` may be NULL. */
typedef struct prelu_tensors {
    const ow_view *x, *value, *result, *alpha, *alpha_grad;
} prelu_tensors;

typedef struct prelu_plan {
    void (*rectify)(const ow_prelu_plane *plane);
    bool is_one_plane;    /* one call of `rectify` does it all */
    bool outgrows_caches; /* the result does */
    unsigned strided;     /* a bit for each operand whose columns are not dense */
    int64_t part_bytes;   /* 0 without alpha_grad */
    ow_prelu_plane plane; /* all but its data */
    ow_prelu_space space;
} prelu_plan;

typedef struct prelu_workspace {
    char *parts, *slopes;
} prelu_workspace;

static prelu_workspace lay_out(ow_arena *arena, const prelu_plan *plan, const ow_view *alpha) {
    prelu_workspace workspace = {.parts =
                                     ow_arena_take(arena, plan->space.parts, plan->part_bytes)};
    if (plan->space.gathers_slopes)
        workspace.slopes = ow_arena_take(arena, alpha->numel, ow_dtype_size(alpha->dtype));
    return workspace;
}

typedef struct prelu_job {
    const prelu_plan *plan;
    const ow_view *alpha_grad;
    const char *parts;
    char *origin[OPERANDS];
    bool prefers_nontemporal;
} prelu_job;

static int64_t element_size(const prelu_plan *plan, int operand) {
    return operand == SUM ? (int64_t)sizeof(double) : ow_dtype_size(plan->plane.dtype);
}

static void advance(char **data, const ow_prelu_axis *axis, int64_t count) {
    for (int i = 0; i < OPERANDS; i++)
        if (data[i])
            data[i] += count * axis->stride[i];
}

/* ---- Planes with strided columns ---- */

/* The dense copies of all operands fit L1 together. A piece is at least a few vectors wide. */
enum { PIECE_BYTES = 4096, LEAST_PIECE_COLUMNS = 64 };

/* The inner loop takes the axis with the shorter strides, unless that has too few rows. */
static void copy_piece(char *to, const int64_t to_stride[2], const char *from,
                       const int64_t from_stride[2], const int64_t count[2], int64_t size) {
    enum { LEAST_ROWS = 8 };
    const int outer = count[0] >= LEAST_ROWS && ow_abs(to_stride[0]) + ow_abs(from_stride[0]) <
                                                    ow_abs(to_stride[1]) + ow_abs(from_stride[1]);
    for (int64_t i = 0; i < count[outer]; i++)
        ow_copy_strided(to + i * to_stride[outer], to_stride[!outer], from + i * from_stride[outer],
                        from_stride[!outer], count[!outer], size);
}

static void rectify_piece(const prelu_plan *plan, const ow_prelu_plane *piece) {
    alignas(OW_CACHE_LINE) char copies[OPERANDS][PIECE_BYTES];
    const ow_prelu_axis *column = &plan->space.axis[plan->space.rank - 1];
    ow_prelu_plane dense = *piece;
    for (int is_done = 0; is_done < 2; is_done++) {
        OW_FOR_EACH_BIT (i, plan->strided) {
            const int64_t size = element_size(plan, i), row_stride = piece->row_stride[i];
            const int64_t count[] = {row_stride ? piece->rows : 1, piece->columns};
            const int64_t strides[] = {row_stride, column->stride[i]};
            const int64_t dense_strides[] = {row_stride ? piece->columns * size : 0, size};
            dense.data[i] = copies[i];
            dense.row_stride[i] = dense_strides[0];
            if (!is_done && i != RESULT)
                copy_piece(copies[i], dense_strides, piece->data[i], strides, count, size);
            else if (is_done && (i == RESULT || i == SUM))
                copy_piece(piece->data[i], strides, copies[i], dense_strides, count, size);
        }
        if (!is_done)
            plan->rectify(&dense);
    }
}

static void rectify_in_pieces(const prelu_plan *plan, const ow_prelu_plane *plane) {
    const ow_prelu_axis *row = &plan->space.axis[plan->space.rank - 2], *column = row + 1;
    const int64_t elements = PIECE_BYTES / element_size(plan, plan->strided >> SUM ? SUM : X);
    const int64_t width =
        ow_min(plane->columns, ow_max(LEAST_PIECE_COLUMNS, elements / plane->rows));
    const int64_t height = elements / width;
    for (int64_t r = 0; r < plane->rows; r += height)
        for (int64_t c = 0; c < plane->columns; c += width) {
            ow_prelu_plane piece = *plane;
            piece.rows = ow_min(height, plane->rows - r);
            piece.columns = ow_min(width, plane->columns - c);
            advance(piece.data, row, r);
            advance(piece.data, column, c);
            rectify_piece(plan, &piece);
        }
}

/* ---- Boxes ---- */

/* The result must be whole cache lines, and enough of them to repay the fence after the plane. */
static bool suits_nontemporal(const prelu_plan *plan, const ow_prelu_plane *plane) {
    enum { LEAST_BYTES = 16384 };
    const int64_t bytes = plane->columns * element_size(plan, RESULT);
    const uintptr_t edges =
        (uintptr_t)plane->data[RESULT] | (uintptr_t)(plane->row_stride[RESULT] | bytes);
    return edges % OW_CACHE_LINE == 0 && plane->rows * bytes >= LEAST_BYTES;
}

/* Gives a box's size along each axis, and each operand's address at its first corner. */
static void locate_box(const prelu_job *job, int64_t box, int64_t *size, char **corner) {
    const ow_prelu_space *space = &job->plan->space;
    int64_t part = 0;
    memcpy(corner, job->origin, sizeof job->origin);
    for (int i = space->rank - 1; i >= 0; i--) {
        const ow_prelu_axis *axis = &space->axis[i];
        size[i] = axis->size;
        if (axis->cuts > 1) {
            const int64_t cut = box % axis->cuts, first = ow_part_start(size[i], axis->cuts, cut);
            size[i] = ow_part_start(size[i], axis->cuts, cut + 1) - first;
            part = axis->stride[SUM] ? part : part * axis->cuts + cut;
            box /= axis->cuts;
            advance(corner, axis, first);
        }
    }
    if (corner[SUM])
        corner[SUM] += part * job->plan->part_bytes;
}

static void rectify_box(const prelu_job *job, int64_t box) {
    const prelu_plan *plan = job->plan;
    const int outer_axes = plan->space.rank - 2;
    ow_prelu_plane plane = plan->plane;
    int64_t size[OPW_MAX_RANK] = {0}, index[OPW_MAX_RANK] = {0};
    locate_box(job, box, size, plane.data);
    plane.rows = size[outer_axes];
    plane.columns = size[outer_axes + 1];
    for (;;) {
        plane.is_nontemporal = job->prefers_nontemporal && suits_nontemporal(plan, &plane);
        if (plan->strided)
            rectify_in_pieces(plan, &plane);
        else
            plan->rectify(&plane);
        int i = outer_axes - 1;
        for (; i >= 0 && ++index[i] == size[i]; index[i--] = 0)
            advance(plane.data, &plan->space.axis[i], 1 - size[i]);
        if (i < 0)
            return;
        advance(plane.data, &plan->space.axis[i], 1);
    }
}

static void rectify_boxes(const void *job, ow_worker *worker) {
    for (int64_t box; (box = ow_next_task(worker)) >= 0;)
        rectify_box(job, box);
}

/* ---- alpha_grad ---- */

enum { SLOPES_PER_TASK = 1 << 14 };

static void add_parts(const void *context, ow_worker *worker) {
    const prelu_job *job = context;
    const ow_view *alpha_grad = job->alpha_grad;
    const int64_t parts = job->plan->space.parts, part_bytes = job->plan->part_bytes;
    int64_t stride;
    const bool is_flat = ow_view_merge_axes(alpha_grad, alpha_grad->rank, &stride);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_min((task + 1) * SLOPES_PER_TASK, alpha_grad->numel);
        for (int64_t slope = task * SLOPES_PER_TASK; slope < end; slope++) {
            double sum = 0;
            for (int64_t part = 0; part < parts; part++)
                sum += ((const double *)(job->parts + part * part_bytes))[slope];
            char *to =
                is_flat ? alpha_grad->data + slope * stride : ow_view_element(alpha_grad, slope);
            if (alpha_grad->dtype == OPW_FLOAT64)
                memcpy(to, &sum, sizeof sum);
            else
                ow_store_f32(to, alpha_grad->dtype, (float)sum);
        }
    }
}

/* ---- The run ---- */

static void run_boxes(const prelu_plan *plan, const prelu_tensors *tensors, const ow_team *team) {
    const ow_prelu_space *space = &plan->space;
    const ow_view *alpha = tensors->alpha;
    const prelu_workspace workspace = lay_out(&(ow_arena){team->shared, 0}, plan, alpha);
    const int64_t size = ow_dtype_size(alpha->dtype), sum_bytes = space->parts * plan->part_bytes;
    for (int64_t i = 0; workspace.slopes && i < alpha->numel; i++)
        memcpy(workspace.slopes + i * size, ow_view_element(alpha, i), (size_t)size);
    OW_ASSUME(workspace.parts || !sum_bytes);
    if (sum_bytes)
        memset(workspace.parts, 0, (size_t)sum_bytes);

    char *const data[] = {
        tensors->x->data, tensors->value->data, tensors->result ? tensors->result->data : NULL,
        workspace.slopes ? workspace.slopes : alpha->data, sum_bytes ? workspace.parts : NULL};
    prelu_job job = {plan, tensors->alpha_grad, .parts = workspace.parts};
    for (int i = 0; i < OPERANDS; i++)
        job.origin[i] = data[i] ? data[i] + space->start[i] : NULL;
    /* In place, the result's lines are in the cache already. */
    job.prefers_nontemporal =
        plan->outgrows_caches && data[RESULT] != data[X] && data[RESULT] != data[VALUE];
    if (space->boxes == 1)
        rectify_box(&job, 0);
    else
        ow_parallel(team, space->boxes, rectify_boxes, &job);
    if (job.alpha_grad)
        ow_parallel(team, ow_ceil_div(alpha->numel, SLOPES_PER_TASK), add_parts, &job);
}

OW_INLINE void run(const prelu_plan *plan, prelu_tensors tensors, const ow_team *team) {
    if (!plan->is_one_plane) {
        const prelu_tensors in_memory = tensors; /* on this path only */
        run_boxes(plan, &in_memory, team);
        return;
    }
    OW_ASSUME(tensors.result);
    ow_prelu_plane plane = plan->plane;
    plane.data[X] = tensors.x->data + plan->space.start[X];
    plane.data[VALUE] = tensors.value->data + plan->space.start[VALUE];
    plane.data[RESULT] = tensors.result->data + plan->space.start[RESULT];
    plane.data[SLOPE] = tensors.alpha->data + plan->space.start[SLOPE];
    plan->rectify(&plane);
}

/* ---- The plan ---- */

static void plan_planes(prelu_plan *plan, const prelu_tensors *tensors, const ow_cpu *cpu,
                        int threads) {
    const ow_prelu_space *space = &plan->space;
    const ow_prelu_axis *row = &space->axis[space->rank - 2], *column = row + 1;
    const bool slope_per_column = column->stride[SUM] != 0;
    plan->plane = (ow_prelu_plane){tensors->x->dtype, slope_per_column,
                                   .is_forward = tensors->value == tensors->x, .rows = row->size,
                                   .columns = column->size};
    const bool has_columns[] = {true, true, tensors->result != NULL, slope_per_column,
                                slope_per_column && tensors->alpha_grad};
    for (int i = 0; i < OPERANDS; i++) {
        plan->plane.row_stride[i] = row->stride[i];
        if (has_columns[i] && column->size > 1 && column->stride[i] != element_size(plan, i))
            plan->strided |= 1u << i;
    }
    if (plan->strided)
        return;
    const int64_t bytes = ow_view_bytes(tensors->x);
    plan->plane.prefetches =
        ow_tuning_of(cpu)->prefetches_into_l1 && bytes > cpu->l2_bytes * threads;
    plan->outgrows_caches = tensors->result && ow_outgrows_caches(cpu, bytes, threads);
    plan->is_one_plane = space->rank == 2 && space->boxes == 1 && !space->gathers_slopes &&
                         !tensors->alpha_grad && !plan->outgrows_caches;
}

static void plan_call(opw_plan *plan, prelu_tensors tensors, ow_slope_axes slope_axes) {
    enum { BYTES_PER_CYCLE = 5 }; /* of x, on one thread */
    const ow_view *x = tensors.x, *alpha = tensors.alpha;
    plan->kernel = "prelu_tiles";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)ow_view_bytes(x) / BYTES_PER_CYCLE);

    prelu_plan *state = OW_PLAN_STATE(plan, prelu_plan);
    *state = (prelu_plan){.rectify = OW_SIMD_SELECT(ow_prelu_planes, &plan->cpu)->rectify};
    if (tensors.alpha_grad)
        state->part_bytes = ow_round_up(alpha->numel * (int64_t)sizeof(double), OW_CACHE_LINE);
    if (x->numel && (tensors.result || tensors.alpha_grad)) {
        ow_prelu_space_init(&state->space, x, tensors.value, tensors.result, alpha, slope_axes);
        ow_prelu_space_cut(&state->space, x->numel, alpha->numel, tensors.alpha_grad != NULL);
        plan_planes(state, &tensors, &plan->cpu, plan->threads);
    }
    lay_out(&plan->shared, state, alpha);
}

/* ---- The two ops ---- */

static prelu_tensors forward_tensors(ow_prelu op) {
    return (prelu_tensors){op.x, op.x, op.out, op.alpha, NULL};
}

static prelu_tensors backward_tensors(ow_prelu_grad op) {
    return (prelu_tensors){op.x, op.out_grad, op.x_grad, op.alpha, op.alpha_grad};
}

void ow_prelu_plan(opw_plan *plan) {
    const ow_prelu op = ow_prelu_operands(&plan->call);
    plan_call(plan, forward_tensors(op), ow_slope_axes_of(op.x, op.data_format, op.mode));
}

void ow_prelu_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run(OW_PLAN_STATE(plan, const prelu_plan), forward_tensors(ow_prelu_operands(call)), team);
}

void ow_prelu_grad_plan(opw_plan *plan) {
    const ow_prelu_grad op = ow_prelu_grad_operands(&plan->call);
    plan_call(plan, backward_tensors(op), ow_slope_axes_of(op.x, op.data_format, op.mode));
}

void ow_prelu_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run(OW_PLAN_STATE(plan, const prelu_plan), backward_tensors(ow_prelu_grad_operands(call)),
        team);
}
