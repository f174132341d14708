ops:
  prune_gate_by_capacity:
    doc: |
      Drops the routes that exceed their expert's quota, as Paddle's op of this name does.

      Going through `gate_idx` in row-major order, a route keeps its id while that expert has quota
      left, and otherwise becomes -1. So the earliest routes win. An id of -1 passes through and uses
      no quota; any other id outside [0, n_expert * n_worker) is an error.
    inputs:
      gate_idx: {dtype: &indices [int64, int32], shape: [...], sample: [-1, n_expert], doc: Expert ids.}
      expert_count:
        dtype: *indices
        sample: [-1, 20000]
        doc: The quota of each expert, in any shape of n_expert * n_worker elements. 0 or less keeps none.
    attrs:
      n_expert: {type: int, min: 1, doc: The experts of one worker.}
      n_worker: &n_worker {type: int, min: 1, doc: The number of workers.}
    outputs:
      out_gate_idx: {dtype: like gate_idx, shape: like gate_idx, may_alias: gate_idx, doc: "The ids, or -1."}
    data_type: gate_idx
    devices: [cpu, cuda]
    infer: ow_prune_gate_by_capacity_infer
    check: ow_prune_gate_by_capacity_check
    legacy:
      inputs: {gate_idx: GateIdx, expert_count: ExpertCount}
      outputs: {out_gate_idx: NewGateIdx}
    cost: {operations: numel(gate_idx)}
    bench:
      params: [..., n_expert, n_worker]
      small: 200 4 2 expert_count=[2,4]{9,0,70,-1,3,3,3,3}
      case: dims=200 n_expert=4 n_worker=2 expert_count=[n_expert*n_worker]
      variants: [dims=70x3, "expert_count=[n_worker,n_expert]", expert_count=int32]
      timed: dims=4096,65536,1048576 n_expert=32
      cases:
        - 1048576 64 1 expert_count=[64]

  number_count:
    doc: Counts how often each of the numbers in [0, upper_range) occurs. Others, such as -1, are skipped.
    inputs:
      numbers: {dtype: *indices, shape: [...], sample: [-2, 80], doc: Expert ids.}
    attrs:
      upper_range: {type: int, min: 0, max: 16777216, doc: The number of experts.}
    outputs:
      out: {dtype: like numbers, shape: [upper_range], doc: The histogram.}
    data_type: numbers
    infer: ow_number_count_infer
    legacy:
      outputs: {out: Out}
    cost: {operations: numel(numbers)}
    bench:
      params: [..., upper_range]
      case: dims=200 upper_range=64
      variants: [dims=70x3, dims=3000 upper_range=3]
      timed: dims=4096,65536,1048576
      cases:
        - 1048576 64

  limit_by_capacity:
    doc: |
      Shares the capacity of one worker's experts among the workers that send to them.

      Senders are served in order. Each gets the lesser of its request and what remains; a negative
      request or capacity counts as 0.
    inputs:
      expert_count:
        dtype: *indices
        shape: [...]
        sample: [-1, 9]
        doc: The requests, in any shape, read as [n_worker, n_expert].
      capacity: {dtype: *indices, shape: [n_expert], sample: [-1, 20], doc: The most routes for each expert.}
    attrs:
      n_worker: *n_worker
    outputs:
      out: {dtype: like expert_count, shape: like expert_count, may_alias: expert_count, doc: The grants.}
    data_type: expert_count
    infer: ow_limit_by_capacity_infer
    legacy:
      outputs: {out: Out}
    cost: {operations: 2 * numel(expert_count)}
    bench:
      params: [n_expert, n_worker]
      small: 6 3 expert_count=[3,6]
      case: n_expert=10 n_worker=3 dims=n_expert*n_worker
      variants: ["expert_count=[n_worker,n_expert]"]
      timed: n_worker=8 n_expert=32,256,2048
      cases:
        - 32 8 expert_count=[256]

  assign_pos:
    doc: |
      Lists the flat positions of `x` by expert, and in ascending order within an expert.

      Negative ids are skipped. The list has cum_count[-1] entries; the rest of the result is -1.
      Counts that disagree with `x` are an error.
    inputs:
      x: {dtype: *indices, shape: [...], doc: Expert ids.}
      cum_count: {dtype: *indices, shape: [E], doc: The inclusive prefix sums of `number_count`.}
      eff_num_len: {dtype: *indices, optional: true, doc: "One element, which must be cum_count[-1]."}
    outputs:
      out: {dtype: like cum_count, shape: [routes], doc: One entry for each element of `x`.}
    data_type: x
    limits: {E: 16777216}
    infer: ow_assign_pos_infer
    check: ow_assign_pos_check
    legacy:
      inputs: {x: X}
      outputs: {out: Out}
    cost: {operations: numel(x)}
    bench:
      params: []
      small: x=[2,2]{0,2,0,2} cum_count={2,2,4,4}
      case: dims=200 E=8
      variants: [dims=70x3, "eff_num_len=[1]"]
      timed: E=64 dims=4096,32768,262144
      cases:
        - x=[4,2]{0,2,0,2,-1,3,2,0} cum_count={3,3,6,7}

  random_routing:
    doc: |
      Drops a token's second choice by chance, as GShard does.

      It becomes -1 where 2 * topk_value[t, 1] < prob[t]. `out` may be `topk_idx` itself.
    inputs:
      prob: {dtype: &reals [float32, float64, bfloat16, float16], shape: [T], sample: [0, 1], doc: "Uniform in [0, 1)."}
      topk_value: {dtype: *reals, shape: [T, 2], sample: [0, 0.5], doc: The weights of both choices.}
      topk_idx: {dtype: *indices, shape: [T, 2], sample: [-1, 63], doc: Their experts.}
    outputs:
      out: {dtype: like topk_idx, shape: like topk_idx, may_alias: topk_idx, doc: "The experts, or -1."}
    data_type: topk_value
    legacy:
      inputs: {prob: Prob, topk_value: TopK_Value, topk_idx: TopK_Idx}
      outputs: {out: Out}
    cost: {operations: 2 * T}
    bench:
      params: [T]
      case: T=200
      data:
        prob: {values: [0], stays_float32: true}
        topk_value: {values: [0, 0.5]}
      timed: T=4096,65536,1048576
      cases:
        - 65536
