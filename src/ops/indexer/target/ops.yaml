family: attention

ops:
  lightning_indexer_target:
    doc: |
      The target of `lightning_indexer_loss`: the share of attention that each chosen entry gets.

      It takes the arguments of `sparse_flash_mla`, and the `softmax_lse` that this gave:

          t[j] = mean over h of exp(softmax_scale * q[h] . cmp_kv[j] - softmax_lse[h])

      The window and the sink get the rest, so t sums to less than 1. It has no gradient.
    inputs:
      q: {dtype: [float32, bfloat16, float16], shape: [B, S, H, D], autocasts: true, sample: [-3, 3], doc: "The attention's queries, not the indexer's."}
      cmp_kv: {dtype: like q, shape: [B, n, 1, D], autocasts: true, doc: The compressed entries.}
      cmp_sparse_indices: {dtype: [int32, int64], shape: [B, S, 1, topk], sample: [-1, n], doc: "The chosen entries, or -1."}
      softmax_lse: {dtype: float32, shape: [B, 1, S, H], sample: [3, 5], doc: The log of each softmax's divisor.}
    attrs:
      softmax_scale: {type: float, none: 0, min: 0, max: 1.0e+30, doc: The factor of the dot products; 0 is 1 / sqrt(D).}
    outputs:
      attn_softmax_l1_norm: {dtype: float32, shape: like cmp_sparse_indices, tolerance: 2.0e-5, doc: "t, and 0 where the index is -1."}
    signature: [q, cmp_kv, cmp_sparse_indices, softmax_lse, "*", softmax_scale]
    data_type: q
    limits: {H: 65536, D: 65536, topk: 16777216}
    flushes: all
    infer: ow_lightning_indexer_target_infer
    check: ow_lightning_indexer_target_check
    cost: {unit: float32, operations: 2 * B * S * H * D * topk}
    bench:
      params: [B, S, n, H, D, topk]
      rows: S
      finite: true
      small: 2 19 30 7 20 12
      case: B=2 S=40 n=S//2 H=7 D=20 topk=12
      data:
        q: {normal: 1.5, rows: [0]}
        cmp_kv: {normal: 1}
      variants: [softmax_scale=0.125, S=9 n=400 topk=130]
      timed: B=1 H=16 D=128 topk=64 S=128,512,2048
      cases:
        - 1 64 2048 64 512 512 q=bfloat16
