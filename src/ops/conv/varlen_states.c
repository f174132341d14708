/* causal_conv1d_varlen_states. A task copies some channels of one sequence through its scratch, a
 * block of tokens at a time. */
#include "generated/mamba.h"
#include "sequence/packed.h"
#include "simd/blocks.h"

enum { BLOCK_TOKENS = 16, BLOCK_CHANNELS = 256 };

typedef struct states_job {
    ow_causal_conv1d_varlen_states op;
    const ow_block_mover *mover;
    int64_t channel_blocks;
} states_job;

static ow_floats lay_out(ow_arena *arena) {
    return ow_arena_floats(arena, BLOCK_TOKENS, BLOCK_CHANNELS);
}

static void copy_tails(const void *context, ow_worker *worker) {
    const states_job *job = context;
    const ow_view *x = job->op.x, *states = job->op.states;
    const ow_sequences all = ow_sequences_of(job->op.cu_seqlens, 1, job->op.T);
    OW_ASSUME(worker->scratch);
    const ow_floats rows = lay_out(&(ow_arena){worker->scratch, 0});
    const ow_block signal = {x->data, x->dtype, x->stride[0], x->stride[1]};
    const int64_t length = job->op.state_len;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const int64_t n = task / job->channel_blocks,
                      channel = task % job->channel_blocks * BLOCK_CHANNELS,
                      channels = ow_min(BLOCK_CHANNELS, job->op.dim - channel),
                      first_token = ow_sequence_start(&all, n + 1) - length,
                      missing = length - ow_sequence_length(&all, n);
        const ow_block state = {states->data + n * states->stride[0], states->dtype,
                                states->stride[2], states->stride[1]};
        for (int64_t j = 0; j < length; j += BLOCK_TOKENS) {
            const int64_t tokens = ow_min(BLOCK_TOKENS, length - j),
                          zeros = ow_min(ow_max(missing - j, 0), tokens);
            memset(rows.data, 0, (size_t)(zeros * rows.stride) * sizeof(float));
            if (zeros < tokens)
                job->mover->load(ow_floats_from(rows, zeros),
                                 ow_block_from(signal, first_token + j + zeros, channel),
                                 tokens - zeros, channels);
            job->mover->store(ow_block_from(state, j, channel), rows, tokens, channels);
        }
    }
}

void ow_causal_conv1d_varlen_states_plan(opw_plan *plan) {
    enum { CYCLES_PER_ELEMENT = 2 };
    const ow_view *states = ow_causal_conv1d_varlen_states_operands(&plan->call).states;
    *OW_PLAN_STATE(plan, const ow_block_mover *) = OW_SIMD_SELECT(ow_blocks, &plan->cpu);
    plan->kernel = "copy_tails";
    plan->isa = ow_simd_isa(&plan->cpu);
    plan->threads = ow_threads_worth(plan->threads, CYCLES_PER_ELEMENT * (double)states->numel);
    lay_out(&plan->scratch);
}

void ow_causal_conv1d_varlen_states_run(const opw_plan *plan, const ow_call *call,
                                        const ow_team *team) {
    const ow_causal_conv1d_varlen_states op = ow_causal_conv1d_varlen_states_operands(call);
    const states_job job = {op, *OW_PLAN_STATE(plan, const ow_block_mover *const),
                            ow_ceil_div(op.dim, BLOCK_CHANNELS)};
    if (op.states->numel)
        ow_parallel(team, op.states->shape[0] * job.channel_blocks, copy_tails, &job);
}
