#ifndef OW_OPS_MHC_POST_TOKENS_H
#define OW_OPS_MHC_POST_TOKENS_H

#include "ops/rowwise.h"

/* 0 if a token has neither streams nor channels, and so needs no work. */
static inline int64_t ow_mhc_post_tokens(const ow_view *h_out, const ow_view *h_post) {
    return ow_max(ow_count_rows(h_out), ow_count_rows(h_post));
}

#endif
