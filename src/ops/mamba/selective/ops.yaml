ops:
  selective_scan_fn:
    doc: |
      The Mamba-1 scan.

      Each of the `dim` channels keeps a state h of [N], whose elements decay at their own rates:

          Delta[t] = softplus(delta[t] + delta_bias)        softplus only with delta_softplus
          h[t] = exp(Delta[t] * A) * h[t-1] + Delta[t] * u[t] * B[t]
          out[t] = (h[t] . C[t] + D * u[t]) * silu(z[t])

      `B` and `C` each have one of three forms. All channels share [b, N, L]. Of [b, G, N, L],
      channel d reads group d // (dim / G). [dim, N] is the same for all tokens. `A` is real.

      It is fast with the tokens or the channels of each tensor dense. The arithmetic is float32,
      with subnormals taken as zero. A NaN or an infinity reaches no earlier token's result.
    inputs:
      u: {dtype: &floats [float32, bfloat16, float16], shape: [b, dim, L], doc: The values.}
      delta: {dtype: *floats, shape: like u, sample: [0, 1], doc: The step sizes.}
      A: {dtype: *floats, shape: [dim, N], sample: [-2, 0], doc: The decay rates.}
      B: {dtype: *floats, doc: "The keys: [b, N, L], [b, G, N, L] or [dim, N]. G divides dim."}
      C: {dtype: *floats, doc: "The queries, in any form that `B` may have."}
      D: {dtype: *floats, shape: [dim], optional: true, doc: The skip connection.}
      z: {dtype: *floats, shape: like u, optional: true, doc: The gate.}
      delta_bias: {dtype: *floats, shape: [dim], optional: true, sample: [0, 0.5], doc: Added to `delta`.}
      initial_state: {dtype: *floats, shape: [b, dim, N], optional: true, doc: "h[-1]; by default zero."}
      seq_idx:
        dtype: [int32, int64]
        shape: [b, L]
        optional: true
        sample: counting
        doc: >
          Each token's sequence: not negative, and not decreasing along a row. The state is zero
          where it changes. `initial_state` belongs to a leading sequence numbered 0.
    attrs:
      delta_softplus: {type: bool, default: false, doc: Whether the step sizes go through softplus.}
    outputs:
      out: {dtype: like u, shape: like u, keeps_layout: true, tolerance: &cancels [2.0e-5, 0, 0.1], doc: The result.}
      last_state: {dtype: float32, shape: [b, dim, N], when: return_last_state, tolerance: *cancels, doc: "h[L-1]."}
    signature: [u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state, "*", initial_state, seq_idx]
    data_type: u
    flushes: all
    limits: &limits {N: 65536}
    infer: ow_selective_infer
    check: ow_selective_check
    cost: {unit: float32, operations: 24 * b * dim * L * N} # 12 instructions, 9 of them for the decay
    bench:
      params: &sizes [b, dim, L, N]
      finite: true
      small: &small 2 40 70 6 B=[2,6,70] C=[2,2,6,70] delta_softplus=true
      case: b=2 dim=18 L=277 N=5 G=3 B=[b,G,N,L] C=[b,G,N,L] D=auto z=auto delta_bias=auto delta_softplus=true
      scenarios:
        mamba_130m: b=1 dim=1536 L=2048 N=16 B=[b,N,L] C=[b,N,L]
        shared: B=[b,N,L] C=[b,N,L]
        grouped: G=4 B=[b,G,N,L] C=[b,G,N,L]
        stateful: initial_state=auto return_last_state=true
      data: # each channel has slow and fast elements
        u: {normal: 1, values: [0]}
        delta: {normal: 1, values: [0, -100]}
        A: {uniform: [-1, -0.5], scales: [1, 0.02, 8], stays_float32: true}
        B: {normal: 1}
        C: {normal: 1}
        D: {normal: [1, 0.5], stays_float32: true}
        z: {normal: 1, values: [0, -100]}
        delta_bias: {uniform: [-1, -0.8], scales: [0, 3, 0.5], stays_float32: true}
        initial_state: {normal: 1, stays_float32: true}
      variants:
        - B=[dim,N] C=[b,N,L]
        - B=[b,N,L] C=[dim,N]
        - seq_idx=auto initial_state=auto return_last_state=true
        - b=1 dim=6 L=2100
      timed: b=1 dim=64 N=16 B=[b,N,L] C=[b,N,L] L=64,256,1024
      cases:
        - 1 1536 2048 16 B=[1,16,2048] C=[1,16,2048] D=auto z=auto delta_bias=auto delta_softplus=true
        - >-
          1 1536 2048 16 u=:[1,1,1536] delta=:[1,1,1536] z=:[1,1,3072] out=:[1,1,1536]
          B=[1,16,2048]:[1,1,80] C=[1,16,2048]:[1,1,80] D=auto delta_bias=auto delta_softplus=true
    backward:
      op: selective_scan_fn_grad
      doc: |
        The gradients of `selective_scan_fn`, through `out` and `last_state`.

        It recomputes the states, and keeps one for each chunk of the channels that a thread works on.
      inputs: [u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, out_grad, last_state_grad]
      optional: [last_state_grad]
      attrs: [delta_softplus]
      outputs: [u_grad, delta_grad, A_grad, B_grad, C_grad, D_grad, z_grad, delta_bias_grad, initial_state_grad]
      tolerance:
        u_grad: *cancels
        delta_grad: *cancels
        A_grad: &long_sum [2.0e-5, 0, 1]
        B_grad: *long_sum
        C_grad: *long_sum
        D_grad: *long_sum
        z_grad: *cancels
        delta_bias_grad: *long_sum
        initial_state_grad: *cancels
      signature: [u, delta, A, B, C, out_grad, "*", D, z, delta_bias, initial_state, seq_idx, last_state_grad, delta_softplus]
      data_type: u
      flushes: all
      limits: *limits
      infer: ow_selective_infer
      check: ow_selective_check
      cost: {unit: float32, operations: 62 * b * dim * L * N}
      bench:
        params: *sizes
        finite: true
        small: *small
        cases:
          - 1 1536 512 16 B=[1,16,512] C=[1,16,512] D=auto z=auto delta_bias=auto delta_softplus=true
