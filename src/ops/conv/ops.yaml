family: mamba

ops:
  causal_conv1d_fn:
    doc: |
      A causal convolution of each channel with its own w taps.

          out[d,t] = activation(bias[d] + sum over i < w of weight[d,i] * x[d, t - (w-1) + i])

      Before token 0, x is `initial_states`, or zero. Either the channels or the tokens should have
      stride 1; Python gives `out` the axis order of `x`. The arithmetic is float32.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [b, dim, S], doc: The signal.}
      weight: &taps {dtype: *floats, shape: [dim, w], doc: "The taps, oldest first."}
      bias: &conv_bias {dtype: *floats, shape: [dim], optional: true, doc: Added before the activation.}
      seq_idx:
        dtype: &indices [int32, int64]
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
      case: b=2 dim=24 S=277 w=4 past=w-1 bias=auto activation=silu
      scenarios:
        stateful: initial_states=auto return_final_states=true
      data:
        x: &signal {normal: 1, values: [0]}
        weight: &weights {normal: 0.5}
        bias: &biases {normal: 0.5, values: [-100, 100]}
        initial_states: {normal: 1}
      variants: [S=2 stateful, seq_idx=auto stateful, w=2, w=3]
      timed: b=1 dim=256 S=128,512,2048
      cases:
        - 1 1792 2048 4 x=:[1,1,1792] out=:[1,1,1792] bias=auto activation=silu
        - 1 1792 2048 4 bias=auto activation=silu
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
      conv_state: {dtype: *floats, shape: [n, dim, length], in_place: true, doc: "The history, of at least w - 1 tokens. Without `conv_state_indices`, n is b."}
      weight: *taps
      bias: *conv_bias
      cache_seqlens: {dtype: *indices, shape: [b], optional: true, sample: [0, 99], doc: The tokens that each ring has taken so far.}
      conv_state_indices:
        dtype: *indices
        shape: [b]
        optional: true
        since: 2
        doc: Each sequence's row of `conv_state`, no row twice. A negative one gives zero output and no update.
    attrs:
      activation: *activation
    outputs:
      out: {dtype: like x, shape: like x, keeps_layout: true, tolerance: [2.0e-6, 0, 0.1], doc: The result.}
    signature: [x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices]
    data_type: x
    shares: conv
    limits: {w: 64}
    infer: ow_conv_update_infer
    check: ow_conv_update_check
    cost: {unit: float32, operations: 2 * numel(x) * w}
    bench:
      params: [n, dim, length, w]
      small: 2 40 4 4 b=2 conv_state_indices=none x=[2,40] bias=auto activation=silu
      case: b=3 n=b dim=40 w=4 length=w x=[b,dim] bias=auto activation=silu
      scenarios:
        pooled: b=5 n=4 conv_state_indices=auto
      data: {x: *signal, conv_state: {normal: 1}, weight: *weights, bias: *biases}
      variants:
        - length=w-1
        - x=[b,dim,2] length=w+3
        - x=[b,dim,9]
        - x=[b,dim,5] length=w+3 cache_seqlens=auto
        - n=b+2 conv_state_indices=auto cache_seqlens=auto
      timed: dim=2048 b=1,8,64
      cases:
        - 16 4352 4 4 x=[16,4352] bias=auto activation=silu
        - 1 8192 4 4 x=[1,8192,512]:[1,1,8192] out=:[1,1,8192] activation=silu

  causal_conv1d_varlen_states:
    doc: |
      The last `state_len` tokens of each packed sequence, as the history of `causal_conv1d_update`.

      A shorter sequence is preceded by zeros.
    inputs:
      x: {dtype: *floats, shape: [T, dim], doc: The tokens of all n sequences.}
      cu_seqlens: {dtype: *indices, shape: [edges], doc: "Where each sequence starts, then T."}
    attrs:
      state_len: {type: int, min: 0, doc: Tokens in a history.}
    outputs:
      states: {dtype: like x, shape: [n, dim, state_len], doc: "The histories, newest token last."}
    data_type: x
    infer: ow_conv_states_infer
    check: ow_conv_states_check
    cost: {operations: n * dim * state_len}
    bench:
      params: [T, dim, state_len]
      small: 20 40 4 cu_seqlens=[5]{0,2,2,13,20}
      case: T=20 dim=40 edges=6 state_len=4
      data: {x: {normal: 1}}
      timed: T=256 edges=33 dim=128,512,2048
      cases:
        - 64 4352 4 cu_seqlens=[9]{0,8,16,24,32,40,48,56,64}
