doc: Uses the parts of the schema that no real op uses yet.

ops:
  tally:
    doc: Adds `step` to `counts`, and gives min(n, 3) + 1 rows of `width` copies of `step`.
    inputs:
      counts: {dtype: int32, shape: [n], in_place: true, sample: [0, 9], doc: Counters.}
    attrs:
      late: {type: bool, default: false, since: 2, doc: Doubles the step.}
      width: {type: int, min: 0, max: 99, doc: Columns.}
      step: {type: int, default: 1, doc: The increment.}
    outputs:
      out: {dtype: int32, doc: The copies.}
    signature: [counts, width, "*", step, late]
    data_type: counts
    infer: ow_tally_infer
    legacy: {op: count_up, attrs: {step: Step}}
    bench: {params: [n, width], cases: [4 2]}

  grow:
    doc: exp(x), which it also keeps for its gradient.
    inputs:
      x: {dtype: float64, shape: [n], doc: Exponents.}
    attrs:
      wrong: {type: bool, default: false, doc: Spoils the kernel's last element.}
    outputs:
      out: {dtype: float64, shape: [n], doc: Powers.}
      kept: {dtype: float64, shape: [n], intermediate: true, doc: Powers again.}
    data_type: x
    bench: {params: [n], rows: n, cases: [100]}
    backward:
      op: grow_grad
      doc: The gradient.
      inputs: [kept, d_out]
      outputs: [d_x]
      gradient_names: {x: d_x, out: d_out}
      data_type: kept
      bench: {params: [n], cases: [100]}
