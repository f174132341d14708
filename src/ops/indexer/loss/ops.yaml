family: attention

ops:
  lightning_indexer_loss:
    doc: |
      The loss that trains a lightning indexer to rank its chosen entries as attention does.

      For each token, with the `score` of `lightning_indexer` and the target t, over the places j
      whose index is not -1:

          y = softmax(score)        loss = sum over j of t[j] * (log t[j] - log y[j])

      That is the KL divergence if t sums to 1. A place where t is 0 adds nothing, and neither does
      a token without entries. Sums are in float32.
    inputs: &inputs
      q: {dtype: &floats [float32, bfloat16, float16], shape: [B, S, H, D], autocasts: true, sample: [-1, 1, 0.125], doc: The indexer's queries.}
      k: {dtype: like q, shape: [B, n, 1, D], autocasts: true, sample: [-1, 1, 0.125], doc: A key for each entry.}
      w: {dtype: *floats, shape: [B, S, H], sample: [-0.25, 0.25, 0.03125], doc: The weights of the heads.}
      sparse_indices: {dtype: &indices [int32, int64], shape: [B, S, 1, topk], sample: [-1, n], doc: "The chosen entries in any order, with -1 anywhere."}
      attn_softmax_l1_norm:
        dtype: *floats
        shape: [B, S, 1, topk]
        sample: [0, 0.2]
        doc: The target t, which is not negative and gets no gradient. `lightning_indexer_target` gives it.
      cu_seqlens_q: {dtype: *indices, shape: [edges], optional: true, doc: As in `lightning_indexer`.}
      cu_seqlens_k: {dtype: *indices, shape: [edges], optional: true, doc: As in `lightning_indexer`.}
    outputs:
      loss: {dtype: float32, shape: [B, S], tolerance: &summed [2.0e-5, 0, 1], doc: That of each token.}
    signature: [q, k, w, sparse_indices, attn_softmax_l1_norm, "*", cu_seqlens_q, cu_seqlens_k]
    data_type: q
    limits: &limits {H: 65536, D: 65536, topk: 16777216}
    shares: indexer_loss
    flushes: all
    infer: ow_indexer_loss_infer
    check: ow_indexer_loss_check
    cost: {unit: float32, operations: 2 * B * S * H * D * topk}
    bench: &bench
      params: [B, S, n, H, D, topk]
      finite: true
      small: 2 19 30 7 20 12
      case: B=2 S=40 n=S//2 H=7 D=20 topk=12
      # q and k keep their `sample`, whose exact products leave no doubt about the side of 0.
      data:
        w: {normal: 0.5, rows: [64, 0], stays_float32: true}
        attn_softmax_l1_norm: {stays_float32: true}
      variants:
        - S=9 n=400 topk=130
        - B=1 S=70 n=40 cu_seqlens_q={0,1,30,30,70} cu_seqlens_k={0,20,27,30,40}
      timed: B=1 H=16 D=64 topk=64 S=128,512,2048
      cases: &cases
        - 1 64 2048 64 128 512
    backward:
      op: lightning_indexer_loss_grad
      doc: The gradients of `lightning_indexer_loss`, as in `sparse_lightning_indexer_kl_loss_grad` with d times `loss_grad`.
      inputs: [q, k, w, sparse_indices, attn_softmax_l1_norm, cu_seqlens_q, cu_seqlens_k, loss_grad]
      outputs: [q_grad, k_grad, w_grad]
      tolerance: {q_grad: &rounded [2.0e-5, 0, 0.05], k_grad: *rounded, w_grad: *summed}
      data_type: q
      shares: indexer_loss
      flushes: all
      infer: ow_indexer_loss_infer
      check: ow_indexer_loss_check
      cost: &cost {unit: float32, operations: 6 * B * S * H * D * topk}
      bench:
        params: [B, S, n, H, D, topk]
        finite: true
        small: 2 19 30 7 20 12
        cases: *cases

  sparse_lightning_indexer_kl_loss_grad:
    doc: |
      The gradients of the sum of `lightning_indexer_loss` over the tokens, in one pass without autograd.

          d[j] = y[j] * sum(t) - t[j]        dw[h] = sum over j of d[j] * max(0, q[h] . k[j])

      Each positive q[h] . k[j] has the gradient w[h] * d[j], which gives dq and dk. An entry adds up
      its gradients in the order of the tokens, and gets zeros if none chose it.
    inputs: *inputs
    outputs:
      dq: {dtype: like q, shape: like q, tolerance: *rounded, doc: The gradient of `q`.}
      dk: {dtype: like q, shape: like k, tolerance: *rounded, doc: The gradient of `k`.}
      dw: {dtype: like w, shape: like w, tolerance: *summed, doc: The gradient of `w`.}
      softmax_out: {dtype: float32, shape: like sparse_indices, tolerance: 2.0e-5, doc: "y, and 0 where the index is -1."}
      loss: {dtype: float32, shape: [B, S], when: return_loss, tolerance: *summed, doc: That of each token.}
    signature: [q, k, w, sparse_indices, attn_softmax_l1_norm, "*", cu_seqlens_q, cu_seqlens_k, return_loss]
    data_type: q
    limits: *limits
    shares: indexer_loss
    flushes: all
    infer: ow_indexer_loss_infer
    check: ow_indexer_loss_check
    cost: *cost
    bench: *bench
