/* moe_experts_grad. For the row of a route with weight w, of a token with the gradient g:
 *
 *     u = down_proj^T . g        w_grad = u . hidden + g . down_bias
 *     G = the gradient of gate_up, from w * u        x_grad += gate_up_proj^T . G
 *
 * G and w * hidden are kept for all rows, so that each matrix of the weights' gradients is summed
 * in one go and written once. */
#include "generated/moe.h"
#include "ops/moe/experts/experts.h"
#include "ops/moe/experts/grouped_sums.h"

typedef struct backward {
    ow_moe_experts_grad op;
    ow_activation activation;
    ow_rows x, g, gate_up_grad, weighted_hidden;
    /* Set for a run. */
    const ow_activator *activator;
    ow_chunks chunks;
} backward;

static backward backward_of(const ow_call *call) {
    const ow_moe_experts_grad op = ow_moe_experts_grad_operands(call);
    return (backward){op,
                      ow_activation_of(call, op.N),
                      ow_rows_of_tokens(op.x, NULL, ow_max(op.k, 1)),
                      ow_rows_of_tokens(op.out_grad, NULL, ow_max(op.k, 1)),
                      ow_rows_in(NULL, op.x->dtype, op.N),
                      .weighted_hidden = ow_rows_in(NULL, op.x->dtype, op.I)};
}

static int64_t routes_of(const backward *of) {
    return of->op.top_k_index->numel;
}

static ow_chunking chunking_for(const backward *of, const opw_plan *plan) {
    return ow_chunking_for(plan, of->op.top_k_index, of->op.E, of->op.H,
                           ow_max(of->op.I, of->op.H));
}

/* ---- The four products ---- */

static ow_grouped through(const backward *of, const ow_view *weights, ow_rows in) {
    return (ow_grouped){ow_stack_transposed(ow_stack_of(weights)), .in = in,
                        .most_rows = routes_of(of)};
}

static void run_through(const backward *of, const ow_view *weights, ow_rows in, const ow_cpu *cpu) {
    ow_grouped product = through(of, weights, in);
    product.out = ow_chunks_rows(&of->chunks, product.weights.n);
    ow_grouped_run(&product, of->chunks.blocks, cpu, of->chunks.team);
}

/* Returns how many of the two are wanted. */
static int weight_sums(ow_outer_sums sums[2], const backward *of) {
    const int64_t *offsets = of->chunks.routes.offsets;
    int count = 0;
    if (of->op.gate_up_proj_grad)
        sums[count++] = (ow_outer_sums){ow_stack_of(of->op.gate_up_proj_grad), of->gate_up_grad,
                                        of->x, routes_of(of), offsets};
    if (of->op.down_proj_grad)
        sums[count++] = (ow_outer_sums){ow_stack_of(of->op.down_proj_grad), of->g,
                                        of->weighted_hidden, routes_of(of), offsets};
    return count;
}

/* ---- A row between them ---- */

static void store_weight_grad(const backward *of, int64_t row, ow_span u, float *hidden) {
    const ow_moe_experts_grad *op = &of->op;
    const ow_converter *convert = of->chunks.convert;
    const int64_t route = of->chunks.routes.route[row];
    float sum = ow_dot(convert, u, ow_f32_span(hidden), op->I);
    if (op->down_bias)
        sum += ow_dot(convert, ow_row(&of->g, row),
                      ow_span_of(op->down_bias, ow_view_index(op->top_k_index, route)), op->H);
    ow_store_f32(ow_view_element(op->top_k_weights_grad, route), op->top_k_weights_grad->dtype,
                 sum);
}

static void differentiate_row(const void *job, int64_t row, char *scratch) {
    const backward *of = job;
    const ow_moe_experts_grad *op = &of->op;
    const ow_converter *convert = of->chunks.convert;
    const int64_t route = of->chunks.routes.route[row];
    const float weight = ow_element_f32(op->top_k_weights, route);
    const ow_rows chunk = ow_chunks_rows(&of->chunks, op->I);
    const ow_span u = ow_row(&chunk, row);
    float *gate_up = (float *)scratch, *grad = gate_up + op->N, *hidden = grad + op->N;
    ow_widen(convert, gate_up, ow_span_of(op->gate_up, route), op->N);
    of->activator->backward(&of->activation, hidden, grad, gate_up, weight, (const float *)u.data);
    ow_narrow(convert, ow_row(&of->gate_up_grad, row), grad, op->N);
    for (int64_t i = 0; i < op->I; i++)
        grad[i] = weight * hidden[i];
    ow_narrow(convert, ow_row(&of->weighted_hidden, row), grad, op->I);
    if (op->top_k_weights_grad)
        store_weight_grad(of, row, u, hidden);
}

/* ---- The op ---- */

void ow_moe_experts_grad_plan(opw_plan *plan) {
    const backward of = backward_of(&plan->call);
    const ow_grouped down = through(&of, of.op.down_proj, of.g);
    const ow_grouped up = through(&of, of.op.gate_up_proj, of.gate_up_grad);
    ow_outer_sums sums[2];
    const int count = weight_sums(sums, &of);
    const double stores = count ? (double)of.op.gate_up_proj->numel / 4 : 0;
    plan->kernel = "experts_grad";
    plan->threads =
        ow_threads_worth(plan->threads, ow_grouped_cycles(&down) + ow_grouped_cycles(&up) + stores);
    plan->shared_bytes = chunking_for(&of, plan).end +
                         routes_of(&of) * (of.gate_up_grad.stride + of.weighted_hidden.stride);
    plan->scratch_bytes = (2 * of.op.N + of.op.I) * (int64_t)sizeof(float);
    ow_grouped_plan(&down, plan);
    ow_grouped_plan(&up, plan);
    for (int i = 0; i < count; i++)
        ow_outer_sums_plan(&sums[i], plan);
}

static void sum_over_rows(const backward *of, const ow_cpu *cpu, const ow_team *team) {
    const ow_moe_experts_grad *op = &of->op;
    const int64_t *offsets = of->chunks.routes.offsets;
    ow_outer_sums sums[2];
    for (int i = 0, count = weight_sums(sums, of); i < count; i++)
        ow_outer_sums_run(&sums[i], cpu, team);
    if (op->gate_up_bias_grad)
        ow_column_sums_run(
            &(ow_column_sums){op->gate_up_bias_grad, of->gate_up_grad, NULL, offsets}, cpu, team);
    if (op->down_bias_grad)
        ow_column_sums_run(&(ow_column_sums){op->down_bias_grad, of->g, op->top_k_weights, offsets},
                           cpu, team);
}

void ow_moe_experts_grad_run(const opw_plan *plan, const ow_call *call, const ow_team *team) {
    backward of = backward_of(call);
    const ow_moe_experts_grad *op = &of.op;
    const ow_chunking layout = chunking_for(&of, plan);
    of.activator = OW_SIMD_SELECT(ow_moe_activate, &plan->cpu);
    of.chunks = ow_chunks_begin(&layout, op->top_k_index, &plan->cpu, team);
    of.x.route = of.g.route = of.chunks.routes.route;
    of.gate_up_grad.top.data = team->shared + layout.end;
    of.weighted_hidden.top.data =
        of.gate_up_grad.top.data + routes_of(&of) * of.gate_up_grad.stride;
    for (int64_t t = 0; op->top_k_weights_grad && op->k && t < op->T; t++)
        ow_span_zero(ow_span_of(op->top_k_weights_grad, t), op->k);
    while (ow_chunks_next(&of.chunks)) {
        run_through(&of, op->down_proj, of.g, &plan->cpu);
        ow_chunks_visit(&of.chunks, 2 * op->N, differentiate_row, &of);
        if (op->x_grad) {
            run_through(&of, op->gate_up_proj, of.gate_up_grad, &plan->cpu);
            ow_chunks_combine(&of.chunks, NULL, op->x_grad);
        }
    }
    sum_over_rows(&of, &plan->cpu, team);
}
