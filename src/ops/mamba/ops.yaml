doc: >
  The Mamba-2 and Mamba-3 scans, their one-token steps, the convolution and norm around them, and
  the steps of Mamba-3's backward pass on its decays.

ops:
  mamba_chunk_scan_combined:
    doc: |
      The Mamba-2 scan.

      Each head keeps a state h of [P, N], and reads the B and C of group head // (H / G):

          Delta[t] = clamp(softplus(dt[t] + dt_bias), dt_limit)     softplus only with dt_softplus
          h[t] = exp(Delta[t] * A) * h[t-1] + Delta[t] * outer(x[t], B[t])
          out[t] = (h[t] . C[t] + D * x[t]) * silu(z[t])

      The default limits turn a negative Delta into 0. The arithmetic is float32, with subnormals
      taken as zero. A NaN or an infinity reaches no earlier token's result.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [b, S, H, P], doc: The values.}
      dt: {dtype: *floats, shape: [b, S, H], doc: The step sizes.}
      A: {dtype: *floats, shape: [H], sample: [-1, 0], doc: "The decay rates, at most 0."}
      B: {dtype: *floats, shape: [b, S, G, N], doc: The keys. G divides H.}
      C: {dtype: *floats, shape: like B, doc: The queries.}
      D: {dtype: *floats, optional: true, doc: "[H] or [H, P]: the skip connection."}
      z: {dtype: *floats, shape: like x, optional: true, doc: The gate.}
      dt_bias: {dtype: *floats, shape: [H], optional: true, doc: Added to `dt`.}
      initial_states: {dtype: *floats, shape: [b, H, P, N], optional: true, doc: "h[-1]; by default zero."}
      seq_idx:
        dtype: &indices [int32, int64]
        shape: [b, S]
        optional: true
        sample: counting
        doc: >
          Each token's sequence: not negative, and not decreasing along a row. The state is zero
          where it changes. `initial_states` belongs to a leading sequence numbered 0.
      cu_seqlens:
        dtype: *indices
        shape: [edges]
        optional: true
        doc: Where each sequence starts, then S, for b = 1. It only selects `varlen_states`.
    attrs:
      chunk_size: &any_chunk {type: int, default: 64, min: 1, doc: Has no effect; the library chooses its own.}
      dt_softplus: &dt_softplus {type: bool, default: false, doc: Whether the step sizes go through softplus.}
      dt_min: {type: float, none: 0, pair: dt_limit, doc: The smallest Delta.}
      dt_max: {type: float, none: .inf, pair: dt_limit, doc: The largest Delta.}
      state_dtype: {type: dtype, choices: *floats, none: float32, doc: Has no effect; states are float32.}
    outputs:
      out: {dtype: like x, shape: like x, tolerance: 2.0e-5, doc: The result.}
      final_states: {dtype: float32, shape: [b, H, P, N], when: return_final_states, tolerance: 2.0e-5, doc: "h[S-1]."}
      varlen_states:
        dtype: float32
        shape: [n, H, P, N]
        when: return_varlen_states
        tolerance: 2.0e-5
        doc: The last state of each sequence of `cu_seqlens`, or else of each row; zero for an empty one. It has no gradient.
    signature: [x, dt, A, B, C, chunk_size, D, z, dt_bias, initial_states, seq_idx, cu_seqlens, dt_softplus, dt_limit, return_final_states, return_varlen_states, state_dtype]
    data_type: x
    shares: scan
    flushes: all
    limits: &scan_limits {H: 1048576, P: 65536, N: 65536}
    infer: ow_scan_infer
    check: ow_scan_check
    cost: {unit: float32, operations: 2 * b * S * (H * P * (2 * N + 32) + 32 * G * N)}
    bench:
      params: &scan_sizes [b, S, H, P, G, N]
      finite: true
      small: 2 70 4 24 2 20 D=[4] dt_softplus=true final_states=auto
      case: b=2 S=70 H=4 P=24 G=1 N=20 D=[H] dt_bias=auto dt_softplus=true
      scenarios:
        mamba2_130m: b=1 S=2048 H=24 P=64 G=1 N=128
        stateful: initial_states=auto return_final_states=true
      cases:
        - 1 2048 24 64 1 128 D=[24] dt_softplus=true
    backward:
      op: mamba_chunk_scan_combined_grad
      doc: |
        The gradients of `mamba_chunk_scan_combined`.

        It recomputes the states, and keeps one for each chunk of the heads that a thread works on.
        The clamp passes no gradient strictly outside its limits.
      inputs: [x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx, out_grad, final_states_grad]
      optional: [final_states_grad]
      attrs: [dt_softplus, dt_min, dt_max]
      outputs: [x_grad, dt_grad, A_grad, B_grad, C_grad, D_grad, z_grad, dt_bias_grad, initial_states_grad]
      tolerance:
        x_grad: 2.0e-5
        dt_grad: &cancels [2.0e-5, 0, 1]
        A_grad: *cancels
        B_grad: 2.0e-5
        C_grad: 2.0e-5
        D_grad: *cancels
        z_grad: 2.0e-5
        dt_bias_grad: *cancels
        initial_states_grad: 2.0e-5
      signature: [x, dt, A, B, C, out_grad, "*", D, z, dt_bias, initial_states, seq_idx, final_states_grad, dt_softplus, dt_limit]
      data_type: x
      shares: scan_grad
      flushes: all
      infer: ow_scan_infer
      check: ow_scan_check
      cost: {unit: float32, operations: 2 * b * S * (H * P * (5 * N + 64) + 96 * G * N)}
      bench:
        params: *scan_sizes
        finite: true
        small: 2 70 4 24 2 20 D=[4] dt_softplus=true
        cases:
          - 1 512 24 64 1 128 D=[24] dt_softplus=true

  mamba3_siso_combined:
    doc: |
      The Mamba-3 scan with one input and one output for each token.

      Each head keeps angles theta and a state h of [P, N], and reads the Q and K of group
      head // (H / G). rot turns components (2n, 2n+1) by theta[n]; lambda = sigmoid(Trap).

          theta[t] = (theta[t-1] + pi * tanh(Angles[t]) * DT[t]) mod 2 pi
          q[t] = rot(Q[t] + Q_bias)    k[t] = rot(K[t] + K_bias)    X[t] = outer(V[t], k[t])
          h[t] = exp(ADT[t]) * (h[t-1] + (1 - lambda[t]) * DT[t] * X[t-1]) + lambda[t] * DT[t] * X[t]
          u[t] = h[t] . q[t] + D * V[t]
          out[t] = u[t] * silu(Z[t])

      The fused norm turns u into u / sqrt(mean(u^2) + eps) * outproj_norm_weight before the gate.
      The state after token t is (theta[t], h[t], k[t], V[t]), and starts as zero. There are n = b
      sequences, or those of `cu_seqlens`. The arithmetic is that of `mamba_chunk_scan_combined`.
    inputs:
      Q: {dtype: *floats, shape: [b, S, G, N], doc: The queries. G divides H.}
      K: &K {dtype: *floats, shape: like Q, doc: The keys.}
      V: &V {dtype: *floats, shape: [b, S, H, P], doc: The values.}
      ADT: &ADT {dtype: *floats, shape: [b, H, S], sample: [-0.5, 0], doc: "The logarithms of the decays, at most 0."}
      DT: &DT {dtype: *floats, shape: like ADT, sample: [0, 1], doc: The step sizes.}
      Trap: &Trap {dtype: *floats, shape: like ADT, doc: "The trapezoid's weights, before the sigmoid."}
      Q_bias: {dtype: *floats, shape: [H, N], doc: Added to the queries.}
      K_bias: &K_bias {dtype: *floats, shape: like Q_bias, doc: Added to the keys.}
      Angles: {dtype: *floats, shape: [b, S, H, Na], doc: "The turning rates, before tanh. Na is at most N / 2."}
      D: &D {dtype: *floats, shape: [H], optional: true, doc: The skip connection.}
      Z: &Z {dtype: *floats, shape: like V, optional: true, doc: The gate.}
      cu_seqlens: &packed
        dtype: *indices
        shape: [edges]
        optional: true
        doc: Where each sequence starts, then S, for b = 1. Each has its own state.
      angle_state: &angle_state {dtype: *floats, shape: [n, H, Na], optional: true, doc: "theta[-1]."}
      ssm_state: &ssm_state {dtype: *floats, shape: [n, H, P, N], optional: true, doc: "h[-1]."}
      k_state: {dtype: *floats, shape: [n, H, N], optional: true, doc: "k[-1]."}
      v_state: &v_state {dtype: *floats, shape: [n, H, P], optional: true, doc: "V[-1]."}
      outproj_norm_weight: &norm_weight {dtype: *floats, shape: [H, P], optional: true, doc: The gain of the fused norm; by default ones.}
    attrs:
      chunk_size: *any_chunk
      fuse_pregate_headwise_rms_norm: &fuse_norm {type: bool, default: false, doc: Whether each head is normalised before the gate.}
      outproj_norm_eps: &norm_eps {type: float, default: 1.0e-5, min: 0, doc: Added to the mean square.}
    outputs:
      out: {dtype: like V, shape: like V, tolerance: 2.0e-5, doc: The result.}
      final_angle_state: &final_angle {dtype: float32, shape: [n, H, Na], when: return_final_states, tolerance: [2.0e-5, 0, 1], doc: "The last theta, in [0, 2 pi)."}
      final_ssm_state: &final_ssm {dtype: float32, shape: [n, H, P, N], when: return_final_states, tolerance: 2.0e-5, doc: The last h.}
      final_k_state: {dtype: float32, shape: [n, H, N], when: return_final_states, tolerance: 2.0e-5, doc: The last k.}
      final_v_state: &final_v {dtype: float32, shape: [n, H, P], when: return_final_states, doc: The last V.}
    signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, "*", chunk_size, cu_seqlens, angle_state, ssm_state, k_state, v_state, return_final_states, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps]
    data_type: V
    shares: scan
    flushes: all
    limits: *scan_limits
    infer: ow_scan_infer
    check: ow_scan_check
    cost: {unit: float32, operations: 2 * b * S * H * (2 * P * N + 32 * (P + N))}
    bench:
      params: *scan_sizes
      finite: true
      small: 2 70 4 24 2 20 Na=5 n=2 D=auto Z=auto final_ssm_state=auto
      case: b=2 S=70 H=4 P=24 G=1 N=20 Na=N//4 n=b D=auto Z=auto
      scenarios:
        stateful: angle_state=auto ssm_state=auto k_state=auto v_state=auto return_final_states=true
      cases:
        - 1 1024 24 64 1 128 Na=32 D=auto Z=auto
    backward:
      op: mamba3_siso_combined_grad
      doc: The gradients of `mamba3_siso_combined`. It recomputes the states, and keeps one for each chunk.
      inputs: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, cu_seqlens, angle_state, ssm_state, k_state, v_state, outproj_norm_weight, out_grad, final_angle_state_grad, final_ssm_state_grad, final_k_state_grad, final_v_state_grad]
      optional: &final_grads [final_angle_state_grad, final_ssm_state_grad, final_k_state_grad, final_v_state_grad]
      attrs: [fuse_pregate_headwise_rms_norm, outproj_norm_eps]
      outputs: [Q_grad, K_grad, V_grad, ADT_grad, DT_grad, Trap_grad, Q_bias_grad, K_bias_grad, Angles_grad, D_grad, Z_grad, angle_state_grad, ssm_state_grad, k_state_grad, v_state_grad, outproj_norm_weight_grad]
      tolerance: {Q_grad: *cancels, K_grad: *cancels, V_grad: 2.0e-5, ADT_grad: *cancels, DT_grad: *cancels, Trap_grad: *cancels, Q_bias_grad: *cancels, K_bias_grad: *cancels, Angles_grad: *cancels, D_grad: *cancels, Z_grad: 2.0e-5, angle_state_grad: *cancels, ssm_state_grad: 2.0e-5, k_state_grad: 2.0e-5, v_state_grad: 2.0e-5, outproj_norm_weight_grad: 2.0e-5}
      signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, out_grad, "*", D, Z, cu_seqlens, angle_state, ssm_state, k_state, v_state, outproj_norm_weight, final_angle_state_grad, final_ssm_state_grad, final_k_state_grad, final_v_state_grad, fuse_pregate_headwise_rms_norm, outproj_norm_eps]
      data_type: V
      shares: scan_grad
      flushes: all
      infer: ow_scan_infer
      check: ow_scan_check
      cost: {unit: float32, operations: 2 * b * S * H * (6 * P * N + 96 * (P + N))}
      bench:
        params: *scan_sizes
        finite: true
        small: 2 70 4 24 2 20 Na=5 n=2 D=auto Z=auto ssm_state=auto
        cases:
          - 1 512 16 64 1 128 Na=32 D=auto Z=auto

  mamba3_mimo:
    doc: |
      The Mamba-3 scan with R inputs and outputs for each token.

      It is `mamba3_siso_combined` with a rank r on q, k, v and u, and with rot turning components
      (n, n + N/2):

          v[t,r] = V[t] * MIMO_V[r]             X[t] = sum over r of outer(v[t,r], k[t,r])
          u[t,r] = h[t] . q[t,r] + D * v[t,r]   o[t,r] = u[t,r] * silu(Z[t] * MIMO_Z[r])
          out[t] = sum over r of o[t,r] * MIMO_Out[r]

      The state holds V itself, without MIMO_V.
    inputs:
      Q: {dtype: *floats, shape: [b, S, R, G, N], doc: The queries. G divides H.}
      K: *K
      V: *V
      ADT: *ADT
      DT: *DT
      Trap: *Trap
      Q_bias: {dtype: *floats, shape: [H, R, N], doc: Added to the queries.}
      K_bias: *K_bias
      Angles: {dtype: *floats, shape: [b, S, H, Na], doc: "The turning rates, before tanh. Na is N / rotary_dim_divisor."}
      D: *D
      Z: *Z
      MIMO_V: {dtype: *floats, shape: [H, R, P], doc: Spreads the values over the ranks.}
      MIMO_Z: &MIMO_Z {dtype: *floats, shape: [H, R, P], optional: true, doc: Spreads the gate; by default ones.}
      MIMO_Out: &MIMO_Out {dtype: *floats, shape: [H, R, P], optional: true, doc: "Sums the ranks. Without it, `out` is o."}
      cu_seqlens: *packed
      angle_state: *angle_state
      ssm_state: *ssm_state
      k_state: {dtype: *floats, shape: [n, R, H, N], optional: true, doc: "k[-1]."}
      v_state: *v_state
      outproj_norm_weight: *norm_weight
    attrs:
      rotary_dim_divisor: &divisor {type: int, default: 4, min: 2, max: 4, doc: "N / Na: 2 or 4."}
      chunk_size: *any_chunk
      fuse_pregate_headwise_rms_norm: *fuse_norm
      outproj_norm_eps: *norm_eps
    outputs:
      out: {dtype: like V, tolerance: 2.0e-5, doc: "[b, S, H, P], or [b, S, R, H, P] without `MIMO_Out`."}
      final_angle_state: *final_angle
      final_ssm_state: *final_ssm
      final_k_state: {dtype: float32, shape: [n, R, H, N], when: return_final_states, tolerance: 2.0e-5, doc: The last k.}
      final_v_state: *final_v
    signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, "*", MIMO_V, MIMO_Z, MIMO_Out, rotary_dim_divisor, chunk_size, cu_seqlens, angle_state, ssm_state, k_state, v_state, return_final_states, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps]
    data_type: V
    shares: scan
    flushes: all
    limits: {H: 1048576, P: 65536, N: 65536, R: 256}
    infer: ow_scan_infer
    check: ow_scan_check
    cost: {unit: float32, operations: 2 * b * S * R * H * (2 * P * N + 32 * (P + N))}
    bench:
      params: &mimo_sizes [b, S, R, H, P, G, N]
      finite: true
      small: 2 30 3 4 24 2 20 Na=5 n=2 D=auto Z=auto MIMO_Z=auto MIMO_Out=auto final_k_state=auto
      case: b=2 S=30 R=3 H=4 P=24 G=1 N=20 Na=N//rotary_dim_divisor n=b D=auto Z=auto MIMO_Z=auto MIMO_Out=auto
      scenarios:
        stateful: angle_state=auto ssm_state=auto k_state=auto v_state=auto return_final_states=true
      cases:
        - 1 512 4 16 64 1 128 Na=32 D=auto Z=auto MIMO_Z=auto MIMO_Out=auto
    backward:
      op: mamba3_mimo_grad
      doc: The gradients of `mamba3_mimo`. It recomputes the states, and keeps one for each chunk.
      inputs: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, MIMO_V, MIMO_Z, MIMO_Out, cu_seqlens, angle_state, ssm_state, k_state, v_state, outproj_norm_weight, out_grad, final_angle_state_grad, final_ssm_state_grad, final_k_state_grad, final_v_state_grad]
      optional: *final_grads
      attrs: [rotary_dim_divisor, fuse_pregate_headwise_rms_norm, outproj_norm_eps]
      outputs: [Q_grad, K_grad, V_grad, ADT_grad, DT_grad, Trap_grad, Q_bias_grad, K_bias_grad, Angles_grad, D_grad, Z_grad, MIMO_V_grad, MIMO_Z_grad, MIMO_Out_grad, angle_state_grad, ssm_state_grad, k_state_grad, v_state_grad, outproj_norm_weight_grad]
      tolerance: {Q_grad: *cancels, K_grad: *cancels, V_grad: 2.0e-5, ADT_grad: *cancels, DT_grad: *cancels, Trap_grad: *cancels, Q_bias_grad: *cancels, K_bias_grad: *cancels, Angles_grad: *cancels, D_grad: *cancels, Z_grad: 2.0e-5, MIMO_V_grad: *cancels, MIMO_Z_grad: 2.0e-5, MIMO_Out_grad: 2.0e-5, angle_state_grad: *cancels, ssm_state_grad: 2.0e-5, k_state_grad: 2.0e-5, v_state_grad: 2.0e-5, outproj_norm_weight_grad: 2.0e-5}
      signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, out_grad, "*", D, Z, MIMO_V, MIMO_Z, MIMO_Out, cu_seqlens, angle_state, ssm_state, k_state, v_state, outproj_norm_weight, final_angle_state_grad, final_ssm_state_grad, final_k_state_grad, final_v_state_grad, rotary_dim_divisor, fuse_pregate_headwise_rms_norm, outproj_norm_eps]
      data_type: V
      shares: scan_grad
      flushes: all
      infer: ow_scan_infer
      check: ow_scan_check
      cost: {unit: float32, operations: 2 * b * S * R * H * (6 * P * N + 96 * (P + N))}
      bench:
        params: *mimo_sizes
        finite: true
        small: 2 30 3 4 24 2 20 Na=5 n=2 D=auto Z=auto MIMO_Z=auto MIMO_Out=auto out_grad=[2,30,4,24]
        cases:
          - 1 256 4 8 64 1 128 Na=32 D=auto Z=auto MIMO_Z=auto MIMO_Out=auto out_grad=[1,256,8,64]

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
      state: {dtype: *floats, in_place: true, tolerance: 2.0e-5, doc: "[n, H, P, N], with n = b unless there are indices."}
      x: {dtype: *floats, doc: "[b, H, P]."}
      dt: {dtype: *floats, shape: like x, doc: The step sizes.}
      A: {dtype: *floats, sample: [-1, 0], doc: "[H, P, N]."}
      B: {dtype: *floats, doc: "[b, G, N]. G divides H."}
      C: {dtype: *floats, shape: like B, doc: The queries.}
      D: {dtype: *floats, optional: true, doc: "[H, P]."}
      z: {dtype: *floats, shape: like x, optional: true, doc: The gate.}
      dt_bias: {dtype: *floats, optional: true, doc: "[H, P]."}
      state_batch_indices: &state_rows
        dtype: *indices
        shape: [b]
        optional: true
        doc: Each token's row of the states, no row twice. A negative one gives zero output and no update.
    attrs:
      dt_softplus: *dt_softplus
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
      case: b=2 H=4 P=24 G=1 N=20 state=[b,H,P,N] x=[b,H,P] A=[H,P,N] B=[b,G,N] D=[H,P] dt_bias=[H,P] dt_softplus=true
      cases:
        - state=[16,64,64,128] x=[16,64,64] A=[64,64,128]:[1,0,0] B=[16,1,128] D=[64,64]:[1,0] dt_softplus=true

  mamba3_step:
    doc: |
      One token of `mamba3_siso_combined` or, with `MIMO_V`, of `mamba3_mimo`, on states that it
      updates in place.

      The arguments are those of the scan without the S axis. The four states have n = b rows,
      unless there are indices.
    inputs:
      Q: {dtype: *floats, doc: "[b, G, N], or [b, R, G, N] with `MIMO_V`."}
      K: *K
      V: {dtype: *floats, shape: [b, H, P], doc: The values.}
      ADT: {dtype: *floats, shape: [b, H], sample: [-0.5, 0], doc: "The logarithms of the decays, at most 0."}
      DT: *DT
      Trap: *Trap
      Q_bias: {dtype: *floats, doc: "[H, N], or [H, R, N] with `MIMO_V`."}
      K_bias: *K_bias
      Angles: {dtype: *floats, shape: [b, H, Na], doc: "The turning rates, before tanh. Na is at most N / 2."}
      angle_state: {dtype: float32, shape: [n, H, Na], in_place: true, tolerance: [2.0e-5, 0, 1], doc: theta.}
      ssm_state: {dtype: *floats, shape: [n, H, P, N], in_place: true, tolerance: 2.0e-5, doc: h.}
      k_state: {dtype: *floats, in_place: true, tolerance: 2.0e-5, doc: "[n, H, N], or [n, R, H, N] with `MIMO_V`."}
      v_state: {dtype: *floats, shape: [n, H, P], in_place: true, doc: The last V.}
      D: *D
      Z: *Z
      MIMO_V: {dtype: *floats, shape: [H, R, P], optional: true, doc: Spreads the values over the ranks.}
      MIMO_Z: *MIMO_Z
      MIMO_Out: *MIMO_Out
      outproj_norm_weight: *norm_weight
      state_batch_indices: *state_rows
    attrs:
      fuse_pregate_headwise_rms_norm: *fuse_norm
      outproj_norm_eps: *norm_eps
    outputs:
      out: {dtype: like V, tolerance: [2.0e-5, 0, 0.1], doc: "[b, H, P], or [b, R, H, P] with `MIMO_V` but without `MIMO_Out`."}
    signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, angle_state, ssm_state, k_state, v_state, D, Z, "*", MIMO_V, MIMO_Z, MIMO_Out, state_batch_indices, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps]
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
      case: b=2 H=4 P=24 G=1 N=20 n=b Na=N//4 Q=[b,G,N] Q_bias=[H,N] k_state=[n,H,N] D=auto Z=auto
      scenarios:
        mimo: R=4 Q=[b,R,G,N] Q_bias=[H,R,N] k_state=[n,R,H,N] MIMO_V=auto MIMO_Z=auto MIMO_Out=auto
      cases:
        - 16 64 64 128 n=16 Na=32 Q=[16,1,128] Q_bias=[64,128] k_state=[16,64,128] D=auto Z=auto

  causal_conv1d_fn:
    doc: |
      A causal convolution of each channel with its own w taps.

          out[d,t] = activation(bias[d] + sum over i < w of weight[d,i] * x[d, t - (w-1) + i])

      Before token 0, x is `initial_states`, or zero. Either the channels or the tokens should have
      stride 1; Python gives `out` the axis order of `x`. The arithmetic is float32.
    inputs:
      x: {dtype: *floats, shape: [b, dim, S], doc: The signal.}
      weight: &taps {dtype: *floats, shape: [dim, w], doc: "The taps, oldest first."}
      bias: &conv_bias {dtype: *floats, shape: [dim], optional: true, doc: Added before the activation.}
      seq_idx:
        dtype: *indices
        shape: [b, S]
        optional: true
        sample: [-1, 2]
        doc: >
          Each token's sequence. Taps on another sequence are dropped, and a negative number gives
          zero output. `initial_states` belongs to sequence 0.
      initial_states: {dtype: *floats, shape: [b, dim, past], optional: true, doc: "The past = w - 1 tokens before `x`, oldest first."}
    attrs:
      activation: &activation {type: string, choices: [none, silu, swish], none: none, doc: '"swish" is "silu".'}
    outputs:
      out: {dtype: like x, shape: like x, keeps_layout: true, tolerance: [2.0e-6, 0, 0.1], doc: The result.}
      final_states:
        dtype: like x
        shape: [b, dim, past]
        when: return_final_states
        keyword: final_states_out
        doc: The last w - 1 tokens, with zeros for those that are not of the last token's sequence.
    signature: [x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation]
    data_type: x
    shares: conv
    limits: {w: 64}
    infer: ow_conv_infer
    cost: {unit: float32, operations: 2 * numel(x) * w}
    bench:
      params: [b, dim, S, w]
      small: 2 40 37 4 bias=auto activation=silu final_states=auto
      case: b=2 dim=40 S=37 w=4 past=w-1 bias=auto activation=silu
      scenarios:
        stateful: initial_states=auto return_final_states=true
      cases:
        - 1 1792 2048 4 x=:[1,1,1792] out=:[1,1,1792] bias=auto activation=silu
    backward:
      op: causal_conv1d_fn_grad
      doc: The gradients of `causal_conv1d_fn`.
      inputs: [x, weight, bias, seq_idx, initial_states, out_grad, final_states_grad]
      optional: [final_states_grad]
      attrs: [activation]
      outputs: [x_grad, weight_grad, bias_grad, initial_states_grad]
      tolerance: {x_grad: [2.0e-6, 0, 0.1], weight_grad: [2.0e-6, 0, 1], bias_grad: [2.0e-6, 0, 1], initial_states_grad: [2.0e-6, 0, 0.1]}
      data_type: x
      shares: conv
      infer: ow_conv_infer
      cost: {unit: float32, operations: 6 * numel(x) * w}
      bench:
        params: [b, dim, S, w]
        small: 2 40 37 4 bias=auto activation=silu
        cases:
          - 1 1792 512 4 x=:[1,1,1792] out_grad=:[1,1,1792] x_grad=:[1,1,1792] bias=auto activation=silu

  causal_conv1d_update:
    doc: |
      `causal_conv1d_fn` on new tokens, with a history that it updates in place.

      The history has the newest token last, and `x` is shifted into it. With `cache_seqlens` it is
      a ring instead: token t goes to column (cache_seqlens + t) mod length, and the caller advances
      the count.
    inputs:
      x: {dtype: *floats, doc: "[b, dim] or [b, dim, S]."}
      conv_state: {dtype: *floats, shape: [b, dim, length], in_place: true, doc: "The history, of at least w - 1 tokens."}
      weight: *taps
      bias: *conv_bias
      cache_seqlens: {dtype: *indices, shape: [b], optional: true, sample: [0, 99], doc: The tokens that each ring has taken so far.}
    attrs:
      activation: *activation
    outputs:
      out: {dtype: like x, shape: like x, keeps_layout: true, tolerance: [2.0e-6, 0, 0.1], doc: The result.}
    signature: [x, conv_state, weight, bias, activation, cache_seqlens]
    data_type: x
    shares: conv
    limits: {w: 64}
    infer: ow_conv_update_infer
    check: ow_conv_update_check
    cost: {unit: float32, operations: 2 * numel(x) * w}
    bench:
      params: [b, dim, length, w]
      small: 2 40 4 4 x=[2,40] bias=auto activation=silu
      case: b=2 dim=40 w=4 length=w x=[b,dim] bias=auto activation=silu
      cases:
        - 16 4352 4 4 x=[16,4352] bias=auto activation=silu

  rmsnorm_gated:
    doc: |
      An RMS norm over groups of channels, with a gate before or after it.

          n(u) = u / sqrt(mean(u^2) + eps) * weight + bias
          out = n(x) * silu(z) with norm_before_gate, else n(x * silu(z))

      The mean runs over each block of `group_size` channels. The arithmetic is float32, or
      float64 for a block whose squares are too large or too small for that.
    inputs:
      x: {dtype: *floats, shape: [..., D], doc: The rows.}
      weight: {dtype: *floats, shape: [D], doc: The gain.}
      bias: {dtype: *floats, shape: [D], optional: true, doc: Added after the gain.}
      z: {dtype: *floats, shape: like x, optional: true, doc: The gate.}
    attrs:
      eps: {type: float, default: 1.0e-6, min: 0, doc: Added to the mean square.}
      group_size: {type: int, none: 0, min: 0, doc: A divisor of D; 0 is all of D.}
      norm_before_gate: {type: bool, default: true, doc: Which comes first.}
    outputs:
      out: {dtype: like x, shape: like x, may_alias: x, tolerance: [2.0e-6, 0, 0.1], doc: The result.}
    data_type: x
    shares: gated_norm
    infer: ow_gated_norm_infer
    cost: {operations: 9 * numel(x)}
    bench:
      params: [..., D]
      rows: ...
      small: 3x7 70 z=auto group_size=35
      case: dims=21 D=70 z=auto
      cases:
        - 2048 1536 z=auto norm_before_gate=false
    backward:
      op: rmsnorm_gated_grad
      doc: The gradients of `rmsnorm_gated`.
      inputs: [x, weight, bias, z, out_grad]
      attrs: [eps, group_size, norm_before_gate]
      outputs: [x_grad, weight_grad, bias_grad, z_grad]
      tolerance: {x_grad: *cancels, weight_grad: *cancels, bias_grad: *cancels, z_grad: *cancels}
      data_type: x
      shares: gated_norm
      infer: ow_gated_norm_infer
      cost: {operations: 22 * numel(x)}
      bench:
        params: [..., D]
        small: 3x7 70 z=auto group_size=35
        cases:
          - 512 1536 z=auto norm_before_gate=false

  bwd_dadt_cumsum_fused:
    doc: |
      The gradient of log-decays a from those of exp(dA_cs) and exp(dA_cs_rev); see `dacs_segsum`.

      Each sequence is cut into chunks of `chunk_size` tokens, of which the last may be short. For
      t in the chunk [s, e):

          ddt_out[t] = sum over i in [t, e) of ddA_cs[i] * exp(dA_cs[i])
                     + sum over j in [s, t) of ddA_cs_rev[j] * exp(dA_cs_rev[j])

      There is no scale and no clamp, and `ddt_out` is never read. The sums are float32, with
      subnormal results flushed to zero.
    inputs:
      ddA_cs: &ddA_cs {dtype: *floats, shape: [b, H, S], doc: The gradient of exp(dA_cs).}
      ddA_cs_rev: &ddA_cs_rev {dtype: *floats, shape: like ddA_cs, doc: The gradient of exp(dA_cs_rev).}
      dA_cs: &dA_cs {dtype: *floats, shape: like ddA_cs, doc: The sums of a up to each token.}
      dA_cs_rev: &dA_cs_rev {dtype: *floats, shape: like ddA_cs, doc: The sums of a after each token.}
      cu_seqlens: &edges
        dtype: *indices
        shape: [edges]
        optional: true
        doc: Where each sequence of every row starts, then S.
    attrs:
      chunk_size: &chunk {type: int, default: 64, min: 1, doc: Tokens in a chunk.}
      out_dtype: {type: dtype, choices: *floats, default: float32, doc: That of the result.}
    outputs:
      ddt_out: {dtype: like out_dtype, shape: like ddA_cs, keyword: ddt_out, tolerance: [2.0e-6, 0, 1], doc: The gradient of a.}
    signature: [ddA_cs, ddA_cs_rev, dA_cs, dA_cs_rev, ddt_out, chunk_size, cu_seqlens, "*", out_dtype]
    data_type: ddA_cs
    flushes: results # strong decay makes gradient * exp(sum) subnormal
    devices: [cpu, cuda]
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 7 * b * H * S}
    bench:
      params: [b, H, S, chunk_size]
      rows: b
      case: b=2 H=3 S=200
      cases:
        - 16 32 2048 16
        - 16 32 2048 64

  dacs_segsum:
    doc: |
      The sums of log-decays within each chunk.

      With i and j counted from the start of a chunk, and `da` taken as 0 past its end:

          dA_cs[i] = min(0, sum over t <= i of da[t])
          dA_cs_rev[j] = min(0, sum over t > j of da[t])
          segsum[i,j] = min(0, sum over j < t <= i of da[t]), and 0 for j >= i

      `segsum` has a slot for each of the ceil(S / L) chunks, with L = chunk_size. For n packed
      sequences it has S // L + n slots: chunk m of sequence i is in slot cu_seqlens[i] // L + i + m,
      and slots without a chunk are zero.
    inputs:
      da: {dtype: *floats, shape: [b, H, S], sample: [-1, 0.2], doc: The log-decays.}
      cu_seqlens: *edges
    attrs:
      chunk_size: *chunk
    outputs:
      dA_cs: {dtype: float32, shape: like da, tolerance: [2.0e-6, 0, 1], doc: The sums up to each token.}
      dA_cs_rev: {dtype: float32, shape: like da, tolerance: [2.0e-6, 0, 1], doc: The sums after each token.}
      segsum: {dtype: float32, shape: [b, H, slots, chunk_size, chunk_size], tolerance: [2.0e-6, 0, 1], doc: The sums between tokens.}
    signature: [da, chunk_size, cu_seqlens]
    data_type: da
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: b * H * S * (2 + chunk_size / 2)}
    bench:
      params: [b, H, S, chunk_size]
      rows: b
      case: b=2 H=3 S=100
      cases:
        - 8 16 2048 16

  bwd_segsum_dadt:
    doc: |
      Adds the gradient of log-decays a from that of exp(segsum); see `dacs_segsum`.

      For t counted from the start of a chunk of L tokens:

          out[t] = ddt_out[t] + sum over i in [t, L) and j < t of dSSdA[j,i] * exp(segsum[i,j])

      So in a short chunk the padding of `dSSdA` counts, and should be zero. Subnormal results
      are flushed to zero.
    inputs:
      dSSdA: {dtype: *floats, shape: [b, H, slots, L, L], doc: "The gradient of exp(segsum), transposed."}
      segsum: &segsum {dtype: *floats, shape: like dSSdA, doc: The sums of a between tokens.}
      ddt_out: {dtype: *floats, shape: [b, H, S], doc: The gradient so far.}
      cu_seqlens: *edges
    outputs:
      out: {dtype: like ddt_out, shape: like ddt_out, updates: ddt_out, tolerance: [2.0e-6, 0, 1], doc: The sum.}
    data_type: dSSdA
    flushes: results # strong decay makes gradient * exp(sum) subnormal
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 2 * numel(dSSdA)}
    bench:
      params: [b, H, S, slots, L]
      rows: b
      small: 2 3 37 3 16
      case: b=2 H=3 S=100 L=16 slots=(S+L-1)//L
      cases:
        - 8 16 2048 128 16

  bwd_dadt_fused:
    doc: "`bwd_dadt_cumsum_fused` and then `bwd_segsum_dadt`, in one pass."
    inputs:
      dSSdA: {dtype: *floats, shape: [b, H, slots, chunk_size, chunk_size], doc: "The gradient of exp(segsum), transposed."}
      segsum: *segsum
      ddA_cs: *ddA_cs
      ddA_cs_rev: *ddA_cs_rev
      dA_cs: *dA_cs
      dA_cs_rev: *dA_cs_rev
      cu_seqlens: *edges
    attrs:
      chunk_size: *chunk
    outputs:
      ddt_out: {dtype: float32, shape: like ddA_cs, tolerance: [2.0e-6, 0, 1], doc: The gradient of the log-decays.}
    signature: [dSSdA, segsum, ddA_cs, ddA_cs_rev, dA_cs, dA_cs_rev, chunk_size, cu_seqlens]
    data_type: dSSdA
    flushes: results # strong decay makes gradient * exp(sum) subnormal
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 7 * b * H * S + 2 * numel(dSSdA)}
    bench:
      params: [b, H, S, slots, chunk_size]
      rows: b
      small: 2 3 37 3 16
      case: b=2 H=3 S=100 slots=(S+chunk_size-1)//chunk_size
      cases:
        - 8 16 2048 128 16

  bwd_dtrap_ddt:
    doc: |
      The gradients of Mamba-3's trapezoid weights.

      With lambda = sigmoid(trap), a token weighs gamma[t] = lambda[t] * dt[t] in its own output and
      factor[t] = gamma[t] + (1 - lambda[t+1]) * dt[t+1] in later ones. With
      g = dfactor[t] + dgamma_diag[t], and p = dfactor[t-1] or 0 at the start of a sequence:

          ddt[t] = lambda * g + (1 - lambda) * p      dtrap[t] = dt * (g - p) * lambda * (1 - lambda)
    inputs:
      trap: {dtype: *floats, shape: [b, H, S], doc: The weights before the sigmoid.}
      dt: {dtype: *floats, shape: like trap, doc: The step sizes.}
      dfactor: {dtype: *floats, shape: like trap, doc: The gradient of factor.}
      dgamma_diag: {dtype: *floats, shape: like trap, doc: The gradient of gamma.}
      cu_seqlens: *edges
    outputs:
      ddt: {dtype: like dt, shape: like trap, tolerance: [2.0e-6, 0, 0.1], doc: The gradient of `dt`.}
      dtrap: {dtype: like trap, shape: like trap, tolerance: [2.0e-6, 0, 0.1], doc: The gradient of `trap`.}
    data_type: trap
    shares: decay
    infer: ow_decay_infer
    check: ow_decay_check
    cost: {operations: 12 * b * H * S}
    bench:
      params: [b, H, S]
      rows: b
      case: b=2 H=3 S=100
      cases:
        - 16 32 2048
