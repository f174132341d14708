doc: Activation functions.

ops:
  prelu:
    doc: |
      The parametric rectifier: out = x where x > 0, and a * x elsewhere.

      `mode` says which slope a of `alpha` an element has:

          all       one for all; alpha has one element, in any shape
          channel   one per channel; alpha has that many elements, in any shape
          element   one per position, shared along axis 0; alpha is [1] + x.shape[1:]

      The branch is selected, not blended, so infinities pass through and NaN stays where it is.
    inputs:
      x: {dtype: [float32, float64, bfloat16, float16], shape: [...], autocasts: true, doc: The input.}
      alpha: {dtype: like x, autocasts: true, doc: The slopes.}
    attrs:
      data_format:
        type: string
        choices: [NCHW, NC, NCL, NCDHW, NHWC, NLC, NDHWC]
        default: NCHW
        doc: In `channel` mode, those that start with NC mean axis 1 and the others the last axis.
      mode: {type: string, choices: [all, channel, element], default: all, doc: How slopes are shared.}
    outputs:
      out: {dtype: like x, shape: like x, may_alias: x, keeps_layout: true, doc: The result.}
    data_type: x
    devices: [cpu, cuda]
    infer: ow_prelu_infer
    cost: {operations: numel(x)}
    legacy:
      inputs: {x: X, alpha: Alpha}
      outputs: {out: Out}
      ignored: [use_mkldnn, mkldnn_data_type, is_test]
    bench:
      params: [...]
      small: 4x16x14x14 alpha=[16] mode=channel
      case: dims=3x10x13x15
      data:
        x: {normal: 1, values: [0, -0.0, 1.0e-6, 1000]}
        alpha: {normal: [0.25, 0.5], values: [-0.5, 0, 1]}
      variants:
        - mode=channel data_format=NHWC
        - mode=channel dims=3x10x10x10
        - mode=channel dims=3x10x10x10 data_format=NHWC
        - mode=channel dims=37x70 data_format=NC
        - mode=channel dims=3x35x70 data_format=NLC
        - mode=channel dims=2x5x3x4x7 data_format=NCDHW
        - mode=element dims=37x70
      timed: mode=channel dims=1x64x28x28,8x64x28x28,8x64x56x56
      cases:
        - 8x64x56x56 alpha=[64] mode=channel
        - 8x56x56x64 alpha=[64] mode=channel data_format=NHWC
        - 8x64x56x56 alpha=[64] mode=channel x=bfloat16
        - 16x64x112x112 alpha=[64] mode=channel
    backward:
      op: prelu_grad
      doc: |
        The gradients of `prelu`, both from one pass.

        Where x > 0, x_grad = out_grad and the slope gets nothing. Elsewhere x_grad = a * out_grad,
        and the slope gets x * out_grad. Those terms are summed in float64, in an order that does
        not depend on the thread count. An empty `x` gives an `alpha_grad` of zeros.
      inputs: [x, alpha, out_grad]
      attrs: [data_format, mode]
      outputs: [x_grad, alpha_grad]
      may_alias: {x_grad: out_grad}
      tolerance: {alpha_grad: 1.0e-10}
      data_type: x
      devices: [cpu, cuda]
      infer: ow_prelu_grad_infer
      cost: {operations: 3 * numel(x)}
      bench:
        params: [...]
        small: 4x16x14x14 alpha=[16] mode=channel
        cases:
          - 8x64x56x56 alpha=[64] mode=channel
          - 8x56x56x64 alpha=[64] mode=channel data_format=NHWC
