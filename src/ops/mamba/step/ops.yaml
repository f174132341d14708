ops:
  selective_state_update:
    doc: |
      One token of the Mamba-2 or Mamba-1 scan, on a state that it updates in place.

          Delta = softplus(dt + dt_bias)                    softplus only with dt_softplus
          state[p,n] = exp(Delta[p] * A[p,n]) * state[p,n] + Delta[p] * x[p] * B[n]
          out[p] = (state[p] . C + D[p] * x[p]) * silu(z[p])

      There is no clamp. Mamba-1 leaves out the H and G axes. For Mamba-2, pass `A` as a view with
      stride 0 along N, which saves N exponentials in each row. The arithmetic is float32, with
      subnormals taken as zero.
    inputs:
      state: {dtype: &floats [float32, bfloat16, float16], in_place: true, tolerance: 2.0e-5, doc: "[n, H, P, N], with n = b unless there are indices."}
      x: {dtype: *floats, doc: "[b, H, P]."}
      dt: {dtype: *floats, shape: like x, doc: The step sizes.}
      A: {dtype: *floats, sample: [-1, 0], doc: "[H, P, N]."}
      B: {dtype: *floats, doc: "[b, G, N], or [b, N] for one group. G divides H."}
      C: {dtype: *floats, shape: like B, doc: The queries.}
      D: {dtype: *floats, optional: true, doc: "[H, P]."}
      z: {dtype: *floats, shape: like x, optional: true, doc: The gate.}
      dt_bias: {dtype: *floats, optional: true, doc: "[H, P]."}
      state_batch_indices: &state_rows
        dtype: [int32, int64]
        shape: [b]
        optional: true
        doc: Each token's row of the states, no row twice. A negative one gives zero output and no update.
    attrs:
      dt_softplus: {type: bool, default: false, doc: Whether the step sizes go through softplus.}
    outputs:
      out: {dtype: like x, shape: like x, tolerance: [2.0e-5, 0, 0.1], doc: The result.}
    signature: [state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices]
    data_type: x
    flushes: all
    infer: ow_selective_state_update_infer
    check: ow_step_check
    cost: {unit: float32, operations: 5 * numel(state)}
    bench:
      params: []
      finite: true
      small: state=[2,4,24,20] x=[2,4,24] A=[4,24,20] B=[2,2,20] dt_softplus=true
      case: b=5 H=6 P=24 G=3 N=20 state=[b,H,P,N] x=[b,H,P] A=[H,P,N] B=[b,G,N] D=[H,P] dt_bias=[H,P] dt_softplus=true
      scenarios:
        mamba1: state=[b,H*P,N] x=[b,H*P] A=[H*P,N] B=[b,N] D=[H*P] z=auto dt_bias=[H*P]
        pooled: state=[b+2,H,P,N] state_batch_indices=auto
      data:
        state: &state {normal: 1, stays_float32: true}
        x: &values {normal: 1, rows: [0]}
        dt: {normal: 1, values: [0, -100]}
        A: {uniform: [-1, -0.2], scales: [0, 0.05, 8], stays_float32: true}
        B: &plain {normal: 1}
        C: *plain
        D: &skip {normal: [1, 0.5], stays_float32: true}
        z: &gate {normal: 1, values: [0, -100]}
        dt_bias: {uniform: [-1, -0.5], scales: [0, 3, 0.5], stays_float32: true}
      variants: ["B=[b,N]"]
      timed: &timed H=8 P=64 G=1 N=128 b=1,4,16
      cases:
        - state=[16,64,64,128] x=[16,64,64] A=[64,64,128]:[1,0,0] B=[16,1,128] D=[64,64]:[1,0] dt_softplus=true
        - state=[16,8192,16] x=[16,8192] A=[8192,16] B=[16,16] D=[8192] z=auto dt_bias=[8192] dt_softplus=true

  mamba3_step:
    doc: |
      One token of `mamba3_siso_combined` or, with `MIMO_V`, of `mamba3_mimo`, on states that it
      updates in place.

      The arguments are those of the scan without the S axis. The four states have n = b rows,
      unless there are indices.
    inputs:
      Q: {dtype: *floats, doc: "[b, G, N], or [b, R, G, N] with `MIMO_V`."}
      K: {dtype: *floats, shape: like Q, doc: The keys.}
      V: {dtype: *floats, shape: [b, H, P], doc: The values.}
      ADT: {dtype: *floats, shape: [b, H], sample: [-0.5, 0], doc: "The logarithms of the decays, at most 0."}
      DT: {dtype: *floats, shape: like ADT, sample: [0, 1], doc: The step sizes.}
      Trap: {dtype: *floats, shape: like ADT, doc: "The trapezoid's weights, before the sigmoid."}
      Q_bias: {dtype: *floats, doc: "[H, N], or [H, R, N] with `MIMO_V`."}
      K_bias: {dtype: *floats, shape: like Q_bias, doc: Added to the keys.}
      Angles: {dtype: *floats, shape: [b, H, Na], doc: "The turning rates, before tanh. Na is at most N / 2."}
      angle_state: {dtype: float32, shape: [n, H, Na], in_place: true, tolerance: [2.0e-5, 0, 1], doc: theta.}
      ssm_state: {dtype: *floats, shape: [n, H, P, N], in_place: true, tolerance: 2.0e-5, doc: h.}
      k_state: {dtype: *floats, in_place: true, tolerance: 2.0e-5, doc: "[n, H, N], or [n, R, H, N] with `MIMO_V`."}
      v_state: {dtype: *floats, shape: [n, H, P], in_place: true, doc: The last V.}
      D: {dtype: *floats, shape: [H], optional: true, doc: The skip connection.}
      Z: {dtype: *floats, shape: like V, optional: true, doc: The gate.}
      MIMO_V: {dtype: *floats, shape: [H, R, P], optional: true, doc: Spreads the values over the ranks.}
      MIMO_Z: {dtype: *floats, shape: [H, R, P], optional: true, doc: Spreads the gate; by default ones.}
      MIMO_Out: {dtype: *floats, shape: [H, R, P], optional: true, doc: "Sums the ranks. Without it, `out` is o."}
      outproj_norm_weight: {dtype: *floats, shape: [H, P], optional: true, doc: The gain of the fused norm; by default ones.}
      state_batch_indices: *state_rows
    attrs:
      fuse_pregate_headwise_rms_norm: {type: bool, default: false, doc: Whether each head is normalised before the gate.}
      outproj_norm_eps: {type: float, default: 1.0e-5, min: 0, doc: Added to the mean square.}
      trap_after_sigmoid: {type: bool, default: false, since: 2, doc: Whether `Trap` is lambda itself.}
    outputs:
      out: {dtype: like V, tolerance: [2.0e-5, 0, 0.1], doc: "[b, H, P], or [b, R, H, P] with `MIMO_V` but without `MIMO_Out`."}
    signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, angle_state, ssm_state, k_state, v_state, D, Z, "*", MIMO_V, MIMO_Z, MIMO_Out, state_batch_indices, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps, trap_after_sigmoid]
    flat: {outproj_norm_weight: V}
    data_type: V
    flushes: all
    limits: {H: 1048576, P: 65536, N: 65536, R: 256}
    infer: ow_mamba3_step_infer
    check: ow_step_check
    cost: {unit: float32, operations: 7 * b * H * P * N}
    bench:
      params: [b, H, P, N]
      finite: true
      small: 2 4 24 20 n=2 Na=5 Q=[2,2,20] Q_bias=[4,20] k_state=[2,4,20]
      case: b=7 H=6 P=24 G=3 N=20 n=b Na=N//4 Q=[b,G,N] Q_bias=[H,N] k_state=[n,H,N] D=auto Z=auto
      scenarios:
        mimo: R=4 Q=[b,R,G,N] Q_bias=[H,R,N] k_state=[n,R,H,N] MIMO_V=auto MIMO_Z=auto MIMO_Out=auto
        pooled: n=b+2 state_batch_indices=auto
      data:
        Q: *plain
        K: *plain
        V: *values
        ADT: {uniform: [-1, 0], scales: [1, 0.01, 4], values: [0], stays_float32: true}
        DT: &steps {uniform: [0, 1], values: [0], stays_float32: true}
        Trap: {normal: 2, values: [100, -100]}
        Q_bias: &weights {normal: [0.5, 0.5], stays_float32: true}
        K_bias: *weights
        Angles: &rates {normal: 1, values: [0, 100, -100]}
        angle_state: {uniform: [0, 6.28], stays_float32: true}
        ssm_state: *state
        k_state: *plain
        v_state: *plain
        D: *skip
        Z: *gate
        MIMO_V: &spreads {normal: [0.25, 0.25], stays_float32: true}
        MIMO_Z: {uniform: [0.1, 1.5], stays_float32: true}
        MIMO_Out: *spreads
        outproj_norm_weight: *weights
      variants:
        - fuse_pregate_headwise_rms_norm=true outproj_norm_weight=auto
        - mimo fuse_pregate_headwise_rms_norm=true outproj_norm_eps=0.1
        - mimo MIMO_Z=none MIMO_Out=none
        - Na=N//2
      timed: *timed
      cases:
        - 16 64 64 128 n=16 Na=32 Q=[16,1,128] Q_bias=[64,128] k_state=[16,64,128] D=auto Z=auto

  mamba3_rotate:
    doc: |
      The first half of a Mamba-3 step, for ports that have a kernel of its own for it.

          theta = angle_state + pi * tanh(angle_proj) * dt
          q_out = rot(q + bias_q)    k_out = rot(k + bias_k)

      rot turns components (2n, 2n+1) by theta[n], or (n, n + N/2) without `rotate_pairwise`.
      Unlike `mamba3_step`, it does not reduce theta modulo 2 pi. The arithmetic is float32.
    inputs:
      q: {dtype: *floats, shape: [b, R, H, N], doc: The queries. N is even.}
      k: {dtype: *floats, shape: like q, doc: The keys.}
      angle_state: {dtype: *floats, shape: [b, H, Na], doc: The last theta. Na is at most N / 2.}
      angle_proj: {dtype: *floats, shape: like angle_state, doc: "The turning rates, before tanh."}
      dt: {dtype: *floats, shape: [b, H], sample: [0, 1], doc: The step sizes.}
      bias_q: {dtype: *floats, shape: [R, H, N], optional: true, doc: Added to the queries.}
      bias_k: {dtype: *floats, shape: [R, H, N], optional: true, doc: Added to the keys.}
    attrs:
      conjugate: {type: bool, default: false, doc: Whether rot turns by -theta.}
      rotate_pairwise: {type: bool, default: true, doc: "Whether pairs are neighbours, as in the SISO scan."}
    outputs:
      q_out: {dtype: like q, shape: like q, tolerance: &turned [4.0e-6, 0, 1], doc: The turned queries.}
      k_out: {dtype: like k, shape: like q, tolerance: *turned, doc: The turned keys.}
      theta: {dtype: like angle_state, shape: like angle_state, tolerance: *turned, doc: The next angles.}
    data_type: q
    limits: {N: 65536}
    infer: ow_mamba3_rotate_infer
    cost: {unit: float32, operations: 8 * numel(q)}
    bench:
      params: [b, R, H, N, Na]
      finite: true
      small: 2 3 4 44 19 bias_q=auto bias_k=auto
      case: b=2 R=3 H=4 N=20 Na=N//4 bias_q=auto bias_k=auto
      scenarios:
        mimo: rotate_pairwise=false
      data:
        q: *values
        k: *values
        angle_state: {normal: 10, values: [0], stays_float32: true}
        angle_proj: *rates
        dt: *steps
        bias_q: *weights
        bias_k: *weights
      variants: [Na=N//2]
      timed: R=4 H=32 N=128 b=1,4,16
      cases:
        - 16 4 64 128 32 bias_q=auto bias_k=auto rotate_pairwise=false
