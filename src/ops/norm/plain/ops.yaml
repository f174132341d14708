doc: The norms of a transformer layer, with the residual additions around them.

ops:
  rmsnorm:
    doc: |
      An RMS norm over the last axis, with the residual addition before or after it.

          sum = input_scale * input + residual
          out = sum / sqrt(mean(sum^2) + eps) * (weight + weight_offset) + post_residual

      The arguments are those of `torch.nn.functional.rms_norm`, without `normalized_shape`. For a
      norm of each head, pass a view [..., heads, D].

      Both steps of `sum` are computed in float32 and rounded to the dtype of `input`, as separate
      ops would be. `out` is computed in float32 and rounded once. A row whose squares are too
      large or too small for float32 is normalised in float64.
    inputs:
      input: &input {dtype: &floats [float32, bfloat16, float16], shape: [..., D], doc: The rows.}
      weight: &weight {dtype: *floats, shape: [D], optional: true, doc: The gain; by default 1.}
      residual: &residual {dtype: like input, shape: like input, optional: true, doc: Added before the norm.}
      post_residual: &post_residual {dtype: like input, shape: like input, optional: true, doc: "Added after the norm, as in OLMo 2."}
    attrs:
      eps: {type: float, default: 1.0e-6, min: 0, doc: Added to the mean square.}
      input_scale: &input_scale {type: float, default: 1, doc: "Granite's `residual_multiplier`."}
      weight_offset: &weight_offset {type: float, default: 0, doc: Gemma has 1. It needs `weight`.}
    outputs: &outputs
      out: {dtype: like input, shape: like input, may_alias: input, tolerance: [2.0e-6, 0, 1], doc: The result.}
      sum: {dtype: like input, shape: like input, may_alias: residual, when: return_sum, doc: "What was normalised: the next residual."}
    signature: [input, weight, eps, "*", residual, post_residual, input_scale, weight_offset, return_sum]
    data_type: input
    shares: norm
    infer: ow_norm_infer
    cost: {operations: 4 * numel(input)}
    bench:
      params: [..., D]
      rows: ...
      small: 3x7 70 weight=auto residual=auto sum=auto
      case: dims=21 D=70 weight=auto
      data:
        input: &rows {normal: [0.25, 1], rows: [0.002, 0, 300, 0.0001]} # eps matters in small rows; large ones overflow as float16 squares
        weight: &gain {normal: [1, 0.5], values: [0, -1]}
        residual: &other_rows {normal: 1}
        post_residual: *other_rows
      variants: &variants
        - residual=auto return_sum=true
        - residual=auto return_sum=true input_scale=0.22
        - residual=auto post_residual=auto eps=0.5
        - weight_offset=1
        - eps=0.01
        - dims=2x7x3
        - dims=5 D=4100
      timed: &timed D=2048 dims=16,128,1024
      cases:
        - 1 4096 input=bfloat16 weight=bfloat16 residual=auto sum=auto
        - 1x32 128 input=bfloat16 weight=bfloat16
        - 2048 4096 input=bfloat16 weight=bfloat16 residual=auto sum=auto
        - 2048 4096 weight=auto
    backward:
      op: rmsnorm_grad
      doc: The gradients of `rmsnorm`.
      inputs: [input, weight, residual, post_residual, out_grad, sum_grad]
      shape_only: [post_residual]
      optional: [sum_grad]
      attrs: [eps, input_scale, weight_offset]
      outputs: [input_grad, weight_grad, residual_grad, post_residual_grad]
      tolerance: {input_grad: &cancels [2.0e-5, 0, 1], weight_grad: *cancels, residual_grad: *cancels}
      data_type: input
      shares: norm
      infer: ow_norm_infer
      cost: {operations: 11 * numel(input)}
      bench:
        params: [..., D]
        small: 3x7 70 weight=auto residual=auto sum_grad=auto
        cases:
          - 2048 4096 input=bfloat16 weight=bfloat16

  layer_norm:
    doc: |
      A layer norm over the last axis, with the residual addition before or after it.

          sum = input_scale * input + residual
          n = (sum - mean(sum)) / sqrt(variance(sum) + eps)
          out = n * (weight + weight_offset) + bias + post_residual

      The arguments are those of `torch.nn.functional.layer_norm`, without `normalized_shape`. It
      rounds as `rmsnorm` does, and loses no digits to a mean that is large beside the variance.
    inputs:
      input: *input
      weight: *weight
      bias: {dtype: *floats, shape: [D], optional: true, doc: Added after the gain.}
      residual: *residual
      post_residual: *post_residual
    attrs:
      eps: {type: float, default: 1.0e-5, min: 0, doc: Added to the variance.}
      input_scale: *input_scale
      weight_offset: *weight_offset
    outputs: *outputs
    signature: [input, weight, bias, eps, "*", residual, post_residual, input_scale, weight_offset, return_sum]
    data_type: input
    shares: norm
    infer: ow_norm_infer
    cost: {operations: 7 * numel(input)}
    bench:
      params: [..., D]
      rows: ...
      small: 3x7 70 weight=auto bias=auto residual=auto sum=auto
      case: dims=21 D=70 weight=auto bias=auto
      data:
        input: *rows
        weight: *gain
        bias: {normal: 0.5}
        residual: *other_rows
        post_residual: *other_rows
      variants: *variants
      timed: *timed
      cases:
        - 1 768 weight=auto bias=auto residual=auto sum=auto
        - 8192 768 weight=auto bias=auto
    backward:
      op: layer_norm_grad
      doc: The gradients of `layer_norm`.
      inputs: [input, weight, bias, residual, post_residual, out_grad, sum_grad]
      shape_only: [bias, post_residual]
      optional: [sum_grad]
      attrs: [eps, input_scale, weight_offset]
      outputs: [input_grad, weight_grad, bias_grad, residual_grad, post_residual_grad]
      tolerance: {input_grad: *cancels, weight_grad: *cancels, bias_grad: *cancels, residual_grad: *cancels}
      data_type: input
      shares: norm
      infer: ow_norm_infer
      cost: {operations: 15 * numel(input)}
      bench:
        params: [..., D]
        small: 3x7 70 weight=auto bias=auto residual=auto sum_grad=auto
        cases:
          - 8192 768 weight=auto bias=auto
