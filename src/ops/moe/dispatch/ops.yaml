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
      top_k_index: &routes
        dtype: &indices [int64, int32]
        shape: [T, k]
        sample: [0, num_experts]
        doc: The experts of each token.
      top_k_weights: {dtype: &floats [float32, bfloat16, float16], shape: [T, k], sample: [0.05, 1], doc: Their weights.}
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
      x: {dtype: *floats, shape: [T, H], doc: A row per token.}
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
