doc: Mixture of experts, from the router's logits to the weighted sum of the experts' results.

ops:
  moe_gate:
    doc: |
      Chooses each token's `top_k` experts, and their weights, from the router's logits.

      The scores s are the softmax, the sigmoid or sqrt(softplus) of the logits, in float32. Experts
      rank by s + bias: larger first, NaN before any number, and the lower id on a tie. A chosen
      expert's weight does not include the bias:

          w = scale * s        or with `normalize`        w = scale * s / (sum of the chosen s + 1e-20)

      With `num_groups` > 1 the experts form that many equal runs. A group ranks by the sum of its
      best `group_top_k` values of s + bias, and only the best `top_groups` groups take part.

      With `expert_ids` nothing is ranked, so there is no `bias` and no limit on the groups. Token t
      takes the experts in row token_ids[t], or without `token_ids` in row t. An expert that a row
      repeats counts each time.
    inputs:
      logits: {dtype: &floats [float32, bfloat16, float16], shape: [T, E], sample: [-3, 3], doc: A row per token.}
      bias: {dtype: *floats, shape: [E], optional: true, sample: [-0.1, 0.1], doc: It steers the choice alone and gets no gradient.}
      expert_ids:
        dtype: [int64, int32]
        shape: [V, top_k]
        optional: true
        since: 2
        sample: [0, E]
        doc: Given choices, such as the table of hash routing. Only the rows in use are read.
      token_ids: {dtype: [int64, int32], shape: [T], optional: true, since: 2, sample: [0, V], doc: Each token's row of `expert_ids`.}
    attrs:
      top_k: {type: int, min: 1, doc: Experts per token.}
      scoring: {type: string, choices: [softmax, sigmoid, sqrtsoftplus], default: softmax, doc: How logits become scores.}
      normalize: {type: bool, default: false, doc: Whether the chosen scores are divided by their sum.}
      scale: {type: float, default: 1, doc: Multiplies the weights.}
      num_groups: {type: int, default: 1, min: 1, doc: It must divide E.}
      top_groups: {type: int, default: 1, min: 1, doc: Groups that a token may use.}
      group_top_k: {type: int, default: 1, min: 1, doc: "1 in DeepSeek-V2, 2 in V3, and top_k // top_groups in Megatron."}
    outputs:
      top_k_index: {dtype: int64, shape: [T, top_k], sample: [0, E], doc: "The experts, best first or as given."}
      top_k_weights: {dtype: float32, shape: [T, top_k], tolerance: 2.0e-6, doc: Their weights.}
    signature: [logits, top_k, "*", bias, scoring, normalize, scale, num_groups, top_groups, group_top_k, expert_ids, token_ids]
    data_type: logits
    limits: &most_experts {E: 16777216}
    infer: ow_moe_gate_infer
    check: ow_moe_gate_check
    cost: {operations: T * E * (4 + top_k)}
    bench:
      params: [T, E]
      rows: T
      small: 40 24 top_k=3 normalize=true
      case: T=100 E=24 top_k=min(3,E)
      data:
        logits: &logits_data {normal: 2, rows: [0], ties: true}
        bias: {normal: 0.1, stays_float32: true}
      variants:
        - scale=2.5
        - E=8 top_k=8
        - top_k=1 normalize=true
        - E=24 top_k=3 num_groups=4 top_groups=2 scale=16
        - expert_ids=[T,top_k]
      timed: E=64 top_k=8 normalize=true T=64,1024,16384
      scenarios:
        deepseek_v3: E=256 top_k=8 bias=auto scoring=sigmoid normalize=true scale=2.5 num_groups=8 top_groups=4 group_top_k=2
        deepseek_v4: E=256 top_k=6 bias=auto scoring=sqrtsoftplus normalize=true scale=1.5
        hashed: top_k=6 V=30 expert_ids=auto token_ids=auto scoring=sqrtsoftplus normalize=true scale=1.5
      cases:
        - 4096 64 top_k=8 normalize=true
    backward:
      op: moe_gate_grad
      doc: The gradient of `moe_gate`. The choice of experts counts as a constant, and so does a score that has underflowed to 0.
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
        dtype: [int64, int32]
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
      case: T=100 E=24
      data: {logits: *logits_data}
      variants: ["E=3 expert_count={5,5,5}", "E=3 expert_count={0,0,0}"]
      timed: E=64 T=64,1024,16384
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
