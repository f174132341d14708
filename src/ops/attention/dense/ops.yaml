doc: Softmax attention.

ops:
  attention:
    doc: |
      Softmax attention with grouped heads, over dense, packed or paged keys.

      Head h reads group h // (H / G). A sequence owns the keys leftpad_k <= j < seqused_k, and
      the others are never read. Its n queries are its last tokens: query i is at position
      p = seqused_k - n + i. (PyTorch's `is_causal` puts it at i.) It sees an owned key j if
      j <= p with `causal`, j > p - window, and `mask` allows it.

          x[j] = scale * q . k[j]        s[j] = softcap * tanh(x[j] / softcap) + bias[j]
          lse = log(exp(sink) + sum over the seen j of exp(s[j]))
          out = sum over the seen j of exp(s[j] - lse) * v[j]

      A query that sees nothing gives zeros, and its lse is the sink or -infinity.

      Each row of `q` is one of the N sequences, unless `cu_seqlens_q` cuts its only row into
      them. The keys of a sequence lie in one of three ways:

          k and v                 key j of sequence b
          [N, Sk, G, .]           [b, j]
          [1, T, G, .]            [0, cu_seqlens_k[b] + j]
          [blocks, size, G, .]    [block_table[b, j // size], j % size], so Sk = pages * size

      Any strides do, so a [B, H, S, D] tensor goes in transposed, and `v` may be a view of `k`.
      Sums are in float32. On bfloat16, a CPU with bfloat16 dot products may round the
      probabilities to it. An owned value that is not finite may reach queries that do not see it.
    inputs:
      q: {dtype: &floats [float32, bfloat16, float16], shape: [B, Sq, H, D], autocasts: true, sample: [-3, 3], doc: The queries.}
      k: {dtype: like q, shape: [Bk, Sk, G, D], autocasts: true, doc: The keys. G divides H.}
      v: {dtype: like q, shape: [Bk, Sk, G, Dv], autocasts: true, doc: The values.}
      sinks: {dtype: *floats, shape: [H], optional: true, doc: "A score without a value, neither scaled nor capped."}
      mask:
        dtype: uint8
        optional: true
        sample: [0, 2]
        doc: "[B or 1, H or 1, Sq, Sk]: 0 hides a key. View booleans as uint8. Not for packed sequences."
      bias:
        dtype: *floats
        shape: [Bb, Hb, Sq, keys]
        optional: true
        doc: "[B or 1, H or 1, Sq, Sk]: -infinity hides a key. Not for packed sequences."
      seqused_k: {dtype: &indices [int32, int64], shape: [N], optional: true, sample: [0, 1], doc: The end of each sequence's keys; by default all.}
      leftpad_k: {dtype: *indices, shape: [N], optional: true, sample: [0, 1], doc: Each sequence's first key; by default 0.}
      cu_seqlens_q: {dtype: *indices, shape: [edges], optional: true, doc: "Where each sequence of a packed `q` starts, then Sq."}
      cu_seqlens_k: {dtype: *indices, shape: [edges], optional: true, doc: "The same for packed `k` and `v`."}
      block_table:
        dtype: *indices
        shape: [N, pages]
        optional: true
        sample: [0, Bk]
        doc: The blocks of each sequence. Only pages with an owned key are read.
    attrs:
      causal: {type: bool, default: false, doc: Whether later keys are hidden.}
      scale: {type: float, none: 0, doc: The factor of the dot products; 0 is 1 / sqrt(D).}
      window: {type: int, none: 0, min: 0, doc: "How far back a query sees, itself included; 0 is no limit."}
      softcap: {type: float, none: 0, min: 0, max: 1.0e+30, doc: The bound of the scores; 0 is none.}
    outputs:
      out: {dtype: like q, shape: [B, Sq, H, Dv], tolerance: [1.0e-5, 2, 0.25], doc: The result.}
      lse: {dtype: float32, shape: [B, H, Sq], when: return_lse, sample: [3, 5], tolerance: [1.0e-5, 0, 1], doc: The log of each softmax's divisor.}
    signature: [q, k, v, "*", causal, scale, window, softcap, sinks, mask, bias, seqused_k, leftpad_k, cu_seqlens_q, cu_seqlens_k, block_table, return_lse]
    data_type: q
    limits: {D: 65536, Dv: 65536}
    infer: ow_attention_infer
    check: ow_attention_check
    cost: {unit: float, operations: 2 * B * Sq * H * Sk * (D + Dv)}
    bench:
      params: [B, Sq, Sk, H, G, D, Dv]
      finite: true
      small: 2 37 45 6 3 24 20 Bk=2 causal=true sinks=auto
      case: B=2 Sq=67 Sk=139 H=6 G=3 D=24 Dv=D Bk=B causal=true
      scenarios:
        decode: Sq=1 Sk=600
        sliding: window=16 sinks=auto
        padded: seqused_k=[B] leftpad_k=[B]
        paged: Sk=16 pages=9 Bk=B*pages+1 block_table=[B,pages] seqused_k=[B]
      data:
        q: {normal: 1, rows: [0]}
        k: {normal: 1, rows: [0]}
        v: {normal: 1}
        sinks: {uniform: [1, 7]}
        bias: {normal: 1, values: [-.inf, -10000]}
      variants:
        - Sk=Sq
        - Sk=30
        - Dv=40
        - G=H
        - scale=0.125
        - softcap=2
        - softcap=5 bias=[1,H,Sq,Sk] sinks=auto return_lse=true
        - causal=false window=100
        - causal=false mask=[B,1,Sq,Sk]
        - causal=false bias=[B,1,Sq,Sk]
        - causal=false seqused_k=[B]
        - B=1 Sq=70 Sk=275 cu_seqlens_q={0,1,30,30,70} cu_seqlens_k={0,140,169,175,275}
      timed: B=1 H=4 G=2 D=64 Sk=Sq Sq=128,256,512
      cases:
        - 1 1024 1024 32 8 128 128 Bk=1 q=bfloat16
        - 1 1024 1024 12 12 64 64 Bk=1
        - 1 1 8192 32 8 128 128 Bk=1 q=bfloat16
    backward:
      op: attention_grad
      doc: |
        The gradients of `attention`, from the `out` and `lse` that it gave.

        With P[j] = exp(s[j] - lse) and delta = out_grad . out - lse_grad for each query:

            ds[j] = P[j] * (out_grad . v[j] - delta)        dx[j] = ds[j] * (1 - tanh(x[j] / softcap)^2)

        Then q_grad sums scale * dx[j] * k[j], k_grad[j] sums scale * dx[j] * q, v_grad[j] sums
        P[j] * out_grad, bias_grad sums ds, and sinks_grad sums -exp(sink - lse) * delta. Keys that
        are not owned get zeros. Paged keys and values have no gradient.

        With a `bias`, a query whose finite lse lies beyond +-65536 must have an `out_grad` of zero,
        since float32 has lost its softmax's divisor. That happens if a large finite bias hides all
        its keys. A `q` or `out_grad` that is not finite may reach keys that its query does not see.
      inputs: [q, k, v, sinks, mask, bias, seqused_k, leftpad_k, cu_seqlens_q, cu_seqlens_k, block_table, out, lse, out_grad, lse_grad]
      optional: [lse_grad]
      attrs: [causal, scale, window, softcap]
      outputs: [q_grad, k_grad, v_grad, sinks_grad, bias_grad]
      tolerance: {q_grad: &rounded [2.0e-5, 3, 0.25], k_grad: *rounded, v_grad: *rounded, sinks_grad: [2.0e-5, 0, 1], bias_grad: [2.0e-5, 0, 1]}
      data_type: q
      infer: ow_attention_infer
      check: ow_attention_check
      checks_floats: true
      cost: {unit: float, operations: B * Sq * H * Sk * (6 * D + 4 * Dv)}
      bench:
        params: [B, Sq, Sk, H, G, D, Dv]
        finite: true
        small: 2 37 45 6 3 24 20 Bk=2 causal=true sinks=auto
        cases:
          - 1 512 512 32 8 128 128 Bk=1 q=bfloat16
