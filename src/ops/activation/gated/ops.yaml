ops:
  gated_activation:
    doc: |
      The activation between the two products of a feed-forward layer.

          out = act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)

      By default that is SwiGLU. Without `up`, out = act(min(gate, limit)). If one product gives both
      inputs, pass views of its halves, or of its even and odd columns. The arithmetic is float32,
      rounded once, and is that of `moe_experts`.
    inputs:
      gate: {dtype: [float32, bfloat16, float16], shape: [..., N], sample: [-4, 4], doc: What is activated.}
      up: {dtype: like gate, shape: like gate, optional: true, doc: The other factor.}
    attrs:
      activation:
        type: string
        choices: [silu, gelu, gelu_tanh, relu, relu2, sigmoid, sigmoid_sqrt]
        default: silu
        doc: >
          `gelu_tanh` is GELU's tanh form, and `relu2` the square of `relu`. `sigmoid_sqrt` is
          sigmoid(sign(z) * sqrt(max(|z|, 1e-6))), which gates the n-gram embeddings of Qwen4.
      alpha: {type: float, default: 1, doc: "`silu` is z * sigmoid(alpha * z). gpt-oss has 1.702."}
      limit: {type: float, min: 0, none: inf, doc: The bound of the clamps. gpt-oss has 7.}
      up_offset: {type: float, default: 0, doc: gpt-oss has 1.}
      limit_after_activation: {type: bool, default: false, doc: "Takes min(act(gate), limit) instead."}
    outputs:
      out: {dtype: like gate, shape: like gate, may_alias: gate, tolerance: &terms [2.0e-6, 0, 1], doc: The result.}
    signature: [gate, up, activation, "*", alpha, limit, up_offset, limit_after_activation]
    data_type: gate
    shares: gating
    infer: ow_gating_infer
    cost: {operations: 5 * numel(gate)}
    bench:
      params: [..., N]
      rows: ...
      finite: true # an activation may underflow to 0 in float32, and infinity times that is NaN
      small: 3x7 70 up=auto
      case: dims=21 N=70 up=auto
      scenarios:
        gpt_oss: alpha=1.702 limit=7 up_offset=1
      data:
        gate: {normal: 3, values: [0, 90, -90, 7, 12, -12]}
        up: {normal: 2, values: [0, 12, -12, 7, -7]}
      variants:
        - limit=7
        - limit=7 limit_after_activation=true
        - limit=1.5 limit_after_activation=true
        - activation=gelu_tanh up=none
      timed: N=4096 dims=8,64,512
      cases:
        - 1 14336 gate=bfloat16 up=auto
        - 512 14336 gate=bfloat16 up=auto
        - 512 14336 up=auto
        - 2048 3072 activation=gelu_tanh
    backward:
      op: gated_activation_grad
      doc: The gradients of `gated_activation`. An element beyond a clamp gets 0.
      inputs: [gate, up, out_grad]
      attrs: [activation, alpha, limit, up_offset, limit_after_activation]
      outputs: [gate_grad, up_grad]
      tolerance: {gate_grad: [4.0e-6, 0, 1], up_grad: *terms}
      data_type: gate
      shares: gating
      infer: ow_gating_infer
      cost: {operations: 12 * numel(gate)}
      bench:
        params: [..., N]
        finite: true
        small: 3x7 70 up=auto
        cases:
          - 512 14336 gate=bfloat16 up=auto
