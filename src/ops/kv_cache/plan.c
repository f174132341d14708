/* A task is a range of the new tokens, counted through all sequences. */
#include "generated/attention.h"
#include "ops/rowwise.h"
#include "sequence/cache.h"

typedef struct update_job {
    ow_kv_cache_update op;
    int64_t tokens, parts;
} update_job;

static update_job job_of(const ow_call *call) {
    const ow_kv_cache_update op = ow_kv_cache_update_operands(call);
    const int64_t elements = op.k->numel + op.v->numel, tokens = elements ? op.B * op.n : 0;
    return (update_job){op, tokens, ow_min(ow_ceil_div(elements, OW_TASK_ELEMENTS), tokens)};
}

void ow_kv_cache_update_plan(opw_plan *plan) {
    const double cycles_per_byte = 0.25;
    const ow_kv_cache_update op = ow_kv_cache_update_operands(&plan->call);
    const int64_t bytes = ow_view_bytes(op.k) + ow_view_bytes(op.v);
    plan->kernel = "kv_cache_copy";
    plan->threads = ow_threads_worth(plan->threads, cycles_per_byte * (double)bytes);
}

static void copy_token(const ow_view *cache, const ow_view *table, const ow_view *fresh, int64_t b,
                       int64_t token, int64_t position) {
    if (!fresh->numel)
        return;
    const int64_t width = fresh->shape[3], size = ow_dtype_size(fresh->dtype);
    const bool is_dense = ow_view_rows_are_dense(cache) && ow_view_rows_are_dense(fresh);
    const char *from = fresh->data + b * fresh->stride[0] + token * fresh->stride[1];
    char *to = table ? ow_cache_row(&(ow_cache){.blocks = cache, .table = table}, b, position)
                     : cache->data + b * cache->stride[0] + position * cache->stride[1];
    for (int64_t group = 0; group < fresh->shape[2]; group++) {
        char *to_group = to + group * cache->stride[2];
        const char *from_group = from + group * fresh->stride[2];
        if (is_dense)
            memcpy(to_group, from_group, (size_t)(width * size));
        else
            ow_copy_strided(to_group, cache->stride[3], from_group, fresh->stride[3], width, size);
    }
}

static void copy_tokens(const void *context, ow_worker *worker) {
    const update_job *job = context;
    const ow_kv_cache_update *op = &job->op;
    for (int64_t part; (part = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_part_start(job->tokens, job->parts, part + 1);
        for (int64_t t = ow_part_start(job->tokens, job->parts, part); t < end; t++) {
            const int64_t b = t / op->n, token = t % op->n;
            const int64_t position = ow_view_index(op->seqused_k, b) - op->n + token;
            copy_token(op->k_cache, op->block_table, op->k, b, token, position);
            copy_token(op->v_cache, op->block_table, op->v, b, token, position);
        }
    }
}

void ow_kv_cache_update_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const update_job job = job_of(call);
    (void)plan;
    ow_parallel(team, job.parts, copy_tokens, &job);
}
