ops:
  sparse_flash_mla:
    doc: |
      DeepSeek-V4's attention: one softmax over a window of recent keys and some compressed entries.

      All heads share the keys, and a key is its own value. For the keys k[j] that a query takes:

          s[j] = softmax_scale * q . k[j]        softmax_lse = log(exp(sink) + sum of exp(s[j]))
          out = sum of exp(s[j] - softmax_lse) * k[j]

      A sequence owns the rows leftpad_ori_kv <= j < seqused_ori_kv of `ori_kv`, and the first
      seqused_cmp_kv of `cmp_kv`. Its queries are its last tokens: query i is at
      p = seqused_ori_kv - Sq + i. Of the owned rows it takes, by the first rule that applies:

          from ori_kv    those in ori_sparse_indices
                         p - ori_win_left <= j <= p + ori_win_right
          from cmp_kv    those in cmp_sparse_indices, or in its first cmp_topk_length columns
                         the first cmp_topk_length
                         the first (L - Sq + i + 1) // cmp_ratio, which are complete at its token

      L is the sequence's length: the number of its rows in `ori_kv`. If that holds only the recent
      ones, give `cmp_residual_kv`; then L = seqused_cmp_kv * cmp_ratio + cmp_residual_kv.

      An index is an owned row, or -1 to be skipped. One that is repeated counts each time. Their
      order changes no bit. No other row is read, and a query without keys gives zeros. Sums are in
      float32; on bfloat16, a CPU with bfloat16 dot products may round the probabilities to it.

      The names and layouts are those of CANN's op with BSND, and the defaults are DeepSeek-V4's.
    inputs:
      q: {dtype: &floats [float32, bfloat16, float16], shape: [B, Sq, H, D], autocasts: true, sample: [-3, 3], doc: The queries.}
      ori_kv: {dtype: like q, shape: [B, Sk, 1, D], autocasts: true, doc: A key for each token.}
      cmp_kv: {dtype: like q, shape: [B, n, 1, D], optional: true, autocasts: true, doc: The compressed entries.}
      cmp_sparse_indices:
        dtype: &indices [int32, int64]
        shape: [B, Sq, 1, topk]
        optional: true
        sample: [-1, n]
        doc: "Each query's entries, as `lightning_indexer` gives them."
      sinks: {dtype: *floats, shape: [H], optional: true, doc: "A score without a value, which is not scaled."}
      seqused_ori_kv: {dtype: *indices, shape: [B], optional: true, sample: [0, Sk], doc: The end of each sequence's keys; by default all.}
      leftpad_ori_kv: {dtype: *indices, shape: [B], optional: true, sample: [0, 1], doc: Each sequence's first key; by default 0.}
      seqused_cmp_kv: {dtype: *indices, shape: [B], optional: true, sample: [0, n], doc: The number of each sequence's entries; by default all.}
      cmp_residual_kv: {dtype: *indices, shape: [B], optional: true, sample: [0, cmp_ratio], doc: "The tokens after a sequence's last entry, below `cmp_ratio`."}
      cmp_topk_length: {dtype: *indices, shape: [B, Sq, 1], optional: true, sample: [0, n], doc: The most entries that each query takes.}
      ori_sparse_indices:
        dtype: *indices
        shape: [B, Sq, 1, ori_topk]
        optional: true
        sample: [-1, Sk]
        doc: "Each query's keys, for a window with holes."
    attrs:
      softmax_scale: {type: float, none: 0, min: 0, max: 1.0e+30, doc: The factor of the dot products; 0 is 1 / sqrt(D).}
      cmp_ratio: {type: int, default: 1, min: 1, max: 16777216, doc: The tokens of an entry.}
      ori_win_left: {type: int, default: 127, min: -1, doc: How many earlier keys a query sees; -1 is all.}
      ori_win_right: {type: int, default: 0, min: -1, doc: The same for later keys.}
    outputs:
      out: {dtype: like q, shape: like q, tolerance: [1.0e-5, 2, 0.25], doc: The result.}
      softmax_lse: {dtype: float32, shape: [B, 1, Sq, H], sample: [3, 5], tolerance: [1.0e-5, 0, 1], doc: "The log of each softmax's divisor, with the sink."}
    signature: [q, ori_kv, "*", cmp_kv, cmp_sparse_indices, sinks, softmax_scale, cmp_ratio, ori_win_left, ori_win_right, seqused_ori_kv, leftpad_ori_kv, seqused_cmp_kv, cmp_residual_kv, cmp_topk_length, ori_sparse_indices]
    data_type: q
    limits: {D: 65536}
    infer: ow_sparse_flash_mla_infer
    check: ow_sparse_flash_mla_check
    cost: {unit: float, operations: 4 * numel(q) * (ori_win_left + 1 + topk)}
    bench:
      params: [B, Sq, Sk, H, D]
      finite: true
      small: 2 21 45 6 24 n=11 topk=5 cmp_kv=auto cmp_sparse_indices=auto cmp_ratio=4 ori_win_left=15 sinks=auto
      case: B=2 Sq=94 Sk=95 H=6 D=24 cmp_ratio=4 n=Sk//cmp_ratio topk=5 cmp_kv=auto cmp_sparse_indices=auto ori_win_left=69 sinks=auto
      scenarios:
        decode: Sq=1 Sk=600 topk=64 ori_win_left=127
        hca: cmp_sparse_indices=none
        sliding: cmp_kv=none cmp_sparse_indices=none
      data:
        q: {normal: 1, rows: [0]}
        ori_kv: {normal: 1, rows: [0]}
        cmp_kv: {normal: 1}
        sinks: {uniform: [1, 6], stays_float32: true}
      variants:
        - softmax_scale=0.125
        - ori_win_left=-1
        - ori_win_left=3 ori_win_right=2
        - Sq=9 Sk=1200 topk=270
        - ori_sparse_indices=[B,Sq,1,30]
        - B=2 Sk=99 seqused_ori_kv={99,60} leftpad_ori_kv={7,20} seqused_cmp_kv={23,10}
        - n=40 cmp_sparse_indices=none cmp_residual_kv=auto
        - cmp_sparse_indices=none cmp_topk_length=auto
      timed: B=1 H=16 D=128 topk=64 ori_win_left=127 Sk=512 Sq=16,64,256
      cases:
        - 1 32 159 64 512 n=2048 topk=512 cmp_kv=auto cmp_sparse_indices=auto sinks=auto q=bfloat16
        - 1 1 128 64 512 n=2048 topk=512 cmp_kv=auto cmp_sparse_indices=auto sinks=auto q=bfloat16
        - 1 128 255 64 512 sinks=auto
    backward:
      op: sparse_flash_mla_grad
      doc: |
        The gradients of `sparse_flash_mla`, from the `out` and `softmax_lse` that it gave.

        With P[j] = exp(s[j] - softmax_lse) and delta = out_grad . out - softmax_lse_grad for each
        head of a query:

            dx[j] = softmax_scale * P[j] * (out_grad . k[j] - delta)

        Then q_grad sums dx[j] * k[j], the gradient of a key sums dx[j] * q + P[j] * out_grad over all
        that took it, and sinks_grad sums -exp(sink - softmax_lse) * delta. Other keys get zeros.
      inputs: [q, ori_kv, cmp_kv, cmp_sparse_indices, sinks, seqused_ori_kv, leftpad_ori_kv, seqused_cmp_kv, cmp_residual_kv, cmp_topk_length, ori_sparse_indices, out, softmax_lse, out_grad, softmax_lse_grad]
      optional: [softmax_lse_grad]
      attrs: [softmax_scale, cmp_ratio, ori_win_left, ori_win_right]
      outputs: [q_grad, ori_kv_grad, cmp_kv_grad, sinks_grad]
      tolerance: {q_grad: &rounded [2.0e-5, 3, 0.25], ori_kv_grad: *rounded, cmp_kv_grad: *rounded, sinks_grad: [2.0e-5, 0, 1]}
      data_type: q
      infer: ow_sparse_flash_mla_infer
      check: ow_sparse_flash_mla_check
      cost: {unit: float, operations: 10 * numel(q) * (ori_win_left + 1 + topk)}
      bench:
        params: [B, Sq, Sk, H, D]
        finite: true
        small: 2 21 45 6 24 n=11 topk=5 cmp_kv=auto cmp_sparse_indices=auto cmp_ratio=4 ori_win_left=15 sinks=auto
        cases:
          - 1 16 143 64 512 n=2048 topk=512 cmp_kv=auto cmp_sparse_indices=auto sinks=auto q=bfloat16
