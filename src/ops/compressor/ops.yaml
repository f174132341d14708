doc: The KV compressor of DeepSeek-V4, and the epilogue that the model puts after it.

ops:
  compressor:
    doc: |
      Pools every `cmp_ratio` consecutive tokens into one vector, by a softmax for each channel.

      With r = cmp_ratio, c = coff and D = C / c, the token at position t gives two vectors of C:

          V[t] = wkv . x[t]        Z[t] = wgate . x[t] + ape[t mod r]

      Window w holds positions w*r to w*r + r - 1. It has N = c*r slots: slot j*c + h takes
      columns h*D to h*D + D - 1 of position (w - (c-1) + h)*r + j. So with c = 2, a token's first
      D columns serve the next window and its last D its own. Slots before position 0 are empty.

          cmp_kv[w, d] = sum over the slots of softmax(Z)[d] * V[d]

      `x` is [B, S, H], or [T, H] with `cu_seqlens`. A call emits the windows whose last token it
      holds: (p + n) // r - p // r rows for a sequence with start_pos p and n tokens. Earlier
      tokens of those windows come from `state_cache`. Results have the leading axes
      [B, ceil(S / r)], or [min(T, T // r + B)] with the rows of all sequences following each
      other. Rows that are not emitted are zero. All arithmetic is in float32.

      A cache row holds V[t], then Z[t]. Position t is in row t mod block_size of a block:

          cache_mode  state_block_table       new tokens that are stored
          1, paged    [B, M]: t // block_size all, but for those in block 0
          2, ring     [B]                     those that a later window needs
          3, ring     [B]                     the last block_size

      In mode 1, block 0 marks a page that is not allocated, so real blocks are numbered from 1. A
      call that needs an earlier token from such a page is refused.

      A ring needs block_size >= N - 1. To go back by k tokens, as after rejected drafts, use mode 1,
      or mode 3 with block_size >= N - 1 + k. A block that a call writes may not be written as
      a second page too, nor be read by another sequence. The cache needs no initial value.
    inputs:
      x: {dtype: [bfloat16, float16, float32], autocasts: true, doc: "[B, S, H] or [T, H]."}
      wkv: {dtype: like x, shape: [C, H], autocasts: true, sample: [-0.1, 0.1], doc: The value projection.}
      wgate: {dtype: like x, shape: [C, H], autocasts: true, sample: [-0.1, 0.1], doc: The gate projection.}
      state_cache:
        dtype: float32
        shape: [blocks, block_size, row_size]
        optional: true
        in_place: true
        tolerance: 2.0e-5
        doc: row_size is 2C. Without a cache, no emitted window may reach before `start_pos`.
      ape: {dtype: float32, shape: [cmp_ratio, C], optional: true, doc: The gate's position bias.}
      state_block_table:
        dtype: &indices [int32, int64]
        optional: true
        sample: counting
        doc: The blocks of each sequence, all in [0, blocks). A cache needs it; without one it is ignored.
      cu_seqlens:
        dtype: *indices
        shape: [edges]
        optional: true
        doc: Where each sequence of a packed `x` starts, then T.
      seqused:
        dtype: *indices
        shape: [B]
        optional: true
        sample: [0, 1]
        doc: The tokens of each sequence that are not padding; by default all.
      start_pos:
        dtype: *indices
        shape: [B]
        optional: true
        sample: [0, 1]
        doc: The position of each sequence's first token; by default 0.
    attrs:
      cmp_ratio: {type: int, default: 4, min: 1, max: 1048576, doc: Tokens in a window.}
      coff: {type: int, default: 1, min: 1, max: 2, doc: "1: disjoint windows; 2: each also sees the one before."}
      cache_mode: {type: int, default: 1, min: 1, max: 3, doc: How the cache is addressed.}
    outputs:
      cmp_kv: {dtype: like x, tolerance: 5.0e-5, doc: "[rows..., D]."}
      softmax_score: {dtype: float32, intermediate: true, tolerance: 5.0e-5, doc: "[rows..., N, D]: each slot's weight."}
      kv: {dtype: float32, intermediate: true, tolerance: 2.0e-5, doc: "[rows..., N, D]: each slot's V."}
    signature: [x, wkv, wgate, state_cache, ape, cmp_ratio, "*", state_block_table, cu_seqlens, seqused, start_pos, coff, cache_mode]
    devices: [cpu, cuda]
    data_type: x
    infer: ow_compressor_infer
    check: ow_compressor_check
    cost: {unit: float, operations: 4 * numel(x) * C}
    legacy:
      op: Compressor
      inputs: {state_cache: stateCache, state_block_table: stateBlockTable, cu_seqlens: cuSeqlens, start_pos: startPos}
      attrs: {cmp_ratio: cmpRatio, cache_mode: cacheMode}
      outputs: {cmp_kv: cmpKv, softmax_score: softmaxScore}
      ignored: [stateCacheStrideDim0, gradEnabled]
    bench:
      params: [C, H]
      small: 64 128 x=[2,50,128] coff=2
      case: B=2 S=50 H=128 D=32 C=coff*D x=[B,S,H] ape=auto
      scenarios:
        C4A: B=1 S=2048 H=4096 D=512 coff=2 cmp_ratio=4
        C4Li: B=1 S=2048 H=4096 D=128 coff=2 cmp_ratio=4
        C128A: B=1 S=2048 H=4096 D=512 coff=1 cmp_ratio=128
        paged: start_pos=[B] block_size=16 pages=(S+256)//block_size+1 state_cache=[B*pages+1,block_size,2*C] state_block_table=[B,pages]
        decode: B=4 S=1 start_pos=[B] cache_mode=2 block_size=coff*cmp_ratio state_cache=[B+1,block_size,2*C] state_block_table=[B]
      data:
        x: {normal: 1, rows: [0]}
        wkv: {normal: 1, fan_in: 1}
        wgate: {normal: 1, fan_in: 1}
        state_cache: {normal: 1}
        ape: {normal: 1, values: [-100]}
      variants:
        - coff=2
        - S=300 cmp_ratio=128
        - cmp_ratio=3 coff=2
        - B=2 S=50 coff=2 seqused={50,9}
        - coff=2 x=[50,H] cu_seqlens={0,7,7,9,50}
        - coff=2 start_pos=[B] state_cache=[B*24+1,16,2*C] state_block_table=[B,24]
        - coff=2 start_pos=[B] cache_mode=2 state_cache=[B+1,8,2*C] state_block_table=[B]
        - coff=2 start_pos=[B] cache_mode=3 state_cache=[B+1,11,2*C] state_block_table=[B]
      timed: B=1 H=1024 D=128 coff=2 S=64,256,1024
      cases:
        - 1024 4096 x=[1,512,4096] coff=2 ape=auto
        - 256 4096 x=[1,1024,4096] coff=2 ape=auto
        - 512 4096 x=[1,512,4096] cmp_ratio=128 ape=auto
        - 1024 4096 x=[1,1,4096] coff=2 cache_mode=2 state_cache=[2,8,2048] state_block_table={1} start_pos={7}
        - 256 4096 x=[1,1,4096] coff=2 cache_mode=2 state_cache=[2,8,512] state_block_table={1} start_pos={7}
    backward:
      op: compressor_grad
      doc: |
        The gradients of `compressor`, from the P = softmax_score and K = kv that it saved.

        For each slot of each emitted row, with g = d_cmp_kv:

            dV = g * P        dZ = g * P * (K - sum over the slots of P * K)

        Then d_x = dV . wkv + dZ . wgate, d_wkv = dV^T . x, d_wgate = dZ^T . x, and d_ape sums dZ by
        position. dV and dZ are rounded to the dtype of `x` before the products; d_ape is summed
        from the unrounded values, in float64.

        Slots that came from the cache get no gradient, so calls that continue a sequence give
        truncated backpropagation. Padding and a trailing incomplete window get a d_x of zero, and
        their `x` is not read.
      inputs: [x, wkv, wgate, cu_seqlens, seqused, start_pos, softmax_score, kv, d_cmp_kv]
      attrs: [cmp_ratio, coff]
      outputs: [d_x, d_wkv, d_wgate, d_ape]
      legacy:
        op: CompressorGrad
        inputs: {d_cmp_kv: dCmpKv}
        outputs: {d_x: dX, d_wkv: dWkv, d_wgate: dWgate, d_ape: dApe}
      gradient_names: {x: d_x, wkv: d_wkv, wgate: d_wgate, ape: d_ape, cmp_kv: d_cmp_kv}
      tolerance: {d_x: [2.0e-5, 3], d_wkv: [2.0e-5, 3], d_wgate: [2.0e-5, 3], d_ape: 2.0e-5}
      signature: [x, wkv, wgate, d_cmp_kv, softmax_score, kv, "*", cu_seqlens, seqused, start_pos, cmp_ratio, coff]
      devices: [cpu, cuda]
      data_type: x
      infer: ow_compressor_grad_infer
      check: ow_compressor_grad_check
      cost: {unit: float, operations: 8 * numel(x) * C}
      bench:
        params: [C, H]
        small: 64 128 x=[2,50,128] coff=2 d_cmp_kv=[2,13,32] softmax_score=[2,13,8,32] kv=[2,13,8,32]
        cases:
          - 256 4096 x=[1,1024,4096] coff=2 d_cmp_kv=[1,256,128] softmax_score=[1,256,8,128] kv=[1,256,8,128]
