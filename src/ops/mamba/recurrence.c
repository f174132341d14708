#include "ops/mamba/recurrence.h"

#include "reference/dense.h"

static void give_outputs(const ref_head *head, int64_t t) {
    const ow_scan *s = head->scan;
    const ref_token now = token_at(head, t);
    for (int64_t r = 0; r < s->R; r++) {
        const double norm = make_u(head, now, r);
        for (int64_t p = 0; p < s->P; p++)
            set(head, s->value, OW_OUT, t, r, p,
                value(head, OW_OUT, t, r, p) + now.u[p] * norm * factor(head, OW_GAIN, 0, p) *
                                                   gate(head, t, r, p) *
                                                   factor(head, OW_MIMO_OUT, r, p));
    }
    for (int64_t i = 0; ow_scan_edge(s, i) <= t; i++)
        if (ow_scan_edge(s, i + 1) == t + 1)
            for (int64_t e = 0; e < s->P * s->N; e++)
                ow_set(s->value[OW_EDGE_STATES].view,
                       ((head->segment.b + i) * s->H + head->index) * s->P * s->N + e, now.h[e]);
}

static void scan_segment(const ref_head *head) {
    begin_segment(head);
    for (int64_t t = head->segment.first; t < head->segment.end; t++) {
        advance(head, t);
        give_outputs(head, t);
    }
    const ref_token last = token_at(head, head->segment.end - 1);
    for (int64_t i = 0; i < head->scan->pairs; i++)
        last.theta[i] -= 2 * PI * floor(last.theta[i] / (2 * PI));
    move_states(head, head->scan->value, OW_LAST_ANGLE, true,
                (double *[]){last.theta, last.h, last.k, last.V});
}

static void scan_head(const void *job, int64_t index, double *scratch) {
    const ow_scan *s = job;
    for (int64_t sequence = 0; sequence < s->active; sequence++) {
        ref_head head = {s, ow_scan_first_segment(s, sequence), index, scratch, .kept = 2};
        for (bool more = head.segment.sequence >= 0; more;
             more = ow_scan_next_segment(s, &head.segment))
            scan_segment(&head);
    }
}

static opw_status scan_heads(const ow_call *call) {
    ow_scan s;
    ow_scan_of(&s, call);
    return ow_dense_each(call, s.H, 2 * doubles_per_token(&s), scan_head, &s);
}

opw_status ow_recurrence_forward(const ow_call *call) {
    return ow_dense_accumulate(call, scan_heads);
}
