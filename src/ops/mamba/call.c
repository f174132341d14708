#include "ops/mamba/call.h"

#include "generated/mamba.h"

typedef struct operand {
    int name;
    ow_role role;
    const char *axes, *step_axes; /* see ow_field_of; NULL if a step has the same axes */
} operand;

static const operand OPERANDS[] = {
    {OW_MAMBA_Q, OW_Q, "btRhc", "bRhc"},
    {OW_MAMBA_K, OW_K, "btRhc", "bRhc"},
    {OW_MAMBA_V, OW_V, "bthc", "bhc"},
    {OW_MAMBA_Z, OW_Z, "bthc", "bhc"},
    {OW_MAMBA_ADT, OW_ADT, "bht", "bh"},
    {OW_MAMBA_DT, OW_DT, "bht", "bh"},
    {OW_MAMBA_Trap, OW_TRAP, "bht", "bh"},
    {OW_MAMBA_Angles, OW_ANGLES, "bthc", "bhc"},
    {OW_MAMBA_out, OW_OUT, "btRhc", "bRhc"},
    {OW_MAMBA_D, OW_SKIP, "hC", NULL},
    {OW_MAMBA_Q_bias, OW_Q_BIAS, "hRc", NULL},
    {OW_MAMBA_K_bias, OW_K_BIAS, "hRc", NULL},
    {OW_MAMBA_MIMO_V, OW_MIMO_V, "hrc", NULL},
    {OW_MAMBA_MIMO_Z, OW_MIMO_Z, "hrc", NULL},
    {OW_MAMBA_MIMO_Out, OW_MIMO_OUT, "hrc", NULL},
    {OW_MAMBA_outproj_norm_weight, OW_GAIN, "hc", NULL},
    {OW_MAMBA_angle_state, OW_FIRST_ANGLE, "bhc", NULL},
    {OW_MAMBA_ssm_state, OW_FIRST_STATE, "bhpc", NULL},
    {OW_MAMBA_k_state, OW_FIRST_K, "bRhc", NULL},
    {OW_MAMBA_v_state, OW_FIRST_V, "bhc", NULL},
    {OW_MAMBA_final_angle_state, OW_LAST_ANGLE, "bhc", NULL},
    {OW_MAMBA_final_ssm_state, OW_LAST_STATE, "bhpc", NULL},
    {OW_MAMBA_final_k_state, OW_LAST_K, "bRhc", NULL},
    {OW_MAMBA_final_v_state, OW_LAST_V, "bhc", NULL},
    /* Mamba-2 */
    {OW_MAMBA_C, OW_Q, "bthc", NULL},
    {OW_MAMBA_B, OW_K, "bthc", NULL},
    {OW_MAMBA_x, OW_V, "bthc", NULL},
    {OW_MAMBA_z, OW_Z, "bthc", NULL},
    {OW_MAMBA_dt, OW_DT, "bth", NULL},
    {OW_MAMBA_A, OW_RATE, "h", NULL},
    {OW_MAMBA_dt_bias, OW_DT_BIAS, "h", NULL},
    {OW_MAMBA_initial_states, OW_FIRST_STATE, "bhpc", NULL},
    {OW_MAMBA_final_states, OW_LAST_STATE, "bhpc", NULL},
    {OW_MAMBA_varlen_states, OW_EDGE_STATES, "bhpc", NULL},
};

static void take_fields(ow_scan *scan, const ow_call *call, bool is_step) {
    for (const operand *entry = OPERANDS; entry < OPERANDS + OW_COUNT(OPERANDS); entry++) {
        const char *axes = is_step && entry->step_axes ? entry->step_axes : entry->axes;
        const ow_view *value = ow_named_tensor(call, entry->name);
        const ow_view *grad = ow_named_gradient(call, entry->name);
        if (value)
            scan->value[entry->role] = ow_field_of(value, axes);
        if (grad)
            scan->grad[entry->role] = ow_field_of(grad, axes);
    }
}

static int64_t size_from_end(const ow_scan *scan, ow_role role, int axis) {
    const ow_view *view = scan->value[role].view;
    return view ? view->shape[view->rank - axis] : 0;
}

static bool has_elements(const ow_field *field) {
    return field->view && field->view->numel > 0;
}

static bool has_states(const ow_scan *scan) {
    for (ow_role role = OW_FIRST_ANGLE; role < OW_ROLES; role++)
        if (has_elements(&scan->value[role]) || has_elements(&scan->grad[role]))
            return true;
    return false;
}

void ow_scan_of(ow_scan *scan, const ow_call *call) {
    const ow_view *V = &call->tensor[ow_param_index(call->op, call->op->data_type)];
    const bool is_step = V->rank == 3;
    memset(scan, 0, sizeof *scan);
    take_fields(scan, call, is_step);
    for (ow_role role = OW_FIRST_ANGLE; is_step && role < OW_LAST_ANGLE; role++)
        scan->value[role - OW_FIRST_ANGLE + OW_LAST_ANGLE] = scan->value[role];
    scan->is_mamba3 = ow_scan_has(scan, OW_TRAP);
    scan->is_mimo = ow_scan_has(scan, OW_MIMO_V);
    scan->seq_idx = ow_named_tensor(call, OW_MAMBA_seq_idx);
    scan->state_rows = ow_named_tensor(call, OW_MAMBA_state_batch_indices);
    scan->b = V->shape[0];
    scan->S = is_step ? 1 : scan->b ? V->shape[1] : 0; /* an empty batch keeps no chunks */
    scan->R = scan->is_mimo ? size_from_end(scan, OW_MIMO_V, 2) : 1;
    scan->H = size_from_end(scan, OW_V, 2);
    scan->P = size_from_end(scan, OW_V, 1);
    scan->G = size_from_end(scan, OW_Q, 2);
    scan->N = size_from_end(scan, OW_Q, 1);
    scan->pairs = size_from_end(scan, OW_ANGLES, 1);
    const ow_view *cu_seqlens = ow_named_tensor(call, OW_MAMBA_cu_seqlens);
    scan->sequences = ow_sequences_of(scan->is_mamba3 ? cu_seqlens : NULL, scan->b, scan->S);
    scan->edges = ow_sequences_of(scan->is_mamba3 ? NULL : cu_seqlens, 1, scan->S);
    scan->active = scan->S || has_states(scan) ? scan->sequences.count : 0;
    scan->has_softplus = ow_named_attr(call, OW_MAMBA_dt_softplus).integer;
    scan->has_norm = ow_named_attr(call, OW_MAMBA_fuse_pregate_headwise_rms_norm).integer;
    scan->trap_is_lambda = ow_named_attr(call, OW_MAMBA_trap_after_sigmoid).integer;
    scan->dt_min = (float)ow_named_attr(call, OW_MAMBA_dt_min).real;
    scan->dt_max = (float)ow_named_attr(call, OW_MAMBA_dt_max).real;
    scan->eps = ow_named_attr(call, OW_MAMBA_outproj_norm_eps).real;
}

void ow_scan_slice(ow_scan *slice, const ow_scan *whole, int64_t first, int64_t count) {
    static const ow_role by_column[] = {OW_MIMO_V, OW_MIMO_Z, OW_MIMO_OUT, OW_SKIP,  OW_V,
                                        OW_Z,      OW_OUT,    OW_FIRST_V,  OW_LAST_V};
    static const ow_role by_row[] = {OW_FIRST_STATE, OW_LAST_STATE, OW_EDGE_STATES};
    *slice = *whole;
    slice->P = count;
    for (int i = 0; i < OW_COUNT(by_column); i++)
        if (ow_scan_has(whole, by_column[i]))
            slice->value[by_column[i]].data += first * whole->value[by_column[i]].c;
    for (int i = 0; i < OW_COUNT(by_row); i++)
        if (ow_scan_has(whole, by_row[i]))
            slice->value[by_row[i]].data += first * whole->value[by_row[i]].t;
    if (first > 0)
        slice->value[OW_LAST_ANGLE].view = slice->value[OW_LAST_K].view = NULL;
}

/* ---- Segments ---- */

static void extend_while(const ow_scan *scan, ow_segment *segment, int64_t id) {
    while (segment->end < scan->S && ow_sequence_id(scan->seq_idx, segment->b, segment->end) == id)
        segment->end++;
    segment->is_last = segment->end == scan->S;
}

ow_segment ow_scan_first_segment(const ow_scan *scan, int64_t sequence) {
    ow_segment segment = {.sequence = sequence, .b = sequence, .is_first = true, .is_last = true};
    if (scan->state_rows)
        segment.sequence = ow_view_index(scan->state_rows, sequence);
    if (scan->sequences.cu_seqlens) {
        segment.b = 0;
        segment.first = ow_sequence_start(&scan->sequences, sequence);
        segment.end = ow_sequence_start(&scan->sequences, sequence + 1);
    } else if (scan->seq_idx) {
        extend_while(scan, &segment, 0);
    } else {
        segment.end = scan->S;
    }
    return segment;
}

bool ow_scan_next_segment(const ow_scan *scan, ow_segment *segment) {
    if (segment->is_last)
        return false;
    segment->first = segment->end;
    segment->is_first = false;
    extend_while(scan, segment, ow_sequence_id(scan->seq_idx, segment->b, segment->first));
    return true;
}
