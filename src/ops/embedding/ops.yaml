doc: Tables of embeddings.

ops:
  embedding:
    doc: |
      Looks up rows of a table, with the arguments of `torch.nn.functional.embedding`.

          out[..., :] = scale * weight[input[...], :]

      The product is computed in float32. Gemma rounds its scale to the dtype of `weight` first; pass
      that value to get its bits.
    inputs:
      input: {dtype: [int64, int32], shape: [...], sample: [0, V], doc: "Ids in [0, V)."}
      weight: {dtype: [float32, bfloat16, float16], shape: [V, D], rows_used: input, doc: A row for each id.}
    attrs:
      padding_idx: {type: int, none: 2147483647, doc: A row that gets no gradient. A negative one counts from the end.}
      scale: {type: float, default: 1, doc: "Gemma's sqrt(D), or Granite's `embedding_multiplier`."}
    outputs:
      out: {dtype: like weight, shape: [..., D], doc: The rows.}
    signature: [input, weight, padding_idx, "*", scale]
    data_type: weight
    limits: {V: 2147483647}
    infer: ow_embedding_infer
    check: ow_embedding_check
    cost: {operations: numel(input) * D}
    bench:
      params: [..., V, D]
      small: 3x7 11 70
      case: dims=2x21 V=300 D=70
      data:
        weight: {normal: 1, values: [0, 1.0e-6, 1000]}
      variants: [padding_idx=0, padding_idx=3, padding_idx=-2, scale=11.3, input=int32, dims=301 V=5]
      timed: V=2048 D=1024 dims=16,256,2048
      cases:
        - 1 32000 4096 weight=bfloat16
        - 2048 32000 4096 weight=bfloat16
        - 2048 32000 2304 weight=bfloat16 scale=48
    backward:
      op: embedding_grad
      doc: |
        The gradient of `embedding`, as a dense table. A row sums the gradients of its tokens in
        float32, in their order, so it has the same bits at any thread count. Other rows are zeros.
      inputs: [input, weight, out_grad]
      shape_only: [weight]
      attrs: [padding_idx, scale]
      outputs: [weight_grad]
      tolerance: {weight_grad: [2.0e-5, 0, 1]}
      data_type: weight
      infer: ow_embedding_infer
      check: ow_embedding_check
      cost: {operations: 2 * numel(input) * D}
      bench:
        params: [..., V, D]
        small: 3x7 11 70
        cases:
          - 2048 32000 1024 weight=bfloat16

  group_embedding:
    doc: |
      Looks up rows of the low-bit matrix of `pack_groups`, which so serves a tied head too.

          out[..., :] = scale * w[ids[...], :]

      Each product that forms w is rounded to float32, and w to `out_dtype`. From there it is
      `embedding`. With all ids in order, it dequantizes the matrix.
    inputs:
      ids: {dtype: [int64, int32], shape: [...], sample: [0, V], doc: "Ids in [0, V)."}
      packed: {dtype: uint8, shape: [V, width], groups_of: embedding_dim, rows_used: ids, doc: The result of `pack_groups`.}
    attrs:
      embedding_dim: {type: int, min: 0, max: 2147483647, doc: The k of the matrix.}
      out_dtype: {type: dtype, choices: [float32, bfloat16, float16], default: float32, doc: The dtype of the result.}
      scale: {type: float, default: 1, doc: As for `embedding`.}
    outputs:
      out: {dtype: like out_dtype, shape: [..., embedding_dim], doc: The rows.}
    signature: [ids, packed, "*", embedding_dim, out_dtype, scale]
    data_type: out_dtype
    check: ow_group_embedding_check
    describe: ow_group_embedding_describe
    cost: {operations: numel(ids) * embedding_dim}
    bench:
      params: [..., V, embedding_dim]
      rows: ...
      small: 3x7 21 70
      case: dims=2x21 V=30 embedding_dim=150
      variants:
        - packed=u4-g32-bfloat16-zero
        - packed=u4-g128-float16-zero-order
        - packed=u4-g16-e4m3_scale-fp4-channel_scale
        - packed=u4-g64-table
        - packed=u8-g128-bfloat16
        - packed=u8-gk-zero
        - packed=e4m3-g128-float32
        - scale=11.3
        - ids=int32
      timed: V=2048 embedding_dim=1024 dims=16,256,2048
      cases:
        - 1 32000 4096 out_dtype=bfloat16 packed=u4-g32-bfloat16-zero
        - 2048 32000 4096 out_dtype=bfloat16 packed=u8-g128-bfloat16
