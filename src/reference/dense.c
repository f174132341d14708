#include "reference/dense.h"

#include <stdlib.h>

#include "base/element.h"
#include "base/status.h"
#include "core/progress.h"
#include "machine/os.h"

/* ---- Memory ---- */

static void *keep(ow_dense *dense, void *block) {
    OW_ASSUME(dense->block_count < OW_COUNT(dense->block));
    dense->lacks_memory |= !block;
    return dense->block[dense->block_count++] = block;
}

static int64_t bytes_of(int64_t rows, int64_t columns) {
    return ow_capped_product(ow_max(ow_capped_product(rows, columns), 1), sizeof(double));
}

ow_dense ow_dense_open(const ow_call *call, int64_t scratch) {
    enum { CYCLES_PER_ELEMENT = 10 }; /* at least */
    const int64_t bytes = bytes_of(1, scratch), most_bytes = INT64_C(4) << 30;
    int64_t largest = 0;
    for (int i = 0; i < ow_tensor_count(call->op); i++)
        largest = ow_max(largest, ow_call_tensor(call, i) ? call->tensor[i].numel : 0);
    const int64_t stride = ow_round_up(bytes, OW_CACHE_LINE);
    const int worth = ow_threads_worth(call->threads, CYCLES_PER_ELEMENT * (double)largest);
    const int64_t threads = ow_max(ow_min(worth, most_bytes / stride), 1);
    ow_dense dense = {call, {(int)threads, call->threads, .scratch_stride = stride}, .block = {0}};
    dense.team.scratch = keep(&dense, aligned_alloc(OW_CACHE_LINE, (size_t)(threads * stride)));
    return dense;
}

double *ow_dense_take(ow_dense *dense, int64_t rows, int64_t columns) {
    const int64_t bytes = bytes_of(rows, columns);
    double *values = keep(dense, calloc((size_t)bytes, 1));
    if (values)
        ow_advise_huge_pages(values, bytes);
    return values;
}

opw_status ow_dense_close(ow_dense *dense) {
    while (dense->block_count)
        free(dense->block[--dense->block_count]);
    if (dense->lacks_memory)
        return ow_fail(OPW_ERROR_OUT_OF_MEMORY, dense->call->op->info.name,
                       "no memory for the reference's doubles");
    return OPW_OK;
}

/* ---- Loops ---- */

typedef struct loop {
    ow_dense_body *body;
    const void *job;
    int64_t count, tasks;
    ow_progress *progress;
    int64_t progress_per_task;
} loop;

static void run_items(const void *job, ow_worker *worker) {
    const loop *it = job;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        if (it->progress && it->progress->is_cancelled)
            return;
        const int64_t end = ow_part_start(it->count, it->tasks, task + 1);
        for (int64_t item = ow_part_start(it->count, it->tasks, task); item < end; item++)
            it->body(it->job, item, (double *)worker->scratch);
        if (it->progress)
            it->progress->done += it->progress_per_task;
    }
}

void ow_dense_for(const ow_dense *dense, int64_t count, double share, ow_dense_body *body,
                  const void *job) {
    enum { MOST_TASKS = 1024 };
    if (dense->lacks_memory || count == 0)
        return;
    const int64_t tasks = ow_min(count, MOST_TASKS);
    const int64_t step = (int64_t)(share * OW_PROGRESS_WHOLE / (double)tasks);
    ow_parallel(&dense->team, tasks, run_items,
                &(loop){body, job, count, tasks, dense->call->progress, step});
}

opw_status ow_dense_each(const ow_call *call, int64_t count, int64_t scratch, ow_dense_body *body,
                         const void *job) {
    ow_dense dense = ow_dense_open(call, scratch);
    ow_dense_for(&dense, count, 1, body, job);
    return ow_dense_close(&dense);
}

/* ---- Between views and doubles ---- */

enum { PIECE = 8192 };

typedef struct transfer {
    const ow_view *view;
    int64_t first, count;
    double *to; /* NULL when writing */
    const double *from;
} transfer;

static void move_piece(const void *job, int64_t piece, double *scratch) {
    const transfer *it = job;
    const ow_view *view = it->view;
    const int64_t width = view->rank ? view->shape[view->rank - 1] : 1;
    const int64_t stride = view->rank ? ow_view_column_stride(view) : 0;
    const int64_t end = ow_min((piece + 1) * PIECE, it->count);
    (void)scratch;
    for (int64_t i = piece * PIECE; i < end;) {
        char *row = ow_view_element(view, it->first + i);
        const int64_t length = ow_min(end - i, width - (it->first + i) % width);
        for (int64_t j = 0; j < length; j++, i++)
            if (it->to)
                it->to[i] = ow_read(row + j * stride, view->dtype);
            else
                ow_write(row + j * stride, view->dtype, it->from ? it->from[i] : 0);
    }
}

double *ow_dense_read(const ow_dense *dense, double *values, const ow_view *view, int64_t first,
                      int64_t count) {
    if (view)
        ow_dense_for(dense, ow_ceil_div(count, PIECE), 0, move_piece,
                     &(transfer){view, first, count, values, NULL});
    else if (!dense->lacks_memory)
        memset(values, 0, (size_t)count * sizeof *values);
    return values;
}

void ow_dense_write(const ow_dense *dense, const ow_view *view, int64_t first, int64_t count,
                    const double *values) {
    if (view)
        ow_dense_for(dense, ow_ceil_div(count, PIECE), 0, move_piece,
                     &(transfer){view, first, count, NULL, values});
}

static void place_doubles(ow_view *view, double *values) {
    int64_t stride = sizeof(double);
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        view->stride[axis] = stride;
        stride *= view->numel ? view->shape[axis] : 1;
    }
    view->dtype = OPW_FLOAT64;
    view->data = (char *)values;
}

opw_status ow_dense_accumulate(const ow_call *call, opw_status (*body)(const ow_call *call)) {
    const int first = call->op->info.input_count, end = ow_tensor_count(call->op);
    int64_t start[OW_MAX_TENSORS + 1] = {0};
    for (int i = first; i < end; i++)
        start[i + 1] = start[i] + (ow_call_tensor(call, i) ? call->tensor[i].numel : 0);
    ow_dense dense = ow_dense_open(call, 0);
    double *values = ow_dense_take(&dense, 1, start[end]);
    if (dense.lacks_memory)
        return ow_dense_close(&dense);
    ow_call wide = *call;
    for (int i = first; i < end; i++)
        if (ow_call_tensor(call, i))
            place_doubles(&wide.tensor[i], values + start[i]);
    const opw_status status = body(&wide);
    for (int i = first; status == OPW_OK && i < end; i++)
        ow_dense_write(&dense, &call->tensor[i], 0, start[i + 1] - start[i], values + start[i]);
    ow_dense_close(&dense);
    return status;
}
