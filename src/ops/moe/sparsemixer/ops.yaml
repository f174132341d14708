ops:
  moe_sparsemixer:
    doc: |
      Chooses two experts for each token as Phi-3.5-MoE does in inference, with SparseMixer.

      Twice, the expert with the largest logit m is taken out: NaN before any number, and the lower
      id on a tie. Its weight is its share of a softmax over the experts that were left, without
      those whose logit z is far below m:

          (m - z) / max(|z|, m) > 2 * jitter_eps

      In training the choice is random, so this op has no gradient.
    inputs:
      logits: {dtype: [float32, bfloat16, float16], shape: [T, E], sample: [-3, 3], doc: "A row per token, with E >= 2."}
    attrs:
      jitter_eps: {type: float, default: 0.01, min: 0, doc: The model's `router_jitter_noise`.}
    outputs:
      top_k_index: {dtype: int64, shape: [T, 2], sample: [0, E], doc: "The experts, best first."}
      top_k_weights: {dtype: float32, shape: [T, 2], tolerance: 2.0e-6, doc: Their weights.}
    data_type: logits
    infer: ow_moe_sparsemixer_infer
    cost: {operations: 10 * T * E}
    bench:
      params: [T, E]
      rows: T
      small: 40 24 jitter_eps=0.2
      case: T=100 E=24 jitter_eps=0.2
      data:
        logits: {normal: 2, rows: [0], ties: true}
      variants: [jitter_eps=0.01, jitter_eps=0, E=2, E=3 jitter_eps=0.6]
      timed: E=16 jitter_eps=0.01 T=64,1024,16384
      cases:
        - 4096 16
