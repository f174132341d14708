family: compressor

ops:
  rmsnorm_rope:
    doc: |
      An RMS norm over the last axis, then a rotation of its last channels in adjacent pairs.

          u = weight * x / sqrt(mean(x^2) + eps)
          (a, b) = (u[D-R+2i], u[D-R+2i+1])  becomes  (a*cos[i] - b*sin[i], a*sin[i] + b*cos[i])

      R is twice the last axis of `cos`. Both steps compute in float32 and round to the dtype of `x`;
      squares too large or too small for float32 are summed in float64.
      DeepSeek-V4 applies this to the row of window w, with the angles of position w * cmp_ratio.
    inputs:
      x: {dtype: &floats [bfloat16, float16, float32], shape: [..., D], doc: The rows.}
      weight: {dtype: *floats, shape: [D], doc: The norm's gain.}
      cos: {dtype: *floats, doc: "[..., R / 2], whose leading axes broadcast to those of `x`."}
      sin: {dtype: like cos, shape: like cos, doc: The sines of the same angles.}
    attrs:
      eps: {type: float, default: 1.0e-6, min: 0, doc: Added to the mean square.}
    outputs:
      out: {dtype: like x, shape: like x, may_alias: x, tolerance: [2.0e-6, 3], doc: The result.}
    data_type: x
    devices: [cpu, cuda]
    infer: ow_rmsnorm_rope_infer
    cost: {operations: 7 * numel(x)}
    bench:
      params: [..., D]
      small: 3x7 70 cos=[7,9]
      case: dims=21 D=128 pairs=min(32,D//2) cos=[dims,pairs]
      data:
        x: {normal: [0.25, 1], rows: [0.001, 0, 300, 0.0001]}
        weight: {normal: [1, 0.5], values: [0, -1]}
      variants:
        - pairs=D//2
        - D=70 pairs=9
        - dims=3x7 cos=[7,pairs]
        - dims=7x3 cos=[7,1,pairs]
        - eps=0.01
        - cos=float32
      timed: D=512 dims=64,512,4096
      cases:
        - 256 512 cos=[256,32]
    backward:
      op: rmsnorm_rope_grad
      doc: The gradients of `rmsnorm_rope`. The tables get none.
      inputs: [x, weight, cos, sin, out_grad]
      attrs: [eps]
      outputs: [x_grad, weight_grad]
      tolerance: {x_grad: 2.0e-5, weight_grad: 2.0e-5}
      data_type: x
      devices: [cpu, cuda]
      infer: ow_rmsnorm_rope_grad_infer
      cost: {operations: 14 * numel(x)}
      bench:
        params: [..., D]
        small: 3x7 70 cos=[7,9]
        cases:
          - 256 512 cos=[256,32]
