ops:
  mhc_post:
    doc: |
      The end of a hyper-connection: mixes the streams, and adds the sublayer's output to each.

          out[i] = sum_j h_res[j, i] * x[j] + h_post[i] * h_out

      So `h_res` is applied transposed. It and `h_post` come from `mhc_pre_sinkhorn`. Sums are in
      float32, and the result is rounded once.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [..., n, C], doc: The n streams of each token.}
      h_res: {dtype: *floats, shape: [..., n, n], doc: "How much of each stream goes to each: a row per source."}
      h_out: {dtype: *floats, shape: [..., C], doc: The sublayer's output.}
      h_post: {dtype: *floats, shape: [..., n], doc: How much of that goes to each stream.}
    outputs:
      out: {dtype: like x, shape: like x, tolerance: &short_sums [1.0e-6, 0, 1], doc: The new streams.}
    data_type: x
    limits: {n: 16}
    cost: {operations: 2 * numel(x) * (n + 1)}
    bench:
      params: [..., n, C]
      rows: ...
      small: 3x7 4 70
      case: dims=21 n=4 C=70
      data:
        x: {normal: 1, rows: [0]}
        h_res: {uniform: [0, 0.5], values: [0, 1], stays_float32: true}
        h_out: {normal: 1, rows: [0]}
        h_post: {uniform: [0, 2], values: [0, 2], stays_float32: true}
      variants: ["dims=[3,7]"]
      timed: C=1024 dims=16,128,1024
      cases:
        - 1 4 4096 x=bfloat16 h_out=bfloat16
        - 2048 4 4096 x=bfloat16 h_out=bfloat16
        - 1024 4 4096
    backward:
      op: mhc_post_grad
      doc: |
        The gradients of `mhc_post`.

            x_grad[j] = sum_i h_res[j, i] * out_grad[i]        h_res_grad[j, i] = x[j] . out_grad[i]
            h_out_grad = sum_i h_post[i] * out_grad[i]         h_post_grad[i] = h_out . out_grad[i]
      inputs: [x, h_res, h_out, h_post, out_grad]
      outputs: [x_grad, h_res_grad, h_out_grad, h_post_grad]
      tolerance: {x_grad: *short_sums, h_res_grad: &dots [2.0e-5, 0, 1], h_out_grad: *short_sums, h_post_grad: *dots}
      data_type: x
      cost: {operations: 4 * numel(x) * (n + 1)}
      bench:
        params: [..., n, C]
        small: 3x7 4 70
        cases:
          - 2048 4 4096 x=bfloat16 h_out=bfloat16
          - 1024 4 4096
