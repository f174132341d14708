/* prelu and prelu_grad: walking the boxes of a space in tiles. */
#include "base/half.h"
#include "generated/activation.h"
#include "machine/tuning.h"
#include "ops/activation/prelu/prelu_kernel.h"

_Static_assert(sizeof(ow_prelu_space) <= OW_PLAN_STATE_BYTES, "the space must fit a plan");

typedef struct prelu_job {
    const ow_view *x, *value, *result, *alpha, *alpha_grad;
    const ow_prelu_space *space;
    const ow_prelu_kernel *kernel;
    char *base[OW_PRELU_OPERANDS];
    int64_t part_bytes;
    bool may_stream, prefetches;
} prelu_job;

/* ---- Tiles ---- */

/* Operands whose columns are not dense pass through the stack, in tiles of this size. */
enum { STAGE_BYTES = 4096, STAGE_COLUMNS = 64 };

static int64_t element_size(const prelu_job *job, int operand) {
    return operand == OW_PRELU_SUM ? (int64_t)sizeof(double) : ow_dtype_size(job->x->dtype);
}

/* Copies a tile in the order that suits the strided side. */
static void copy_tile(char *to, const int64_t to_stride[2], const char *from,
                      const int64_t from_stride[2], const int64_t count[2], int64_t size) {
    const int inner = ow_abs(to_stride[0]) + ow_abs(from_stride[0]) <
                                  ow_abs(to_stride[1]) + ow_abs(from_stride[1]) &&
                              count[0] >= 8
                          ? 0
                          : 1;
    for (int64_t i = 0; i < count[!inner]; i++)
        ow_copy_strided(to + i * to_stride[!inner], to_stride[inner],
                        from + i * from_stride[!inner], from_stride[inner], count[inner], size);
}

static void run_staged(const prelu_job *job, ow_prelu_tile tile, unsigned staged) {
    _Alignas(OW_CACHE_LINE) char stage[OW_PRELU_OPERANDS][STAGE_BYTES];
    const ow_prelu_axis *columns = &job->space->axis[job->space->rank - 1];
    const ow_prelu_tile real = tile;
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < OW_PRELU_OPERANDS; i++) {
            if (!(staged >> i & 1))
                continue;
            const int64_t size = element_size(job, i);
            const int64_t count[] = {real.row_stride[i] ? tile.rows : 1, tile.columns};
            const int64_t strided[] = {real.row_stride[i], columns->stride[i]};
            const int64_t dense[] = {real.row_stride[i] ? tile.columns * size : 0, size};
            tile.data[i] = stage[i];
            tile.row_stride[i] = dense[0];
            if (pass == 0 && i != OW_PRELU_RESULT)
                copy_tile(stage[i], dense, real.data[i], strided, count, size);
            else if (pass == 1 && (i == OW_PRELU_RESULT || i == OW_PRELU_SUM))
                copy_tile(real.data[i], strided, stage[i], dense, count, size);
        }
        if (pass == 0)
            job->kernel->run(&tile);
    }
}

/* Whole lines, and enough of them to repay the fence at the tile's end. */
static bool suits_streaming(const prelu_job *job, const ow_prelu_tile *tile) {
    enum { FEWEST_BYTES = 16384 };
    const int64_t bytes = tile->columns * element_size(job, OW_PRELU_RESULT);
    const uintptr_t edges = (uintptr_t)tile->data[OW_PRELU_RESULT] |
                            (uintptr_t)(tile->row_stride[OW_PRELU_RESULT] | bytes);
    return edges % OW_CACHE_LINE == 0 && tile->rows * bytes >= FEWEST_BYTES;
}

/* A plane of the last two axes. */
static void run_plane(const prelu_job *job, char *const *data, int64_t rows, int64_t columns) {
    const ow_prelu_axis *row = &job->space->axis[job->space->rank - 2], *column = row + 1;
    ow_prelu_tile tile = {job->x->dtype, rows, columns, column->stride[OW_PRELU_SUM] != 0,
                          .is_forward = job->value == job->x};
    unsigned staged = 0;
    for (int i = 0; i < OW_PRELU_OPERANDS; i++) {
        tile.data[i] = data[i];
        tile.row_stride[i] = row->stride[i];
        if (data[i] && columns > 1 && (i < OW_PRELU_SLOPE || tile.slope_per_column))
            staged |= (unsigned)(column->stride[i] != element_size(job, i)) << i;
    }
    if (!staged) {
        tile.streams = job->may_stream && suits_streaming(job, &tile);
        tile.prefetches = job->prefetches;
        job->kernel->run(&tile);
        return;
    }
    const int64_t widest = element_size(job, staged >> OW_PRELU_SUM ? OW_PRELU_SUM : OW_PRELU_X);
    const int64_t room = STAGE_BYTES / widest;
    const int64_t wide = ow_min(columns, ow_max(STAGE_COLUMNS, room / rows)), tall = room / wide;
    for (int64_t r = 0; r < rows; r += tall)
        for (int64_t c = 0; c < columns; c += wide) {
            tile.rows = ow_min(tall, rows - r);
            tile.columns = ow_min(wide, columns - c);
            for (int i = 0; i < OW_PRELU_OPERANDS; i++)
                tile.data[i] =
                    data[i] ? data[i] + r * row->stride[i] + c * column->stride[i] : NULL;
            run_staged(job, tile, staged);
        }
}

/* ---- Boxes ---- */

static void advance(char **data, const ow_prelu_axis *axis, int64_t steps) {
    for (int i = 0; i < OW_PRELU_OPERANDS; i++)
        if (data[i])
            data[i] += steps * axis->stride[i];
}

static void run_box(const prelu_job *job, int64_t box) {
    const ow_prelu_space *space = job->space;
    char *corner[OW_PRELU_OPERANDS];
    int64_t size[OPW_MAX_RANK], part = 0, planes = 1;
    memcpy(corner, job->base, sizeof corner);
    for (int i = space->rank - 1; i >= 0; i--) {
        const ow_prelu_axis *axis = &space->axis[i];
        size[i] = axis->size;
        if (axis->cuts > 1) {
            const int64_t cut = box % axis->cuts,
                          first = ow_part_start(axis->size, axis->cuts, cut);
            size[i] = ow_part_start(axis->size, axis->cuts, cut + 1) - first;
            part = axis->stride[OW_PRELU_SUM] ? part : part * axis->cuts + cut;
            box /= axis->cuts;
            advance(corner, axis, first);
        }
        planes *= i < space->rank - 2 ? size[i] : 1;
    }
    if (corner[OW_PRELU_SUM])
        corner[OW_PRELU_SUM] += part * job->part_bytes;
    for (int64_t plane = 0; plane < planes; plane++) {
        char *data[OW_PRELU_OPERANDS];
        memcpy(data, corner, sizeof data);
        int64_t rest = plane;
        for (int i = space->rank - 3; i >= 0; rest /= size[i--])
            advance(data, &space->axis[i], rest % size[i]);
        run_plane(job, data, size[space->rank - 2], size[space->rank - 1]);
    }
}

static void run_boxes(const void *job, ow_worker *worker) {
    for (int64_t box; (box = ow_next_task(worker)) >= 0;)
        run_box(job, box);
}

/* ---- The slopes' sums ---- */

enum { SLOPES_PER_TASK = 1 << 14 };

typedef struct sums_job {
    const prelu_job *of;
    char *parts;
} sums_job;

static void add_parts(const void *context, ow_worker *worker) {
    const sums_job *job = context;
    const ow_view *alpha_grad = job->of->alpha_grad;
    int64_t stride;
    const bool is_flat = ow_view_merge_axes(alpha_grad, alpha_grad->rank, &stride);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_min((task + 1) * SLOPES_PER_TASK, alpha_grad->numel);
        for (int64_t slope = task * SLOPES_PER_TASK; slope < end; slope++) {
            double sum = 0;
            for (int64_t part = 0; part < job->of->space->parts; part++)
                sum += ((const double *)(job->parts + part * job->of->part_bytes))[slope];
            char *to =
                is_flat ? alpha_grad->data + slope * stride : ow_view_element(alpha_grad, slope);
            if (alpha_grad->dtype == OPW_FLOAT64)
                memcpy(to, &sum, sizeof sum);
            else
                ow_store_f32(to, alpha_grad->dtype, (float)sum);
        }
    }
}

/* ---- Both ops ---- */

static int64_t part_bytes(const prelu_job *job) {
    const int64_t bytes = job->alpha->numel * (int64_t)sizeof(double);
    return job->alpha_grad ? ow_round_up(bytes, OW_CACHE_LINE) : 0;
}

static void plan_job(opw_plan *plan, prelu_job job, ow_activation_data_format data_format,
                     ow_activation_mode mode) {
    ow_prelu_space *space = (ow_prelu_space *)plan->state;
    *space = (ow_prelu_space){0};
    if (job.x->numel && (job.result || job.alpha_grad)) {
        ow_prelu_space_init(space, job.x, job.value, job.result, job.alpha,
                            ow_slope_axes_of(job.x, data_format, mode));
        ow_prelu_space_cut(space, job.x->numel, job.alpha->numel, job.alpha_grad != NULL);
    }
    plan->kernel = "prelu_tiles";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, (double)ow_view_bytes(job.x) / 5);
    plan->shared_bytes =
        space->parts * part_bytes(&job) + (space->gathers_slopes ? ow_view_bytes(job.alpha) : 0);
}

static void run_job(const opw_plan *plan, prelu_job job, const ow_team *team) {
    const ow_prelu_space *space = job.space = (const ow_prelu_space *)plan->state;
    job.kernel = OW_SIMD_SELECT(ow_prelu_tiles, &plan->cpu);
    job.part_bytes = part_bytes(&job);
    job.prefetches = ow_tuning_of(&plan->cpu)->prefetches_into_l1 &&
                     ow_view_bytes(job.x) > plan->cpu.l2_bytes * team->threads;
    /* In place, the lines have been read already. */
    job.may_stream = job.result && job.result->data != job.x->data &&
                     job.result->data != job.value->data &&
                     ow_outgrows_caches(&plan->cpu, ow_view_bytes(job.result), team->threads);
    const int64_t sum_bytes = space->parts * job.part_bytes;
    char *slopes = job.alpha->data;
    if (space->gathers_slopes) {
        const int64_t size = ow_dtype_size(job.alpha->dtype);
        slopes = team->shared + sum_bytes;
        for (int64_t i = 0; i < job.alpha->numel; i++)
            memcpy(slopes + i * size, ow_view_element(job.alpha, i), (size_t)size);
    }
    if (sum_bytes)
        memset(team->shared, 0, (size_t)sum_bytes);
    char *const data[] = {job.x->data, job.value->data, job.result ? job.result->data : NULL,
                          slopes, sum_bytes ? team->shared : NULL};
    for (int i = 0; i < OW_PRELU_OPERANDS; i++)
        job.base[i] = data[i] ? data[i] + space->start[i] : NULL;
    ow_parallel(team, space->boxes, run_boxes, &job);
    if (job.alpha_grad)
        ow_parallel(team, ow_ceil_div(job.alpha->numel, SLOPES_PER_TASK), add_parts,
                    &(sums_job){&job, team->shared});
}

static prelu_job forward_job(ow_prelu op) {
    return (prelu_job){.x = op.x, .value = op.x, .result = op.out, .alpha = op.alpha};
}

static prelu_job backward_job(ow_prelu_grad op) {
    return (prelu_job){.x = op.x,
                       .value = op.out_grad,
                       .result = op.x_grad,
                       .alpha = op.alpha,
                       .alpha_grad = op.alpha_grad};
}

void ow_prelu_plan(opw_plan *plan) {
    const ow_prelu op = ow_prelu_operands(&plan->call);
    plan_job(plan, forward_job(op), op.data_format, op.mode);
}

void ow_prelu_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_job(plan, forward_job(ow_prelu_operands(call)), team);
}

void ow_prelu_grad_plan(opw_plan *plan) {
    const ow_prelu_grad op = ow_prelu_grad_operands(&plan->call);
    plan_job(plan, backward_job(op), op.data_format, op.mode);
}

void ow_prelu_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    run_job(plan, backward_job(ow_prelu_grad_operands(call)), team);
}
