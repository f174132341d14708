ops:
  moe_experts:
    doc: |
      Runs each token through its experts and sums their weighted results.

      For a route of token t to expert e with weight w:

          gate, up = gate_up_proj[e] . x[t] + gate_up_bias[e]
          hidden = act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
          out[t] += w * (down_proj[e] . hidden + down_bias[e])

      By default that is SwiGLU. Without a gate, hidden = act(min(up, limit)). Routes marked -1 or E
      are skipped, whatever their weight. `hidden` is rounded to the dtype of `x`; all else is in
      float32, and a token's routes are added in the order of their experts.

      Weights are read where they lie. Those that are stored as [E, H, N] and [E, I, H] are passed as
      transposed views.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [T, H], autocasts: true, doc: A row per token.}
      top_k_index: &expert_routes {dtype: [int64, int32], shape: [T, k], sample: [0, E], doc: The experts of each token.}
      top_k_weights: &route_weights {dtype: *floats, shape: [T, k], sample: [0.05, 1], doc: Their weights.}
      gate_up_proj:
        dtype: like x
        shape: [E, N, H]
        autocasts: true
        sample: [-0.2, 0.2]
        doc: N is 2I, or I without a gate.
      down_proj: {dtype: like x, shape: [E, H, I], autocasts: true, sample: [-0.2, 0.2], doc: The second matrix of each expert.}
      gate_up_bias: &gate_up_bias {dtype: *floats, shape: [E, N], optional: true, doc: In the order of `gate_up_proj`.}
      down_bias: &down_bias {dtype: *floats, shape: [E, H], optional: true, doc: Added before the route's weight applies.}
    attrs:
      activation: &activation
        type: string
        choices: [silu, gelu, gelu_tanh, relu, relu2]
        default: silu
        doc: "`gelu_tanh` is GELU's tanh form, and `relu2` the square of `relu`."
      gate_layout: &gate_layout
        type: string
        choices: [concatenated, interleaved, none]
        default: concatenated
        doc: The gate is the first half of the N channels, or the even ones, or absent.
      alpha: &alpha {type: float, default: 1, doc: "`silu` is z * sigmoid(alpha * z). gpt-oss has 1.702."}
      limit: &limit {type: float, min: 0, none: inf, doc: The bound of the clamps. gpt-oss has 7.}
      up_offset: &up_offset {type: float, default: 0, doc: gpt-oss has 1.}
      limit_after_activation: &limit_after_activation {type: bool, default: false, doc: "Takes min(act(gate), limit) instead."}
    outputs:
      out: {dtype: like x, shape: like x, tolerance: [2.0e-5, 2], doc: A row per token.}
      gate_up:
        dtype: float32
        shape: [T, k, N]
        intermediate: true
        tolerance: 2.0e-5
        doc: The first product of each route with its bias; zeros for a skipped one.
    signature: [x, top_k_index, top_k_weights, gate_up_proj, down_proj, "*", gate_up_bias, down_bias, activation, gate_layout, alpha, limit, up_offset, limit_after_activation]
    data_type: x
    limits: {E: 16777216, N: 16777216, H: 16777216}
    infer: ow_moe_experts_infer
    check: ow_moe_experts_check
    cost: {unit: float, operations: 2 * T * k * H * (N + I)}
    bench:
      params: []
      rows: T
      small: x=[40,96] top_k_index=[40,2] gate_up_proj=[5,96,96] I=48
      case: T=150 k=2 E=5 H=96 I=48 N=2*I
      scenarios: &models
        gpt_oss: gate_layout=interleaved alpha=1.702 limit=7 up_offset=1 gate_up_bias=auto down_bias=auto
      data:
        x: &x_data {normal: 1, rows: [0, 2, 0.01]}
        top_k_weights: &weights_data {values: [0], stays_float32: true}
        gate_up_proj: {normal: 2.5, fan_in: -1}
        down_proj: {normal: 0.5, fan_in: -1}
        gate_up_bias: &bias_data {normal: 1}
        down_bias: *bias_data
      variants:
        - &limited limit=7
        - &limited_after limit=3 limit_after_activation=true
        - &ungated gate_layout=none activation=relu2 limit=7
        - &skipping E=5 top_k_index=[6,2]{0,-1,5,4,-1,-1,2,2,4,0,3,5} down_bias=auto
        - &many_routes k=8 E=12
      timed: &timed k=2 E=8 H=512 I=256 T=1,32,512
      cases:
        - x=bfloat16[1,1024] top_k_index=[1,4]{2,0,3,1} gate_up_proj=[4,1024,1024] I=512
        - x=bfloat16[128,1024] top_k_index=[128,2] gate_up_proj=[4,1024,1024] I=512
    backward:
      op: moe_experts_grad
      doc: |
        The gradients of `moe_experts`, from the `gate_up` that it saved.

        The gradient of `gate_up`, and w * hidden, are rounded to the dtype of `x` before the products
        that take them; the bias's gradient sums the former unrounded. Skipped routes and experts without
        routes get zeros.
      inputs: [x, top_k_index, top_k_weights, gate_up_proj, down_proj, gate_up_bias, down_bias, gate_up, out_grad]
      shape_only: [gate_up_bias]
      attrs: [activation, gate_layout, alpha, limit, up_offset, limit_after_activation]
      outputs: [x_grad, top_k_weights_grad, gate_up_proj_grad, down_proj_grad, gate_up_bias_grad, down_bias_grad]
      tolerance:
        x_grad: [2.0e-5, 2]
        top_k_weights_grad: 2.0e-5
        gate_up_proj_grad: [2.0e-5, 2]
        down_proj_grad: [2.0e-5, 2]
        gate_up_bias_grad: 2.0e-5
        down_bias_grad: 2.0e-5
      signature: [x, top_k_index, top_k_weights, gate_up_proj, down_proj, gate_up, out_grad, "*", gate_up_bias, down_bias, activation, gate_layout, alpha, limit, up_offset, limit_after_activation]
      data_type: x
      infer: ow_moe_experts_grad_infer
      check: ow_moe_experts_grad_check
      cost: {unit: float, operations: 4 * T * k * H * (N + I)}
      bench:
        params: []
        small: x=[40,96] top_k_index=[40,2] gate_up_proj=[5,96,96] I=48
        cases:
          - x=bfloat16[128,1024] top_k_index=[128,2] gate_up_proj=[4,1024,1024] I=512

  quant_moe_experts:
    doc: |
      `moe_experts` with int8 weights, for inference.

      Both products are those of `quant_linear`: `x` and `hidden` are quantized per row, or per
      block of `block_size`, sums are exact, and results stay in float32. A token has the same bits
      alone and in any batch.

      Weights are plain int8, or packed: a uint8 matrix whose row e is `pack(weights[e].T)`. Packed
      weights are the faster ones, and give the same bits.
    inputs:
      x: {dtype: *floats, shape: [T, H], autocasts: true, doc: A row per token.}
      top_k_index: *expert_routes
      top_k_weights: *route_weights
      gate_up_proj: {dtype: [int8, uint8], doc: "int8 [E, N, H], or packed. N is 2I, or I without a gate."}
      gate_up_scale: {dtype: *floats, shape: [E, N], sample: [0.001, 0.002], doc: One scale per output channel.}
      down_proj: {dtype: [int8, uint8], doc: "int8 [E, H, I], or packed."}
      down_scale: {dtype: *floats, shape: [E, H], sample: [0.001, 0.002], doc: One scale per output channel.}
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
    attrs:
      activation: *activation
      gate_layout: *gate_layout
      alpha: *alpha
      limit: *limit
      up_offset: *up_offset
      limit_after_activation: *limit_after_activation
      block_size: {type: int, none: 0, since: 2, doc: "64 or 128, for a scale per block of so many activations."}
    outputs:
      out:
        dtype: like x
        shape: like x
        tolerance: 1.0e-2
        doc: A row per token. The last bit of an activation can move a code of `hidden` by one.
    signature: [x, top_k_index, top_k_weights, gate_up_proj, gate_up_scale, down_proj, down_scale, "*", gate_up_bias, down_bias, activation, gate_layout, alpha, limit, up_offset, limit_after_activation, block_size]
    data_type: x
    limits: {E: 16777216, H: 131071}
    infer: ow_quant_moe_experts_infer
    check: ow_quant_moe_experts_check
    cost: {unit: int8, operations: 3 * T * k * H * N}
    bench:
      params: []
      rows: T
      small: T=40 k=2 E=5 N=96 H=96 gate_up_proj=int8[5,96,96] down_proj=int8[5,96,48]
      case: T=150 k=2 E=5 H=96 I=48 N=2*I gate_up_proj=[E,N,H] down_proj=[E,H,I]
      scenarios: *models
      data:
        x: *x_data
        top_k_weights: *weights_data
        gate_up_scale: {uniform: [0.01, 0.05], stays_float32: true}
        down_scale: {uniform: [0.005, 0.015], stays_float32: true}
        gate_up_bias: *bias_data
        down_bias: *bias_data
      variants: [*limited, *limited_after, *ungated, *skipping, *many_routes, block_size=64, H=200 I=136 block_size=128]
      timed: *timed
      cases:
        - x=bfloat16[1,1024] top_k_index=[1,4]{2,0,3,1} E=4 N=1024 gate_up_proj=int8[4,1024,1024] down_proj=int8[4,1024,512]

  group_moe_experts:
    doc: |
      `moe_experts` with the low-bit weights of `pack_groups`.

      Both products are those of `group_linear`, and their results stay in float32. On integers, a
      token has the same bits alone and in any batch.

      Each weight is a stack of one packed matrix for each expert. They may differ in anything that
      leaves their shape the same, such as their order or table.
    inputs:
      x: {dtype: *floats, shape: [T, H], autocasts: true, doc: A row per token.}
      top_k_index: *expert_routes
      top_k_weights: *route_weights
      gate_up_proj:
        dtype: uint8
        shape: [E, N, gate_up_width]
        groups_of: H
        doc: Packed matrices [N, H]. N is 2I, or I without a gate.
      down_proj: {dtype: uint8, shape: [E, H, down_width], groups_of: I, doc: "Packed matrices [H, I]."}
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
    attrs:
      activation: *activation
      gate_layout: *gate_layout
      alpha: *alpha
      limit: *limit
      up_offset: *up_offset
      limit_after_activation: *limit_after_activation
      activations: {type: string, choices: [int8, float], default: int8, doc: As for `group_linear`.}
    outputs:
      out:
        dtype: like x
        shape: like x
        tolerance: 1.0e-2
        doc: A row per token. The last bit of an activation can move a code of `hidden` by one.
      gate_up:
        dtype: float32
        shape: [T, k, N]
        intermediate: true
        tolerance: [2.0e-5, 0, 1.0e-2]
        exact_on_integers: true
        doc: The first product of each route with its bias; zeros for a skipped one.
    signature: [x, top_k_index, top_k_weights, gate_up_proj, down_proj, "*", gate_up_bias, down_bias, activation, gate_layout, alpha, limit, up_offset, limit_after_activation, activations]
    data_type: x
    limits: {E: 16777216, N: 16777216, H: 16777216}
    infer: ow_group_moe_experts_infer
    check: ow_group_moe_experts_check
    describe: ow_group_moe_experts_describe
    cost: {unit: int8, operations: 3 * T * k * H * N}
    bench:
      params: []
      rows: T
      small: T=40 k=2 E=5 N=96 H=80
      case: T=150 k=2 E=5 H=96 I=48 N=2*I
      scenarios: *models
      data:
        x: {normal: 3, rows: [0, 2, 0.01]}
        top_k_weights: *weights_data
        gate_up_bias: *bias_data
        down_bias: *bias_data
      variants:
        - *limited
        - *limited_after
        - *ungated
        - *skipping
        - *many_routes
        - gate_up_proj=u4-g32-float16-zero-order down_proj=u4-g16-bfloat16-zero
        - gate_up_proj=u4-g32-bfloat16-fp4 down_proj=u4-g16-e4m3_scale-fp4-channel_scale
        - gate_up_proj=u8-g64-float32 down_proj=u8-gk-bfloat16-zero
        - gate_up_proj=e4m3-g128-float32 down_proj=e4m3-g128-float32
      timed: *timed
      cases:
        - x=bfloat16[1,1024] top_k_index=[1,4]{2,0,3,1} E=4 N=1024 gate_up_proj=u4-g32-bfloat16-zero down_proj=u4-g32-bfloat16-zero
        - x=bfloat16[128,1024] top_k_index=[128,2] E=4 N=1024 gate_up_proj=u4-g32-bfloat16-zero down_proj=u4-g32-bfloat16-zero
    backward:
      op: group_moe_experts_grad
      doc: |
        The straight-through gradients of `group_moe_experts`, from the `gate_up` that it saved.

        They take the rounding of activations for exact, and are computed in float32. The weights get
        no gradient. Skipped routes and experts without routes get zeros.
      inputs: [x, top_k_index, top_k_weights, gate_up_proj, down_proj, gate_up_bias, down_bias, gate_up, out_grad]
      shape_only: [x, gate_up_bias]
      attrs: [activation, gate_layout, alpha, limit, up_offset, limit_after_activation]
      outputs: [x_grad, top_k_weights_grad, gate_up_bias_grad, down_bias_grad]
      tolerance:
        x_grad: &group_sums [2.0e-5, 0, 1.0e-2]
        top_k_weights_grad: *group_sums
        gate_up_bias_grad: *group_sums
        down_bias_grad: *group_sums
      signature: [x, top_k_index, top_k_weights, gate_up_proj, down_proj, gate_up, out_grad, "*", gate_up_bias, down_bias, activation, gate_layout, alpha, limit, up_offset, limit_after_activation]
      data_type: x
      infer: ow_group_moe_experts_infer
      check: ow_group_moe_experts_check
      describe: ow_group_moe_experts_describe
      cost: {unit: float32, operations: 3 * T * k * H * N}
      bench:
        params: []
        small: T=40 k=2 E=5 N=96 H=80
        cases:
          - x=bfloat16[128,1024] top_k_index=[128,2] E=4 N=1024 gate_up_proj=u4-g32-bfloat16-zero down_proj=u4-g32-bfloat16-zero
