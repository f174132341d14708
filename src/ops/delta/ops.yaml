doc: The gated delta rule and Kimi delta attention (KDA), with the names and keywords of `fla`.

ops:
  chunk_gated_delta_rule:
    doc: |
      The gated delta rule.

      Each sequence and value head keeps a state S of [K, V], and reads the q and k of key head
      head // (HV / H):

          S~ = exp(g[t]) * S[t-1]          u = beta[t] * (v[t] - k[t] . S~)
          S[t] = S~ + outer(k[t], u)       o[t] = scale * q[t] . S[t]

      It is stable while beta * |k|^2 <= 2. There are n = b sequences, or those of `cu_seqlens`. The
      arithmetic is float32, with subnormals taken as zero. A NaN or an infinity reaches no earlier
      token's result.
    inputs:
      q: &q {dtype: &floats [float32, bfloat16, float16], shape: [b, T, H, K], doc: The queries. H divides HV.}
      k: &k {dtype: *floats, shape: like q, sample: [-0.15, 0.15], doc: The keys.}
      v: &v {dtype: *floats, shape: [b, T, HV, V], doc: The values.}
      g: {dtype: *floats, shape: [b, T, HV], sample: &slow [-0.2, 0], doc: &log_decays "The logarithms of the decays, at most 0."}
      beta: &beta {dtype: *floats, shape: [b, T, HV], sample: [0, 1], doc: How strongly each token writes.}
      initial_state: &initial_state {dtype: *floats, optional: true, doc: "S[-1], as [n, HV, K, V]; by default zero."}
      cu_seqlens: &cu_seqlens
        dtype: &indices [int32, int64]
        shape: [edges]
        optional: true
        doc: Where each sequence starts, then T, for b = 1. Each has its own state.
      cu_seqlens_cpu: &cu_seqlens_cpu {dtype: *indices, shape: [edges], optional: true, doc: Has no effect.}
      A_log: &A_log {dtype: *floats, shape: [HV], optional: true, sample: [-4, 1], doc: Only for `use_gate_in_kernel`.}
      dt_bias: &head_bias {dtype: *floats, shape: [HV], optional: true, doc: Only for `use_gate_in_kernel`; by default zero.}
    attrs:
      scale: &scale {type: float, none: 0, doc: The factor of the queries; 0 is 1 / sqrt(K).}
      use_qk_l2norm_in_kernel: &l2norm {type: bool, default: false, doc: "Whether each q and k becomes x / sqrt(sum(x^2) + 1e-6)."}
      use_gate_in_kernel: &gate {type: bool, default: false, doc: Whether g becomes -exp(A_log) * softplus(g + dt_bias).}
      use_beta_sigmoid_in_kernel: &sigmoid {type: bool, default: false, doc: Whether beta becomes sigmoid(beta).}
      allow_neg_eigval: &doubles {type: bool, default: false, doc: Whether that sigmoid is doubled.}
      state_v_first: &v_first {type: bool, default: false, doc: "Whether states are [n, HV, V, K]."}
      chunk_size: &any_chunk {type: int, default: 64, min: 1, doc: Has no effect; the library chooses its own.}
    outputs: &results
      o: &o {dtype: like v, shape: like v, tolerance: [2.0e-5, 0, 0.01], doc: The result.}
      final_state: {dtype: float32, when: output_final_state, else_none: true, tolerance: 2.0e-5, doc: "The last S, as [n, HV, K, V]."}
    signature: [q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens, cu_seqlens_cpu, "*", use_gate_in_kernel, A_log, dt_bias, chunk_size]
    data_type: v
    shares: delta
    flushes: all
    limits: &limits {HV: 1048576, K: 4096, V: 4096}
    infer: ow_delta_infer
    check: ow_delta_check
    cost: &cost {unit: float32, operations: b * T * HV * (6 * K * V + 32 * (K + V))}
    bench:
      params: &sizes [b, T, H, HV, K, V]
      finite: true
      small: &small 1 37 2 4 20 24 use_qk_l2norm_in_kernel=true final_state=auto
      case: &case b=2 T=150 H=2 HV=4 K=20 V=24 use_qk_l2norm_in_kernel=true
      scenarios:
        stateful: &stateful initial_state=[b,HV,K,V] output_final_state=true
        fused: &fused use_gate_in_kernel=true use_beta_sigmoid_in_kernel=true A_log=auto dt_bias=auto
      data: &data
        q: &q_data {normal: 1, rows: [0, 0.001]}
        k: &k_data {normal: 0.1, rows: [0, 0.01]}
        v: {normal: 1}
        g: &g_data {uniform: [-1, 0], scales: [2, 0.002, 8], values: [0, -100], stays_float32: true}
        beta: &beta_data {uniform: [0, 1], values: [0, 1]}
        A_log: &A_log_data {uniform: [-5, 1], stays_float32: true}
        dt_bias: &dt_bias_data {uniform: [-4, 0], stays_float32: true}
        initial_state: &state_data {normal: 1, stays_float32: true}
      variants: &variants
        - b=1 T=150 cu_seqlens={0,40,40,150}
        - b=1 T=150 cu_seqlens={0,1,70,150} initial_state=[3,HV,K,V] output_final_state=true
        - state_v_first=true initial_state=[b,HV,V,K] output_final_state=true
        - use_beta_sigmoid_in_kernel=true allow_neg_eigval=true
        - scale=0.5
      timed: &timed b=1 H=2 HV=4 K=128 V=128 T=64,256,1024
      cases:
        - 1 2048 16 32 128 128 use_qk_l2norm_in_kernel=true
    backward:
      op: chunk_gated_delta_rule_grad
      doc: The gradients of `chunk_gated_delta_rule`. It recomputes the states of one head at a time.
      inputs: &saved [q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias, o_grad, final_state_grad]
      optional: [final_state_grad]
      attrs: [scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first]
      outputs: &gradients [q_grad, k_grad, v_grad, g_grad, beta_grad, initial_state_grad, A_log_grad, dt_bias_grad]
      tolerance: &gradient_tolerance
        q_grad: &cancels [2.0e-5, 0, 0.1]
        k_grad: *cancels
        v_grad: [2.0e-5, 0, 0.01]
        g_grad: *cancels
        beta_grad: *cancels
        initial_state_grad: 2.0e-5
        A_log_grad: *cancels
        dt_bias_grad: *cancels
      signature: [q, k, v, g, beta, o_grad, "*", initial_state, cu_seqlens, A_log, dt_bias, final_state_grad, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first]
      data_type: v
      shares: delta_grad
      flushes: all
      limits: *limits
      infer: ow_delta_infer
      check: ow_delta_check
      cost: &gradient_cost {unit: float32, operations: b * T * HV * (16 * K * V + 96 * (K + V))}
      bench:
        params: *sizes
        finite: true
        small: &small_gradient 1 37 2 4 20 24 use_qk_l2norm_in_kernel=true initial_state=[1,4,20,24]
        cases:
          - 1 1024 16 32 128 128 use_qk_l2norm_in_kernel=true

  chunk_kda:
    doc: |
      Kimi delta attention: `chunk_gated_delta_rule` with a decay for each row of the state.

          S~[c] = exp(g[t,c]) * S[t-1,c]
    inputs:
      q: *q
      k: *k
      v: *v
      g: &key_g {dtype: *floats, shape: [b, T, HV, K], sample: *slow, doc: *log_decays}
      beta: *beta
      initial_state: *initial_state
      cu_seqlens: *cu_seqlens
      cu_seqlens_cpu: *cu_seqlens_cpu
      A_log: *A_log
      dt_bias: &key_bias {dtype: *floats, optional: true, doc: "[HV * K] or [HV, K]. Only for `use_gate_in_kernel`; by default zero."}
    attrs:
      scale: *scale
      use_qk_l2norm_in_kernel: *l2norm
      use_gate_in_kernel: *gate
      use_beta_sigmoid_in_kernel: *sigmoid
      allow_neg_eigval: *doubles
      lower_bound: &lower_bound {type: float, none: 0, max: 0, doc: "Unless 0, `use_gate_in_kernel` makes g lower_bound * sigmoid(exp(A_log) * (g + dt_bias))."}
      state_v_first: *v_first
      safe_gate: &hint {type: bool, default: false, doc: Has no effect.}
      disable_recompute: *hint
      chunk_size: *any_chunk
    outputs: *results
    signature: [q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, safe_gate, lower_bound, disable_recompute, "*", state_v_first, cu_seqlens, cu_seqlens_cpu, A_log, dt_bias, chunk_size]
    data_type: v
    shares: delta
    flushes: all
    limits: *limits
    infer: ow_delta_infer
    check: ow_delta_check
    cost: *cost
    bench:
      params: *sizes
      finite: true
      small: *small
      case: *case
      scenarios: &key_scenarios
        stateful: *stateful
        fused: use_gate_in_kernel=true use_beta_sigmoid_in_kernel=true A_log=auto dt_bias=[HV*K]
        bounded: use_gate_in_kernel=true lower_bound=-5 A_log=auto dt_bias=[HV*K]
      data: *data
      variants: *variants
      timed: *timed
      cases:
        - 1 2048 32 32 128 128 use_qk_l2norm_in_kernel=true
    backward:
      op: chunk_kda_grad
      doc: The gradients of `chunk_kda`. It recomputes the states of one head at a time.
      inputs: *saved
      optional: [final_state_grad]
      attrs: [scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, state_v_first]
      outputs: *gradients
      tolerance: *gradient_tolerance
      signature: [q, k, v, g, beta, o_grad, "*", initial_state, cu_seqlens, A_log, dt_bias, final_state_grad, scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, state_v_first]
      data_type: v
      shares: delta_grad
      flushes: all
      limits: *limits
      infer: ow_delta_infer
      check: ow_delta_check
      cost: *gradient_cost
      bench:
        params: *sizes
        finite: true
        small: *small_gradient
        cases:
          - 1 1024 32 32 128 128 use_qk_l2norm_in_kernel=true

  fused_recurrent_gated_delta_rule:
    doc: |
      `chunk_gated_delta_rule` for inference, with any of three decays.

          S~[c,d] = exp(g[t] + gk[t,c] + gv[t,d]) * S[t-1,c,d]

      It is as fast as that op at any length, unless `gv` is given.
    inputs:
      q: *q
      k: *k
      v: *v
      g: {dtype: *floats, shape: [b, T, HV], optional: true, sample: *slow, doc: *log_decays}
      gk: {dtype: *floats, shape: [b, T, HV, K], optional: true, sample: *slow, doc: The same for each row of the state.}
      gv: {dtype: *floats, shape: like v, optional: true, sample: *slow, doc: The same for each column.}
      beta: {dtype: *floats, optional: true, sample: [0, 1], doc: "[b, T, HV] or like `v`; by default ones."}
      initial_state: *initial_state
      cu_seqlens: *cu_seqlens
      A_log: *A_log
      dt_bias: *head_bias
    attrs:
      scale: *scale
      use_qk_l2norm_in_kernel: *l2norm
      use_gate_in_kernel: *gate
      use_beta_sigmoid_in_kernel: *sigmoid
      allow_neg_eigval: *doubles
      state_v_first: *v_first
    outputs: *results
    signature: [q, k, v, g, gk, gv, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens]
    data_type: v
    shares: delta
    flushes: all
    limits: *limits
    infer: ow_delta_infer
    check: ow_delta_check
    cost: *cost
    bench:
      params: *sizes
      finite: true
      small: 1 37 2 4 20 24 beta=[1,37,4] use_qk_l2norm_in_kernel=true final_state=auto
      case: b=2 T=40 H=2 HV=4 K=20 V=24 g=auto beta=[b,T,HV] use_qk_l2norm_in_kernel=true
      scenarios:
        stateful: *stateful
        fused: *fused
      data:
        q: *q_data
        k: *k_data
        v: {normal: 1}
        g: *g_data
        gk: *g_data
        gv: *g_data
        beta: *beta_data
        A_log: *A_log_data
        dt_bias: *dt_bias_data
        initial_state: *state_data
      variants: *variants
      timed: &timed_steps T=1 H=4 HV=8 K=128 V=128 initial_state=[b,HV,K,V] output_final_state=true b=1,8,64
      cases:
        - 16 1 16 32 128 128 g=auto beta=[16,1,32] initial_state=[16,32,128,128] final_state=auto use_qk_l2norm_in_kernel=true

  fused_recurrent_kda:
    doc: "`chunk_kda` for inference, and as fast at any length."
    inputs:
      q: *q
      k: *k
      v: *v
      g: *key_g
      beta: *beta
      initial_state: *initial_state
      cu_seqlens: *cu_seqlens
      A_log: *A_log
      dt_bias: *key_bias
    attrs: &inference_attrs
      scale: *scale
      use_qk_l2norm_in_kernel: *l2norm
      use_gate_in_kernel: *gate
      use_beta_sigmoid_in_kernel: *sigmoid
      allow_neg_eigval: *doubles
      lower_bound: *lower_bound
      state_v_first: *v_first
    outputs: *results
    signature: [q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, state_v_first, cu_seqlens]
    data_type: v
    shares: delta
    flushes: all
    limits: *limits
    infer: ow_delta_infer
    check: ow_delta_check
    cost: *cost
    bench:
      params: *sizes
      finite: true
      small: *small
      case: *case
      scenarios: *key_scenarios
      data: *data
      variants: *variants
      timed: *timed_steps
      cases:
        - 16 1 32 32 128 128 initial_state=[16,32,128,128] final_state=auto use_qk_l2norm_in_kernel=true

  delta_rule_update:
    doc: |
      `chunk_gated_delta_rule` or `chunk_kda`, by the shape of `g`, on states that it updates in place.

      It takes any number of tokens. With T = 1 it is the decoding step, which reads and writes each
      state once.
    inputs:
      state: {dtype: *floats, in_place: true, tolerance: 2.0e-5, doc: "[rows, HV, K, V], with a row for each sequence unless there are indices."}
      q: *q
      k: *k
      v: *v
      g: {dtype: *floats, sample: *slow, doc: "[b, T, HV] or [b, T, HV, K]: the logarithms of the decays, at most 0."}
      beta: *beta
      cu_seqlens: *cu_seqlens
      state_batch_indices:
        dtype: *indices
        shape: [n]
        optional: true
        doc: Each sequence's row of the states, no row twice. A negative one gives zero output and no update.
      A_log: *A_log
      dt_bias: {dtype: *floats, optional: true, doc: "[HV], or [HV * K] or [HV, K] if `g` has K. Only for `use_gate_in_kernel`; by default zero."}
    attrs: *inference_attrs
    outputs:
      o: *o
    signature: [state, q, k, v, g, beta, "*", scale, A_log, dt_bias, lower_bound, use_gate_in_kernel, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens, state_batch_indices]
    data_type: v
    shares: delta
    flushes: all
    limits: *limits
    infer: ow_delta_infer
    check: ow_delta_check
    cost: *cost
    bench:
      params: *sizes
      finite: true
      small: 2 1 2 4 32 16 n=2 state=[2,4,32,16] g=[2,1,4] use_qk_l2norm_in_kernel=true
      case: b=8 T=1 H=2 HV=4 K=32 V=48 n=b state=[n,HV,K,V] g=[b,T,HV] use_qk_l2norm_in_kernel=true
      scenarios:
        kda: g=[b,T,HV,K]
        fused: use_gate_in_kernel=true use_beta_sigmoid_in_kernel=true A_log=auto dt_bias=[HV]
      data: {state: *state_data, q: *q_data, k: *k_data, v: {normal: 1}, g: *g_data, beta: *beta_data, A_log: *A_log_data, dt_bias: *dt_bias_data}
      variants:
        - b=5 n=5 state=[4,HV,K,V] state_batch_indices=auto
        - b=1 T=40 n=3 cu_seqlens={0,1,1,40}
        - state_v_first=true state=[n,HV,V,K]
      timed: H=4 HV=8 K=128 V=128 b=1,8,64
      cases:
        - 32 1 16 32 128 128 state=[32,32,128,128] g=[32,1,32] use_qk_l2norm_in_kernel=true
