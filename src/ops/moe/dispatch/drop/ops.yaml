ops:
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
      top_k_index:
        dtype: [int64, int32]
        shape: [T, k]
        sample: [0, num_experts]
        doc: The experts of each token.
      top_k_weights: {dtype: [float32, bfloat16, float16], shape: [T, k], sample: [0.05, 1], doc: Their weights.}
    attrs:
      num_experts: {type: int, min: 1, max: 16777216, doc: "E, the number of experts."}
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
      case: T=100 k=3 num_experts=8 capacity=T*k//num_experts
      variants: [capacity=0, capacity=1000, drop_policy=weight renormalize=true, top_k_index=int32]
      timed: k=8 num_experts=64 T=256,4096,32768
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
