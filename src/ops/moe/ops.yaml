doc: Mixture of experts, from the router's logits to the weighted sum of the experts' results.

ops:
  moe_gate:
    doc: |
      Chooses each token's `top_k` experts, and their weights, from the router's logits.

      The scores s are the softmax or the sigmoid of the logits, in float32. Experts rank by
      s + bias: larger first, NaN before any number, and the lower id on a tie. A chosen expert's
      weight does not include the bias:

          w = scale * s        or with `normalize`        w = scale * s / (sum of the chosen s + 1e-20)

      With `num_groups` > 1 the experts form that many equal runs. A group ranks by the sum of its
      best `group_top_k` values of s + bias, and only the best `top_groups` groups take part.
    inputs:
      logits: {dtype: &floats [float32, bfloat16, float16], shape: [T, E], sample: [-3, 3], doc: A row per token.}
      bias: {dtype: *floats, shape: [E], optional: true, sample: [-0.1, 0.1], doc: It steers the choice alone and gets no gradient.}
    attrs:
      top_k: {type: int, min: 1, doc: Experts per token.}
      scoring: {type: string, choices: [softmax, sigmoid], default: softmax, doc: How logits become scores.}
      normalize: {type: bool, default: false, doc: Whether the chosen scores are divided by their sum.}
      scale: {type: float, default: 1, doc: Multiplies the weights.}
      num_groups: {type: int, default: 1, min: 1, doc: It must divide E.}
      top_groups: {type: int, default: 1, min: 1, doc: Groups that a token may use.}
      group_top_k: {type: int, default: 1, min: 1, doc: "1 in DeepSeek-V2, 2 in V3, and top_k // top_groups in Megatron."}
    outputs:
      top_k_index: {dtype: int64, shape: [T, top_k], sample: [0, E], doc: "The experts, best first."}
      top_k_weights: {dtype: float32, shape: [T, top_k], tolerance: 2.0e-6, doc: Their weights.}
    signature: [logits, top_k, "*", bias, scoring, normalize, scale, num_groups, top_groups, group_top_k]
    data_type: logits
    limits: &most_experts {E: 16777216}
    infer: ow_moe_gate_infer
    cost: {operations: T * E * (4 + top_k)}
    bench:
      params: [T, E]
      rows: T
      small: 40 24 top_k=3 normalize=true
      case: T=40 E=24 top_k=min(3,E)
      scenarios:
        deepseek_v3: E=256 top_k=8 bias=auto scoring=sigmoid normalize=true scale=2.5 num_groups=8 top_groups=4 group_top_k=2
      cases:
        - 4096 64 top_k=8 normalize=true
    backward:
      op: moe_gate_grad
      doc: The gradient of `moe_gate`. The choice of experts counts as a constant.
      inputs: [logits, top_k_index, top_k_weights_grad]
      attrs: [top_k, scoring, normalize, scale]
      outputs: [logits_grad]
      tolerance: {logits_grad: [2.0e-5, 0, 1.0e-2]}
      signature: [logits, top_k_index, top_k_weights_grad, top_k, "*", scoring, normalize, scale]
      data_type: logits
      check: ow_moe_gate_grad_check
      cost: {operations: 7 * T * E}
      bench:
        params: [T, E]
        rows: T
        small: 40 24 top_k=3
        cases:
          - 4096 64 top_k=8

  moe_router_loss:
    doc: |
      The two auxiliary losses of a router.

      With p the softmax of the logits, and f = expert_count / sum(expert_count):

          balance_loss = E * sum over e of f[e] * mean over t of p[t, e]
          z_loss = mean over t of logsumexp(logits[t])^2

      An even load gives a balance_loss of 1. Without tokens both are 0, and so is f without routes.
    inputs:
      logits: {dtype: *floats, shape: [T, E], sample: [-3, 3], doc: A row per token.}
      expert_count:
        dtype: &indices [int64, int32]
        shape: [E]
        sample: [0, 100]
        doc: The routes to each expert before any is dropped, as `number_count` gives them.
    outputs:
      balance_loss: {dtype: float32, shape: [], tolerance: 2.0e-6, doc: The load-balancing loss.}
      z_loss: {dtype: float32, shape: [], tolerance: 2.0e-5, doc: It keeps the logits small.}
    data_type: logits
    limits: *most_experts
    check: ow_moe_router_loss_check
    cost: {operations: 6 * T * E}
    bench:
      params: [T, E]
      case: T=40 E=24
      cases:
        - 4096 64
    backward:
      op: moe_router_loss_grad
      doc: The gradient of `moe_router_loss`.
      inputs: [logits, expert_count, balance_loss_grad, z_loss_grad]
      outputs: [logits_grad]
      tolerance: {logits_grad: 2.0e-5}
      data_type: logits
      check: ow_moe_router_loss_grad_check
      cost: {operations: 9 * T * E}
      bench:
        params: [T, E]
        cases:
          - 4096 64

  moe_drop_routes:
    doc: |
      Lets no expert keep more than `capacity` routes.

      A route is one choice of one token. Among the routes to an expert, those stay that come first:

          drop_policy  order
          position     by token, then by choice
          choice       all first choices by token, then all second ones, and so on
          weight       larger weights first, NaN before any number; then as `position`

      A dropped route gets the id -1 and the weight 0. Routes that arrive as -1 or `num_experts` count
      as dropped. `renormalize` divides a token's remaining weights by max(their sum, 2^-23).
    inputs:
      top_k_index: &routes
        dtype: *indices
        shape: [T, k]
        sample: [0, num_experts]
        doc: The experts of each token.
      top_k_weights: &route_weights {dtype: *floats, shape: [T, k], sample: [0.05, 1], doc: Their weights.}
    attrs:
      num_experts: &num_experts {type: int, min: 1, max: 16777216, doc: "E, the number of experts."}
      capacity: {type: int, min: 0, doc: "The most routes per expert; usually ceil(T * k / E * factor)."}
      drop_policy: {type: string, choices: [position, choice, weight], default: position, doc: Which routes stay.}
      renormalize: {type: bool, default: false, doc: Whether the remaining weights are scaled to a sum of 1.}
    outputs:
      kept_index: {dtype: like top_k_index, shape: like top_k_index, doc: "The experts, or -1."}
      kept_weights: {dtype: like top_k_weights, shape: like top_k_weights, tolerance: 1.0e-6, doc: "The weights, or 0."}
    data_type: top_k_weights
    check: ow_moe_drop_routes_check
    cost: {operations: T * k}
    bench:
      params: [T, k, num_experts, capacity]
      case: T=40 k=2 num_experts=8 capacity=T*k//num_experts
      cases:
        - 4096 8 64 512 drop_policy=weight
    backward:
      op: moe_drop_routes_grad
      doc: The gradient of `moe_drop_routes`. Which routes stay counts as a constant.
      inputs: [top_k_weights, kept_index, kept_weights_grad]
      attrs: [renormalize]
      outputs: [top_k_weights_grad]
      tolerance: {top_k_weights_grad: 1.0e-6}
      data_type: top_k_weights
      cost: {operations: 4 * T * k}
      bench:
        params: [T, k]
        rows: T
        cases:
          - 4096 8 renormalize=true

  moe_permute:
    doc: |
      Copies each token once for each of its experts, in the order of the experts.

      Route t * k + j is choice j of token t. The sort is stable, and skips routes marked -1 or
      `num_experts`. Expert e gets rows offsets[e] up to offsets[e + 1]. So offsets[E] rows are in
      use; the others are zeros, with a route of -1.
    inputs:
      x: &tokens {dtype: *floats, shape: [T, H], doc: A row per token.}
      top_k_index: *routes
    attrs:
      num_experts: *num_experts
    outputs:
      rows: {dtype: like x, shape: [routes, H], doc: "rows[r] = x[route_of_row[r] // k]; there are T * k."}
      offsets: {dtype: int64, shape: [edges], doc: "Where each expert's rows start, then where they end."}
      route_of_row: {dtype: int64, shape: [routes], doc: The route that each row serves.}
      row_of_route: {dtype: int64, shape: [T, k], sample: [-1, routes], doc: "The row of each route, or -1."}
    data_type: x
    infer: ow_moe_permute_infer
    check: ow_moe_permute_check
    cost: {operations: T * k * H}
    bench:
      params: [T, k, H, num_experts]
      case: T=40 k=2 H=96 num_experts=8
      cases:
        - 512 8 1024 64 x=bfloat16
    backward:
      op: moe_permute_grad
      doc: The gradient of `moe_permute`. Each token sums the gradients of its rows, in float32.
      inputs: [x, row_of_route, rows_grad]
      shape_only: [x]
      outputs: [x_grad]
      tolerance: {x_grad: 2.0e-6}
      data_type: x
      check: ow_moe_permute_grad_check
      cost: {operations: T * k * H}
      bench:
        params: [T, k, H, routes]
        cases:
          - 512 8 1024 4096 x=bfloat16

  grouped_matmul:
    doc: |
      Multiplies each run of rows by a matrix of its own.

          out[r] = weight[e] . x[r] + bias[e]        for offsets[e] <= r < offsets[e + 1]

      Sums are in float32. Rows outside all runs are not read, and give zeros. Weights that are stored
      as [E, K, N] are passed as a transposed view; they are read where they lie.
    inputs:
      x: {dtype: *floats, shape: [M, K], autocasts: true, doc: "The rows, sorted by group."}
      weight: {dtype: like x, shape: [E, N, K], autocasts: true, doc: "A matrix per group, each as a linear layer holds it."}
      offsets: {dtype: *indices, shape: [edges], doc: "E + 1 values in [0, M] that never decrease."}
      bias: {dtype: *floats, shape: [E, N], optional: true, doc: A vector per group.}
    outputs:
      out: {dtype: like x, shape: [M, N], tolerance: &sums [2.0e-5, 0, 1.0e-2], doc: The products.}
    data_type: x
    limits: {N: 16777216, K: 16777216}
    infer: ow_grouped_matmul_infer
    check: ow_grouped_matmul_check
    cost: {unit: float, operations: 2 * M * N * K}
    bench:
      params: []
      small: x=[100,96] weight=[4,80,96] offsets={0,70,70,73,100}
      case: M=100 N=80 K=96 E=4 edges=E+1
      cases:
        - x=bfloat16[256,2048] weight=[4,512,2048] offsets={0,60,130,190,256}
    backward:
      op: grouped_matmul_grad
      doc: The gradients of `grouped_matmul`. Groups without rows, and rows outside all groups, get zeros.
      inputs: [x, weight, offsets, bias, out_grad]
      shape_only: [bias]
      outputs: [x_grad, weight_grad, bias_grad]
      tolerance: {x_grad: *sums, weight_grad: *sums, bias_grad: *sums}
      data_type: x
      infer: ow_grouped_matmul_grad_infer
      check: ow_grouped_matmul_grad_check
      cost: {unit: float, operations: 4 * M * N * K}
      bench:
        params: []
        small: x=[100,96] weight=[4,80,96] offsets={0,70,70,73,100}
        cases:
          - x=bfloat16[256,2048] weight=[4,512,2048] offsets={0,60,130,190,256}

  moe_unpermute:
    doc: |
      Sums the rows of each token, which undoes `moe_permute`.

          out[t] = sum over j of top_k_weights[t, j] * rows[row_of_route[t, j]]

      The sum is in float32, with j ascending. A route whose row is -1 is skipped, whatever its weight,
      so a token without routes gets zeros.
    inputs:
      rows: {dtype: *floats, shape: [M, H], doc: The experts' results.}
      row_of_route: {dtype: *indices, shape: [T, k], sample: [-1, M], doc: "In [0, M), or -1."}
      top_k_weights: {dtype: *floats, shape: [T, k], optional: true, doc: By default all are 1.}
    outputs:
      out: {dtype: like rows, shape: [T, H], tolerance: 2.0e-6, doc: A row per token.}
    data_type: rows
    check: ow_moe_unpermute_check
    cost: {operations: 2 * T * k * H}
    bench:
      params: [T, k, H, M]
      case: T=40 k=2 H=96 M=T*k top_k_weights=auto
      cases:
        - 512 8 1024 4096 rows=bfloat16 top_k_weights=auto
    backward:
      op: moe_unpermute_grad
      doc: The gradients of `moe_unpermute`. Skipped routes, and rows that no route names, get zeros.
      inputs: [rows, row_of_route, top_k_weights, out_grad]
      outputs: [rows_grad, top_k_weights_grad]
      tolerance: {rows_grad: 2.0e-6, top_k_weights_grad: 2.0e-5}
      data_type: rows
      check: ow_moe_unpermute_grad_check
      cost: {operations: 4 * T * k * H}
      bench:
        params: [T, k, H, M]
        cases:
          - 512 8 1024 4096 rows=bfloat16 top_k_weights=auto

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
      x: {dtype: *floats, shape: [T, H], autocasts: true, doc: A row per token.}
      top_k_index: &expert_routes {dtype: *indices, shape: [T, k], sample: [0, E], doc: The experts of each token.}
      top_k_weights: *route_weights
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
      case: T=40 k=2 E=5 H=96 I=48 N=2*I
      cases:
        - x=bfloat16[1,1024] top_k_index=[1,4]{2,0,3,1} gate_up_proj=[4,1024,1024] I=512
        - x=bfloat16[128,1024] top_k_index=[128,2] gate_up_proj=[4,1024,1024] I=512
    backward:
      op: moe_experts_grad
      doc: |
        The gradients of `moe_experts`, from the `gate_up` that it saved.

        The gradient of `gate_up`, and w * hidden, are rounded to the dtype of `x` before the products
        that take them. Skipped routes and experts without routes get zeros.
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
      case: T=40 k=2 E=5 H=96 I=48 N=2*I gate_up_proj=[E,N,H] down_proj=[E,H,I]
      cases:
        - x=bfloat16[1,1024] top_k_index=[1,4]{2,0,3,1} E=4 N=1024 gate_up_proj=int8[4,1024,1024] down_proj=int8[4,1024,512]

  prune_gate_by_capacity:
    doc: |
      Drops the routes that exceed their expert's quota, as Paddle's op of this name does.

      Going through `gate_idx` in row-major order, a route keeps its id while that expert has quota
      left, and otherwise becomes -1. So the earliest routes win. An id of -1 passes through and uses
      no quota; any other id outside [0, n_expert * n_worker) is an error.
    inputs:
      gate_idx: {dtype: *indices, shape: [...], sample: [-1, n_expert], doc: Expert ids.}
      expert_count:
        dtype: *indices
        sample: [-1, 20000]
        doc: The quota of each expert, in any shape of n_expert * n_worker elements. 0 or less keeps none.
    attrs:
      n_expert: {type: int, min: 1, doc: The experts of one worker.}
      n_worker: &n_worker {type: int, min: 1, doc: The number of workers.}
    outputs:
      out_gate_idx: {dtype: like gate_idx, shape: like gate_idx, may_alias: gate_idx, doc: "The ids, or -1."}
    data_type: gate_idx
    devices: [cpu, cuda]
    infer: ow_prune_gate_by_capacity_infer
    check: ow_prune_gate_by_capacity_check
    legacy:
      inputs: {gate_idx: GateIdx, expert_count: ExpertCount}
      outputs: {out_gate_idx: NewGateIdx}
    cost: {operations: numel(gate_idx)}
    bench:
      params: [..., n_expert, n_worker]
      small: 200 4 2 expert_count=[2,4]{9,0,70,-1,3,3,3,3}
      case: dims=200 n_expert=4 n_worker=2 expert_count=[n_expert*n_worker]
      cases:
        - 1048576 64 1 expert_count=[64]

  number_count:
    doc: Counts how often each of the numbers in [0, upper_range) occurs. Others, such as -1, are skipped.
    inputs:
      numbers: {dtype: *indices, shape: [...], sample: [-2, 80], doc: Expert ids.}
    attrs:
      upper_range: {type: int, min: 0, max: 16777216, doc: The number of experts.}
    outputs:
      out: {dtype: like numbers, shape: [upper_range], doc: The histogram.}
    data_type: numbers
    infer: ow_number_count_infer
    legacy:
      outputs: {out: Out}
    cost: {operations: numel(numbers)}
    bench:
      params: [..., upper_range]
      case: dims=200 upper_range=64
      cases:
        - 1048576 64

  limit_by_capacity:
    doc: |
      Shares the capacity of one worker's experts among the workers that send to them.

      Senders are served in order. Each gets the lesser of its request and what remains; a negative
      request or capacity counts as 0.
    inputs:
      expert_count:
        dtype: *indices
        shape: [...]
        sample: [-1, 9]
        doc: The requests, in any shape, read as [n_worker, n_expert].
      capacity: {dtype: *indices, shape: [n_expert], sample: [-1, 20], doc: The most routes for each expert.}
    attrs:
      n_worker: *n_worker
    outputs:
      out: {dtype: like expert_count, shape: like expert_count, may_alias: expert_count, doc: The grants.}
    data_type: expert_count
    infer: ow_limit_by_capacity_infer
    legacy:
      outputs: {out: Out}
    cost: {operations: 2 * numel(expert_count)}
    bench:
      params: [n_expert, n_worker]
      small: 6 3 expert_count=[3,6]
      case: n_expert=6 n_worker=3 dims=n_expert*n_worker
      cases:
        - 32 8 expert_count=[256]

  assign_pos:
    doc: |
      Lists the flat positions of `x` by expert, and in ascending order within an expert.

      Negative ids are skipped. The list has cum_count[-1] entries; the rest of the result is -1.
      Counts that disagree with `x` are an error.
    inputs:
      x: {dtype: *indices, shape: [...], doc: Expert ids.}
      cum_count: {dtype: *indices, shape: [E], doc: The inclusive prefix sums of `number_count`.}
      eff_num_len: {dtype: *indices, optional: true, doc: "One element, which must be cum_count[-1]."}
    outputs:
      out: {dtype: like cum_count, shape: [routes], doc: One entry for each element of `x`.}
    data_type: x
    limits: *most_experts
    infer: ow_assign_pos_infer
    check: ow_assign_pos_check
    legacy:
      inputs: {x: X}
      outputs: {out: Out}
    cost: {operations: numel(x)}
    bench:
      params: []
      small: x=[2,2]{0,2,0,2} cum_count={2,2,4,4}
      case: dims=200 E=8
      cases:
        - x=[4,2]{0,2,0,2,-1,3,2,0} cum_count={3,3,6,7}

  random_routing:
    doc: |
      Drops a token's second choice by chance, as GShard does.

      It becomes -1 where 2 * topk_value[t, 1] < prob[t]. `out` may be `topk_idx` itself.
    inputs:
      prob: {dtype: &reals [float32, float64, bfloat16, float16], shape: [T], sample: [0, 1], doc: "Uniform in [0, 1)."}
      topk_value: {dtype: *reals, shape: [T, 2], sample: [0, 0.5], doc: The weights of both choices.}
      topk_idx: {dtype: *indices, shape: [T, 2], sample: [-1, 63], doc: Their experts.}
    outputs:
      out: {dtype: like topk_idx, shape: like topk_idx, may_alias: topk_idx, doc: "The experts, or -1."}
    data_type: topk_value
    legacy:
      inputs: {prob: Prob, topk_value: TopK_Value, topk_idx: TopK_Idx}
      outputs: {out: Out}
    cost: {operations: 2 * T}
    bench:
      params: [T]
      case: T=200
      cases:
        - 65536
