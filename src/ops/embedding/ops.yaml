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
      weight: {dtype: [float32, bfloat16, float16], shape: [V, D], doc: A row for each id.}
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
      case: dims=2x21 V=30 D=70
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
