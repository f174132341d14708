/* multiply_add, and each of its gradients, is a `product`. A task is a range of the elements. */
#include "generated/activation.h"
#include "ops/rowwise.h"

enum { SPAN_FLOATS = 256 };

/* out = scale * input * factor + addend. All but `input` may be NULL. */
typedef struct product {
    const ow_view *out, *input, *factor, *addend;
    float scale;
} product;

typedef struct products_plan {
    const ow_converter *convert;
} products_plan;

typedef struct products_job {
    const ow_converter *convert;
    int64_t elements, columns;
    product products[4];
} products_job;

void ow_products_plan(opw_plan *plan) {
    const double cycles_per_element = 1;
    OW_PLAN_STATE(plan, products_plan)->convert = OW_SIMD_SELECT(ow_convert, &plan->cpu);
    plan->kernel = "multiply_add";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads =
        ow_threads_worth(plan->threads, cycles_per_element * (double)plan->call.tensor[0].numel);
}

static void compute_span(const ow_converter *convert, const product *p, int64_t row, int64_t column,
                         int64_t count) {
    float result[SPAN_FLOATS], other[SPAN_FLOATS];
    ow_widen(convert, result, ow_span_from(ow_span_of(p->input, row), column), count);
    for (int64_t i = 0; p->scale != 1 && i < count; i++)
        result[i] *= p->scale;
    if (p->factor) {
        ow_widen(convert, other, ow_span_from(ow_span_of(p->factor, row), column), count);
        for (int64_t i = 0; i < count; i++)
            result[i] *= other[i];
    }
    if (p->addend)
        ow_accumulate(convert, result, 1, ow_span_from(ow_span_of(p->addend, row), column), count);
    ow_narrow(convert, ow_span_from(ow_span_of(p->out, row), column), result, count);
}

static void run_tasks(const void *context, ow_worker *worker) {
    const products_job *job = context;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t end = ow_min((task + 1) * OW_TASK_ELEMENTS, job->elements);
        for (int64_t first = task * OW_TASK_ELEMENTS; first < end;) {
            const int64_t row = first / job->columns, column = first % job->columns;
            const int64_t count = ow_min(ow_min(end - first, job->columns - column), SPAN_FLOATS);
            for (int i = 0; i < OW_COUNT(job->products); i++)
                if (job->products[i].out)
                    compute_span(job->convert, &job->products[i], row, column, count);
            first += count;
        }
    }
}

void ow_products_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    const ow_view *input = &call->tensor[0], *factor = ow_named_tensor(call, OW_ACTIVATION_factor),
                  *addend = ow_named_tensor(call, OW_ACTIVATION_addend),
                  *grad = ow_named_tensor(call, OW_ACTIVATION_out_grad);
    const float scale = (float)ow_named_attr(call, OW_ACTIVATION_scale).real;
    const products_job job = {
        OW_PLAN_STATE(plan, const products_plan)->convert,
        input->numel,
        input->shape[input->rank - 1],
        {
            {ow_named_tensor(call, OW_ACTIVATION_out), input, factor, addend, scale},
            {ow_named_tensor(call, OW_ACTIVATION_input_grad), grad, factor, NULL, scale},
            {ow_named_tensor(call, OW_ACTIVATION_factor_grad), grad, input, NULL, scale},
            {ow_named_tensor(call, OW_ACTIVATION_addend_grad), grad, NULL, NULL, 1},
        },
    };
    ow_parallel(team, ow_ceil_div(job.elements, OW_TASK_ELEMENTS), run_tasks, &job);
}
