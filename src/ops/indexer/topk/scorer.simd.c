#include "simd/simd.h"

#define multiply_add vf_accumulate
#include "ops/indexer/topk/scorer_body.h"

const ow_indexer_scorer OW_SIMD_NAME(ow_indexer_f32) = {score};
