family: mamba

ops:
  rmsnorm_gated:
    doc: |
      An RMS norm over groups of channels, with a gate before or after it.

          n(u) = u / sqrt(mean(u^2) + eps) * weight + bias
          out = n(x) * act(z) with norm_before_gate, else n(x * act(z))

      The mean runs over each block of `group_size` channels. The arithmetic is float32, or
      float64 for a block whose squares are too large or too small for that.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [..., D], doc: The rows.}
      weight: {dtype: *floats, shape: [D], doc: The gain.}
      bias: {dtype: *floats, shape: [D], optional: true, doc: Added after the gain.}
      z: {dtype: *floats, shape: like x, optional: true, doc: The gate.}
    attrs:
      eps: {type: float, default: 1.0e-6, min: 0, doc: Added to the mean square.}
      group_size: {type: int, none: 0, min: 0, doc: A divisor of D; 0 is all of D.}
      norm_before_gate: {type: bool, default: true, doc: Which comes first.}
      activation: {type: string, choices: [silu, sigmoid], enum: gate, default: silu, since: 2, doc: The function `act`.}
    outputs:
      out: {dtype: like x, shape: like x, may_alias: x, tolerance: [2.0e-6, 0, 0.1], doc: The result.}
    data_type: x
    shares: gated_norm
    infer: ow_gated_norm_infer
    cost: {operations: 9 * numel(x)}
    bench:
      params: [..., D]
      rows: ...
      small: 3x7 70 z=auto group_size=35
      case: dims=21 D=70 z=auto group_size=35 eps=1e-5
      data:
        x: {normal: [0.25, 1], rows: [0.002, 0, 200, 0.0001]}
        weight: {normal: [1, 0.5], values: [0, -1]}
        bias: {normal: 0.5}
        z: {normal: 2, values: [0, -90, 90]}
      variants:
        - group_size=0
        - group_size=0 norm_before_gate=false
        - norm_before_gate=false bias=auto
        - norm_before_gate=false activation=sigmoid
        - eps=0.01
        - dims=3x7
        - dims=5 D=4100 group_size=1025
      timed: D=2048 dims=16,128,512
      cases:
        - 2048 1536 z=auto norm_before_gate=false
        - 512x32 128 z=auto activation=sigmoid
    backward:
      op: rmsnorm_gated_grad
      doc: The gradients of `rmsnorm_gated`.
      inputs: [x, weight, bias, z, out_grad]
      attrs: [eps, group_size, norm_before_gate, activation]
      outputs: [x_grad, weight_grad, bias_grad, z_grad]
      tolerance: {x_grad: &cancels [2.0e-5, 0, 1], weight_grad: *cancels, bias_grad: *cancels, z_grad: *cancels}
      data_type: x
      shares: gated_norm
      infer: ow_gated_norm_infer
      cost: {operations: 22 * numel(x)}
      bench:
        params: [..., D]
        small: 3x7 70 z=auto group_size=35
        cases:
          - 512 1536 z=auto norm_before_gate=false
