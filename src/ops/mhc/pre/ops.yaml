doc: Manifold-constrained hyper-connections (mHC), which make the residual of DeepSeek-V4 several streams.

ops:
  mhc_pre_sinkhorn:
    doc: |
      The start of a hyper-connection: collapses a token's streams into the input of a sublayer, and
      gives the weights with which `mhc_post` mixes them afterwards.

          inv_rms = 1 / sqrt(mean(x^2) + norm_eps)        over all n * C values of the token
          mixes = inv_rms * phi . vec(x)                  in three parts, of n, n and n * n
          pre, post, res = alpha[part] * mixes + bias
          h_in = sum_i (sigmoid(pre[i]) + hc_eps) * x[i]
          h_post = 2 * sigmoid(post)
          h_res = softmax of each row of res, + hc_eps

      Then come the 2 * num_iters - 1 steps of Sinkhorn's iteration, on the columns first and last,
      and on the rows in between. Each divides the columns or rows of `h_res` by their sums + hc_eps.
      All steps run, whether or not it has converged.

      Everything is computed in float32, also under autocast. A token's results have the same bits
      in any batch.
    inputs:
      x: &x {dtype: &floats [float32, bfloat16, float16], shape: [..., n, C], doc: The n streams of each token. Neither n nor C may be 0.}
      phi: {dtype: *floats, shape: [R, K], sample: &small [-0.2, 0.2], doc: "The projection, with R = 2 n + n * n and K = n * C. transformers calls it `fn`."}
      alpha: {dtype: *floats, shape: [3], sample: &scales [0.3, 1.5], doc: "A factor for each part. transformers calls it `scale`."}
      bias: {dtype: *floats, shape: [R], doc: "transformers calls it `base`."}
    attrs:
      hc_mult: {type: int, none: 0, min: 0, doc: "Unless 0, it must be n."}
      num_iters: {type: int, default: 20, min: 1, max: 1000, doc: How often the columns are normalised.}
      hc_eps: {type: float, default: 1.0e-6, min: 0, doc: Keeps weights and divisors above 0.}
      norm_eps: &norm_eps {type: float, default: 1.0e-6, min: 0, doc: Added to the mean square.}
    outputs:
      h_in: {dtype: like x, shape: [..., C], tolerance: &sums [2.0e-5, 0, 1], doc: The sublayer's input.}
      h_post: {dtype: float32, shape: [..., n], tolerance: *sums, doc: How much of the sublayer's output goes to each stream.}
      h_res: {dtype: float32, shape: [..., n, n], tolerance: *sums, doc: "How much of each stream goes to each: a row per source."}
      mixes: {dtype: float32, shape: [..., R], intermediate: true, tolerance: *sums, doc: The normalised projection.}
      inv_rms: &inv_rms {dtype: float32, shape: [...], intermediate: true, sample: [0.5, 2], tolerance: 2.0e-6, doc: The factor of the norm.}
    data_type: x
    limits: &limits {n: 16, C: 16777216}
    shares: mhc_pre
    infer: ow_mhc_pre_infer
    cost: {unit: float32, operations: 2 * numel(x) * (R + 2)}
    bench:
      params: &params [..., n, C, R, K]
      rows: ...
      finite: true # an infinite token has inv_rms = 0, and its sums may or may not be infinite
      small: 3x7 4 70 24 280
      case: dims=21 n=4 C=70 R=2*n+n*n K=n*C
      # The last alpha is large, so that the iteration is far from converged and each step counts.
      data: &data
        x: {normal: 1, rows: [0]}
        phi: {normal: 1, fan_in: 1, stays_float32: true}
        alpha: {uniform: [0.7, 1], scales: [0, 1, 4], stays_float32: true}
        bias: {normal: 1, stays_float32: true}
      variants: ["dims=[3,7]", num_iters=1, num_iters=3, hc_eps=0.01, norm_eps=0.01]
      timed: &timed C=1024 dims=16,128,1024
      cases:
        - 1 4 4096 24 16384 x=bfloat16
        - 1024 4 4096 24 16384 x=bfloat16
        - 1024 4 4096 24 16384
    backward:
      op: mhc_pre_sinkhorn_grad
      doc: |
        The gradients of `mhc_pre_sinkhorn`, through every step of the iteration, from the `mixes` and
        `inv_rms` that it saved. Those of the parameters add up the tokens in their order.
      inputs: [x, phi, alpha, bias, mixes, inv_rms, h_in_grad, h_post_grad, h_res_grad]
      attrs: [num_iters, hc_eps]
      outputs: [x_grad, phi_grad, alpha_grad, bias_grad]
      tolerance: &gradients {x_grad: *sums, phi_grad: *sums, alpha_grad: [1.0e-4, 0, 1], bias_grad: *sums}
      data_type: x
      shares: mhc_pre
      infer: ow_mhc_pre_infer
      cost: {unit: float32, operations: 4 * numel(x) * (R + 2)}
      bench:
        params: *params
        finite: true
        small: 3x7 4 70 24 280
        cases:
          - 1024 4 4096 24 16384 x=bfloat16
          - 1024 4 4096 24 16384

  mhc_head:
    doc: |
      Collapses a token's streams after the last layer. It is `mhc_pre_sinkhorn` with the first part alone.

          mixes = phi . vec(x) / sqrt(mean(x^2) + norm_eps)
          h_in = sum_i (sigmoid(alpha * mixes[i] + bias[i]) + hc_eps) * x[i]
    inputs:
      x: *x
      phi: {dtype: *floats, shape: [n, K], sample: *small, doc: "The projection, with K = n * C. transformers calls it `hc_fn`."}
      alpha: {dtype: *floats, shape: [1], sample: *scales, doc: "transformers calls it `hc_scale`."}
      bias: {dtype: *floats, shape: [n], doc: "transformers calls it `hc_base`."}
    attrs:
      hc_eps: {type: float, default: 1.0e-6, min: 0, doc: Keeps the weights above 0.}
      norm_eps: *norm_eps
    outputs:
      h_in: {dtype: like x, shape: [..., C], tolerance: *sums, doc: The input of the last norm.}
      mixes: {dtype: float32, shape: [..., n], intermediate: true, tolerance: *sums, doc: The normalised projection.}
      inv_rms: *inv_rms
    data_type: x
    limits: *limits
    shares: mhc_pre
    infer: ow_mhc_pre_infer
    cost: {unit: float32, operations: 2 * numel(x) * (n + 2)}
    bench:
      params: [..., n, C, K]
      rows: ...
      finite: true
      small: 3x7 4 70 280
      case: dims=21 n=4 C=70 K=n*C
      data: *data
      variants: ["dims=[3,7]", hc_eps=0.01, norm_eps=0.01]
      timed: *timed
      cases:
        - 2048 4 4096 16384 x=bfloat16
    backward:
      op: mhc_head_grad
      doc: The gradients of `mhc_head`, from the `mixes` and `inv_rms` that it saved.
      inputs: [x, phi, alpha, bias, mixes, inv_rms, h_in_grad]
      attrs: [hc_eps]
      outputs: [x_grad, phi_grad, alpha_grad, bias_grad]
      tolerance: *gradients
      data_type: x
      shares: mhc_pre
      infer: ow_mhc_pre_infer
      cost: {unit: float32, operations: 4 * numel(x) * (n + 2)}
      bench:
        params: [..., n, C, K]
        finite: true
        small: 3x7 4 70 280
        cases:
          - 2048 4 4096 16384 x=bfloat16
