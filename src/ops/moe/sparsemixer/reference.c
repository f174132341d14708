#include <math.h>

#include "base/element.h"
#include "generated/moe.h"
#include "ops/rank.h"

opw_status ow_moe_sparsemixer_reference(const ow_call *call) {
    const ow_moe_sparsemixer op = ow_moe_sparsemixer_operands(call);
    for (int64_t t = 0; t < op.T; t++)
        for (int64_t j = 0, taken = -1; j < 2; j++) {
            int64_t best = taken == 0;
            for (int64_t e = 0; e < op.E; e++)
                if (e != taken && ow_ranks_before(ow_get(op.logits, t * op.E + e), e,
                                                  ow_get(op.logits, t * op.E + best), best))
                    best = e;
            const double m = ow_get(op.logits, t * op.E + best);
            double total = 0;
            for (int64_t e = 0; e < op.E; e++) {
                const double z = ow_get(op.logits, t * op.E + e);
                total +=
                    e == taken || (m - z) / fmax(fabs(z), m) > 2 * op.jitter_eps ? 0 : exp(z - m);
            }
            ow_set(op.top_k_index, 2 * t + j, (double)best);
            ow_set(op.top_k_weights, 2 * t + j, 1 / total);
            taken = best;
        }
    return OPW_OK;
}
