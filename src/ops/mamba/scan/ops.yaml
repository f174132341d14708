doc: >
  The Mamba-1, Mamba-2 and Mamba-3 scans, their one-token steps, the convolution and norm around them, and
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
      dt_softplus: {type: bool, default: false, doc: Whether the step sizes go through softplus.}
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
      case: b=2 S=531 H=6 P=12 G=3 N=20 D=[H] dt_bias=auto dt_softplus=true
      scenarios:
        mamba2_130m: b=1 S=2048 H=24 P=64 G=1 N=128
        stateful: initial_states=auto return_final_states=true
      data: # the first head remembers for hundreds of tokens, and the last for one
        x: &values {normal: 1, rows: [0]}
        dt: {normal: 1, values: [0, -100]}
        A: {uniform: [-1, -0.8], scales: [0, 0.02, 4], stays_float32: true}
        B: &keys {normal: 1, rows: [0]}
        C: *keys
        D: &skip {normal: [1, 0.5], stays_float32: true}
        z: &gate {normal: 1, values: [0, -100]}
        dt_bias: {uniform: [-1, -0.8], scales: [0, 3, 0.5], stays_float32: true}
        initial_states: &state {normal: 1, stays_float32: true}
      variants:
        - dt_limit=(0.05,0.5)
        - D=[H,P] z=auto
        - dt_softplus=false dt_bias=none
        - seq_idx=auto initial_states=auto return_final_states=true
        - b=1 S=150 cu_seqlens={0,1,64,64,150} seq_idx=auto return_varlen_states=true
        - chunk_size=256
      timed: &timed b=1 H=4 P=64 G=1 N=64 S=64,256,1024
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
    synonyms: {Input_States: &states [angle_state, ssm_state, k_state, v_state]}
    flat: &flat_gain {outproj_norm_weight: V}
    signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, Input_States, chunk_size, return_final_states, cu_seqlens, "*", angle_state, ssm_state, k_state, v_state, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps]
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
      case: b=2 S=531 H=6 P=12 G=3 N=20 Na=N//4 n=b D=auto Z=auto
      scenarios:
        stateful: angle_state=auto ssm_state=auto k_state=auto v_state=auto return_final_states=true
      data:
        Q: *keys
        K: *keys
        V: *values
        ADT: &log_decays {uniform: [-1, 0], scales: [1, 0.002, 4], values: [0], stays_float32: true}
        DT: &steps {uniform: [0, 1], scales: [1, 0.05, 1], values: [0], stays_float32: true}
        Trap: &trap {normal: 2, values: [100, -100]}
        Q_bias: &weights {normal: [0.5, 0.5], stays_float32: true}
        K_bias: *weights
        Angles: &rates {normal: 1, values: [0, 100, -100]}
        D: *skip
        Z: *gate
        angle_state: &angles {uniform: [0, 6.28], stays_float32: true}
        ssm_state: *state
        k_state: {normal: 1}
        v_state: {normal: 1}
        outproj_norm_weight: *weights
      variants:
        - &packed_case b=1 S=150 n=4 cu_seqlens={0,1,70,70,150}
        - &packed_states b=1 S=150 n=3 cu_seqlens={0,40,104,150} stateful
        - &normed fuse_pregate_headwise_rms_norm=true outproj_norm_weight=auto
        - &large_eps fuse_pregate_headwise_rms_norm=true outproj_norm_eps=0.1
        - Na=N//2
      timed: *timed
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
      MIMO_Z: {dtype: *floats, shape: [H, R, P], optional: true, doc: Spreads the gate; by default ones.}
      MIMO_Out: {dtype: *floats, shape: [H, R, P], optional: true, doc: "Sums the ranks. Without it, `out` is o."}
      cu_seqlens: *packed
      angle_state: *angle_state
      ssm_state: *ssm_state
      k_state: {dtype: *floats, shape: [n, R, H, N], optional: true, doc: "k[-1]."}
      v_state: *v_state
      outproj_norm_weight: *norm_weight
    attrs:
      rotary_dim_divisor: {type: int, default: 4, min: 2, max: 4, doc: "N / Na: 2 or 4."}
      chunk_size: *any_chunk
      fuse_pregate_headwise_rms_norm: *fuse_norm
      outproj_norm_eps: *norm_eps
    outputs:
      out: {dtype: like V, tolerance: 2.0e-5, doc: "[b, S, H, P], or [b, S, R, H, P] without `MIMO_Out`."}
      final_angle_state: *final_angle
      final_ssm_state: *final_ssm
      final_k_state: {dtype: float32, shape: [n, R, H, N], when: return_final_states, tolerance: 2.0e-5, doc: The last k.}
      final_v_state: *final_v
    synonyms: {Input_States: *states, return_state: return_final_states, dtype: []}
    flat: *flat_gain
    signature: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, "*", MIMO_V, MIMO_Z, MIMO_Out, rotary_dim_divisor, chunk_size, cu_seqlens, angle_state, ssm_state, k_state, v_state, return_final_states, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps, Input_States, return_state, dtype]
    other_order: [Q, K, V, ADT, DT, Trap, Q_bias, K_bias, MIMO_V, MIMO_Z, MIMO_Out, Angles, D, Z, chunk_size, rotary_dim_divisor, dtype, return_state, cu_seqlens, fuse_pregate_headwise_rms_norm, outproj_norm_weight, outproj_norm_eps]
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
      case: b=2 S=277 R=4 H=6 P=12 G=3 N=20 Na=N//rotary_dim_divisor n=b D=auto Z=auto MIMO_Z=auto MIMO_Out=auto
      scenarios:
        stateful: angle_state=auto ssm_state=auto k_state=auto v_state=auto return_final_states=true
      data:
        Q: *keys
        K: *keys
        V: *values
        ADT: *log_decays
        DT: *steps
        Trap: *trap
        Q_bias: *weights
        K_bias: *weights
        Angles: *rates
        D: *skip
        Z: *gate
        MIMO_V: &spreads {normal: [0.25, 0.25], stays_float32: true}
        MIMO_Z: {uniform: [0.1, 1.5], stays_float32: true}
        MIMO_Out: *spreads
        angle_state: *angles
        ssm_state: *state
        k_state: {normal: 1}
        v_state: {normal: 1}
        outproj_norm_weight: *weights
      variants: [*packed_case, *packed_states, *normed, *large_eps, rotary_dim_divisor=2]
      timed: b=1 R=4 H=2 P=64 G=1 N=64 S=32,128,512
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
