ops:
  moe_permute:
    doc: |
      Copies each token once for each of its experts, in the order of the experts.

      Route t * k + j is choice j of token t. The sort is stable, and skips routes marked -1 or
      `num_experts`. Expert e gets rows offsets[e] up to offsets[e + 1]. So offsets[E] rows are in
      use; the others are zeros, with a route of -1.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [T, H], doc: A row per token.}
      top_k_index:
        dtype: &indices [int64, int32]
        shape: [T, k]
        sample: [0, num_experts]
        doc: The experts of each token.
    attrs:
      num_experts: {type: int, min: 1, max: 16777216, doc: "E, the number of experts."}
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
      data:
        x: {normal: 1}
      variants: [k=6, top_k_index=int32]
      timed: k=8 H=512 num_experts=64 T=16,128,1024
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
      case: T=40 k=3 H=96 M=T*k top_k_weights=auto
      data:
        rows: {normal: 1, rows: [0]}
        top_k_weights: {uniform: [0.05, 1], values: [0, -0.5], stays_float32: true}
      variants: [M=50, M=200, row_of_route=int32]
      timed: k=8 H=512 T=16,128,1024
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
