family: attention

ops:
  lightning_indexer:
    doc: |
      Chooses the `topk` entries that each token attends to: DeepSeek's lightning indexer.

          score[j] = sum over h of w[h] * max(0, q[h] . k[j])

      Sums are in float32. Entries rank by score: larger first, NaN before any number, and the lower
      index on a tie. A token that sees fewer than `topk` gets them all, and then -1.

      An entry stands for `cmp_ratio` tokens, so with `mask_mode` 3 the token at position p sees the
      entries j < (p + 1) // cmp_ratio. With 0 it sees all. It never sees those from `seqused_k` on,
      and at a negative position it sees none. Unless `positions` gives them, a sequence's queries
      are its last tokens, so that query i has

          p = seqused_k * cmp_ratio + cmp_residual_k - seqused_q + i

      Each row of `q` and `k` is one of the N sequences, unless `cu_seqlens_q` and `cu_seqlens_k` cut
      their only rows into them. Indices count from the sequence's first entry.

      Neither result has a gradient; `lightning_indexer_loss` trains an indexer.
    inputs:
      q: {dtype: &floats [float32, bfloat16, float16], shape: [B, S, H, D], autocasts: true, sample: [-1, 1, 0.125], doc: The indexer's queries.}
      k: {dtype: like q, shape: [B, n, 1, D], autocasts: true, sample: [-1, 1, 0.125], doc: "A key for each entry, which all heads share."}
      w: {dtype: *floats, shape: [B, S, H], sample: [-0.25, 0.25, 0.03125], doc: "The weights of the heads, of either sign, with any scale."}
      positions:
        dtype: &indices [int32, int64]
        shape: [B, S]
        optional: true
        sample: [-1, 200]
        doc: Each token's position; -1 for padding, which may lie anywhere. It replaces `seqused_q` and `cmp_residual_k`.
      seqused_q: {dtype: *indices, shape: [N], optional: true, sample: [0, 1], doc: The queries of each sequence before its padding; by default all.}
      seqused_k: {dtype: *indices, shape: [N], optional: true, sample: [0, 1], doc: The entries of each sequence; by default all.}
      cmp_residual_k:
        dtype: *indices
        shape: [N]
        optional: true
        sample: [0, cmp_ratio]
        doc: |
          The tokens of each sequence after its last entry: its length % cmp_ratio. The default is
          seqused_q % cmp_ratio, which is right for a single query, and if the first query starts an entry.
      cu_seqlens_q: {dtype: *indices, shape: [edges], optional: true, doc: "Where each sequence of a packed `q` starts, then S."}
      cu_seqlens_k: {dtype: *indices, shape: [edges], optional: true, doc: "The same for a packed `k`, then n."}
    attrs:
      topk: {type: int, min: 1, max: 2147483647, doc: The most entries of a token.}
      cmp_ratio: {type: int, min: 1, max: 1048576, doc: "The tokens of an entry: 4 in DeepSeek-V4, and 1 in V3.2."}
      mask_mode: {type: int, default: 3, min: 0, max: 3, doc: "3 is causal, and 0 is not."}
      return_value:
        type: bool
        default: true
        doc: |
          Without it `sparse_values` is empty and the indices ascend. That saves scoring for a token
          that sees at most `topk` entries.
    outputs:
      sparse_indices: {dtype: int32, shape: [B, S, 1, topk], doc: "The entries, best first, then -1."}
      sparse_values: {dtype: float32, shape: [B, S, 1, values], tolerance: 1.0e-5, doc: "Their scores, then -infinity. `values` is `topk` with `return_value`, and else 0."}
    signature: [q, k, w, topk, "*", cmp_ratio, mask_mode, positions, seqused_q, seqused_k, cmp_residual_k, cu_seqlens_q, cu_seqlens_k, return_value]
    data_type: q
    limits: {H: 65536, D: 65536, n: 2147483647}
    infer: ow_lightning_indexer_infer
    check: ow_lightning_indexer_check
    cost: {unit: float, operations: 2 * B * S * H * D * n}
    bench:
      params: [B, S, n, H, D]
      finite: true
      small: 2 37 45 7 20 topk=12 cmp_ratio=2
      case: B=2 S=283 n=S//cmp_ratio H=7 D=20 topk=6 cmp_ratio=4
      scenarios:
        decode: S=1 n=600 topk=64
        ragged: S=9 n=30 N=B seqused_q=auto seqused_k=auto cmp_residual_k=auto
        padded: positions=auto
      data:
        q: {normal: 1, rows: [0]}
        k: {normal: 1, rows: [0]}
        w: {normal: 0.5, rows: [0, 100], stays_float32: true}
      variants:
        - mask_mode=0
        - cmp_ratio=1
        - S=21 n=300 topk=70
        - B=1 S=70 n=40 cu_seqlens_q={0,1,30,30,70} cu_seqlens_k={0,20,27,30,40}
      timed: B=1 H=16 D=64 topk=64 S=128,512,2048
      cases:
        - 1 64 2048 64 128 topk=512 cmp_ratio=4
        - 1 64 2048 64 128 topk=512 cmp_ratio=4 q=bfloat16
        - 1 1 32768 64 128 topk=512 cmp_ratio=4 q=bfloat16
