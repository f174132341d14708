ops:
  bwd_dadt_cumsum_fused:
    doc: |
      The gradient of log-decays a from those of exp(dA_cs) and exp(dA_cs_rev); see `dacs_segsum`.

      Each sequence is cut into chunks of `chunk_size` tokens, of which the last may be short. For
      t in the chunk [s, e):

          ddt_out[t] = sum over i in [t, e) of ddA_cs[i] * exp(dA_cs[i])
                     + sum over j in [s, t) of ddA_cs_rev[j] * exp(dA_cs_rev[j])

      There is no scale and no clamp, and `ddt_out` is never read. The sums are float32, with
      subnormal results flushed to zero.
    inputs:
      ddA_cs: &ddA_cs {dtype: &floats [float32, bfloat16, float16], shape: [b, H, S], doc: The gradient of exp(dA_cs).}
      ddA_cs_rev: &ddA_cs_rev {dtype: *floats, shape: like ddA_cs, doc: The gradient of exp(dA_cs_rev).}
      dA_cs: &dA_cs {dtype: *floats, shape: like ddA_cs, doc: The sums of a up to each token.}
      dA_cs_rev: &dA_cs_rev {dtype: *floats, shape: like ddA_cs, doc: The sums of a after each token.}
      cu_seqlens: &edges
        dtype: [int32, int64]
        shape: [edges]
        optional: true
        doc: Where each sequence of every row starts, then S.
    attrs:
      chunk_size: &chunk {type: int, default: 64, min: 1, doc: Tokens in a chunk.}
      out_dtype: {type: dtype, choices: *floats, default: float32, doc: That of the result.}
    outputs:
      ddt_out: {dtype: like out_dtype, shape: like ddA_cs, keyword: ddt_out, tolerance: [2.0e-6, 0, 1], doc: The gradient of a.}
    signature: [ddA_cs, ddA_cs_rev, dA_cs, dA_cs_rev, ddt_out, chunk_size, cu_seqlens, "*", out_dtype]
    data_type: ddA_cs
    flushes: results # strong decay makes gradient * exp(sum) subnormal
    devices: [cpu, cuda]
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 7 * b * H * S}
    bench:
      params: [b, H, S, chunk_size]
      rows: b
      case: b=2 H=3 S=200
      data:
        ddA_cs: &gradients {normal: 1, values: [0]}
        ddA_cs_rev: *gradients
        dA_cs: &sums {uniform: [-1, 0.05], scales: [1, 0.1, 10], values: [0, -100, 1], stays_float32: true}
        dA_cs_rev: *sums
      variants: &chunkings [&packed "S=150 cu_seqlens={0,1,70,70,150}", chunk_size=16, chunk_size=24, S=600 chunk_size=256]
      timed: &timed b=4 H=16 S=128,1024,8192
      cases:
        - 16 32 2048 16
        - 16 32 2048 64

  dacs_segsum:
    doc: |
      The sums of log-decays within each chunk.

      With i and j counted from the start of a chunk, and `da` taken as 0 past its end:

          dA_cs[i] = min(0, sum over t <= i of da[t])
          dA_cs_rev[j] = min(0, sum over t > j of da[t])
          segsum[i,j] = min(0, sum over j < t <= i of da[t]), and 0 for j >= i

      `segsum` has a slot for each of the ceil(S / L) chunks, with L = chunk_size. For n packed
      sequences it has S // L + n slots: chunk m of sequence i is in slot cu_seqlens[i] // L + i + m,
      and slots without a chunk are zero.
    inputs:
      da: {dtype: *floats, shape: [b, H, S], sample: [-1, 0.2], doc: The log-decays.}
      cu_seqlens: *edges
    attrs:
      chunk_size: *chunk
    outputs:
      dA_cs: {dtype: float32, shape: like da, tolerance: [2.0e-6, 0, 1], doc: The sums up to each token.}
      dA_cs_rev: {dtype: float32, shape: like da, tolerance: [2.0e-6, 0, 1], doc: The sums after each token.}
      segsum: {dtype: float32, shape: [b, H, slots, chunk_size, chunk_size], tolerance: [2.0e-6, 0, 1], doc: The sums between tokens.}
    signature: [da, chunk_size, cu_seqlens]
    data_type: da
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: b * H * S * (2 + chunk_size / 2)}
    bench:
      params: [b, H, S, chunk_size]
      rows: b
      case: b=2 H=3 S=150
      data:
        da: {uniform: [-1, 0], scales: [1, 0.05, 2], values: [1, 0, -30]}
      variants: *chunkings
      timed: &timed_pairs b=2 H=4 S=64,256,1024
      cases:
        - 8 16 2048 16

  bwd_segsum_dadt:
    doc: |
      Adds the gradient of log-decays a from that of exp(segsum); see `dacs_segsum`.

      For t counted from the start of a chunk of L tokens:

          out[t] = ddt_out[t] + sum over i in [t, L) and j < t of dSSdA[j,i] * exp(segsum[i,j])

      So in a short chunk the padding of `dSSdA` counts, and should be zero. Subnormal results
      are flushed to zero.
    inputs:
      dSSdA: {dtype: *floats, shape: [b, H, slots, L, L], doc: "The gradient of exp(segsum), transposed."}
      segsum: &segsum {dtype: *floats, shape: like dSSdA, doc: The sums of a between tokens.}
      ddt_out: {dtype: *floats, shape: [b, H, S], doc: The gradient so far.}
      cu_seqlens: *edges
    outputs:
      out: {dtype: like ddt_out, shape: like ddt_out, updates: ddt_out, tolerance: [2.0e-6, 0, 1], doc: The sum.}
    data_type: dSSdA
    flushes: results # strong decay makes gradient * exp(sum) subnormal
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 2 * numel(dSSdA)}
    bench:
      params: [b, H, S, slots, L]
      rows: b
      small: 2 3 37 3 16
      case: b=2 H=3 S=100 L=16 slots=(S+L-1)//L
      data: {dSSdA: *gradients, segsum: *sums, ddt_out: {normal: 1, stays_float32: true}}
      variants: ["S=150 cu_seqlens={0,1,70,70,150} slots=S//L+4", L=24]
      timed: *timed_pairs
      cases:
        - 8 16 2048 128 16

  bwd_dadt_fused:
    doc: "`bwd_dadt_cumsum_fused` and then `bwd_segsum_dadt`, in one pass."
    inputs:
      dSSdA: {dtype: *floats, shape: [b, H, slots, chunk_size, chunk_size], doc: "The gradient of exp(segsum), transposed."}
      segsum: *segsum
      ddA_cs: *ddA_cs
      ddA_cs_rev: *ddA_cs_rev
      dA_cs: *dA_cs
      dA_cs_rev: *dA_cs_rev
      cu_seqlens: *edges
    attrs:
      chunk_size: *chunk
    outputs:
      ddt_out: {dtype: float32, shape: like ddA_cs, tolerance: [2.0e-6, 0, 1], doc: The gradient of the log-decays.}
    signature: [dSSdA, segsum, ddA_cs, ddA_cs_rev, dA_cs, dA_cs_rev, chunk_size, cu_seqlens]
    data_type: dSSdA
    flushes: results # strong decay makes gradient * exp(sum) subnormal
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 7 * b * H * S + 2 * numel(dSSdA)}
    bench:
      params: [b, H, S, slots, chunk_size]
      rows: b
      small: 2 3 37 3 16
      case: b=2 H=3 S=230 slots=(S+chunk_size-1)//chunk_size
      data: {dSSdA: {normal: 0.2}, segsum: *sums, ddA_cs: *gradients, ddA_cs_rev: *gradients, dA_cs: *sums, dA_cs_rev: *sums}
      variants: ["S=150 cu_seqlens={0,1,70,70,150} slots=S//chunk_size+4", chunk_size=16, chunk_size=24]
      timed: *timed_pairs
      cases:
        - 8 16 2048 128 16

  bwd_dtrap_ddt:
    doc: |
      The gradients of Mamba-3's trapezoid weights.

      With lambda = sigmoid(trap), a token weighs gamma[t] = lambda[t] * dt[t] in its own output and
      factor[t] = gamma[t] + (1 - lambda[t+1]) * dt[t+1] in later ones. With
      g = dfactor[t] + dgamma_diag[t], and p = dfactor[t-1] or 0 at the start of a sequence:

          ddt[t] = lambda * g + (1 - lambda) * p      dtrap[t] = dt * (g - p) * lambda * (1 - lambda)
    inputs:
      trap: {dtype: *floats, shape: [b, H, S], doc: The weights before the sigmoid.}
      dt: {dtype: *floats, shape: like trap, doc: The step sizes.}
      dfactor: {dtype: *floats, shape: like trap, doc: The gradient of factor.}
      dgamma_diag: {dtype: *floats, shape: like trap, doc: The gradient of gamma.}
      cu_seqlens: *edges
    outputs:
      ddt: {dtype: like dt, shape: like trap, tolerance: [2.0e-6, 0, 0.1], doc: The gradient of `dt`.}
      dtrap: {dtype: like trap, shape: like trap, tolerance: [2.0e-6, 0, 0.1], doc: The gradient of `trap`.}
    data_type: trap
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 12 * b * H * S}
    bench:
      params: [b, H, S]
      rows: b
      case: b=2 H=3 S=300
      data:
        trap: {normal: 2, values: [100, -100, 0]}
        dt: {uniform: [0, 1], scales: [1, 0.1, 1], values: [0], stays_float32: true}
        dfactor: {normal: 1, stays_float32: true}
        dgamma_diag: {normal: 1, stays_float32: true}
      variants: [*packed]
      timed: *timed
      cases:
        - 16 32 2048
