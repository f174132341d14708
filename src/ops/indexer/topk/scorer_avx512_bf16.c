#include "gemm/float/tiles/bf16_pairs.h"

#include "ops/indexer/topk/scorer_body.h"

const ow_indexer_scorer ow_indexer_avx512_bf16 = {score};
