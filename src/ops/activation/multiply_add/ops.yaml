ops:
  multiply_add:
    doc: |
      Scales, multiplies, adds and converts, element by element.

          out = scale * input * factor + addend

      It does what lies between a decoder's other ops, such as the sum of two branches, a mask or a
      copy. To broadcast `factor` or `addend`, pass a view with strides of 0. The arithmetic is
      float32, from left to right.
    inputs:
      input: {dtype: &floats [float32, bfloat16, float16], shape: [..., N], doc: The elements.}
      factor: {dtype: *floats, shape: like input, optional: true, doc: By default 1.}
      addend: {dtype: *floats, shape: like input, optional: true, doc: Added last.}
    attrs:
      scale: {type: float, default: 1, doc: A factor of all of `input`.}
      out_dtype: {type: dtype, choices: *floats, default: float32, doc: The dtype of the result.}
    outputs:
      out: {dtype: like out_dtype, shape: like input, tolerance: [1.0e-6, 0, 1], doc: The result.}
    signature: [input, factor, addend, "*", scale, out_dtype]
    data_type: input
    shares: products
    cost: {operations: 3 * numel(input)}
    bench:
      params: [..., N]
      rows: ...
      small: 3x7 300 factor=auto addend=auto scale=0.3
      case: dims=21 N=70 factor=auto addend=auto scale=0.3
      data:
        input: {normal: 1, rows: [0, 100], values: [0]}
        factor: {normal: 1, values: [0, 1]}
        addend: {normal: 1, values: [0]}
      variants: [scale=1, scale=-12, scale=1 factor=none addend=none, dims=3x7]
      timed: N=4096 dims=8,64,512
      cases:
        - 1 4096 input=bfloat16 addend=bfloat16 out_dtype=bfloat16
        - 512 4096 factor=auto addend=auto
    backward:
      op: multiply_add_grad
      doc: The gradients of `multiply_add`.
      inputs: [input, factor, addend, out_grad]
      shape_only: [addend]
      attrs: [scale]
      outputs: [input_grad, factor_grad, addend_grad]
      tolerance: {input_grad: 1.0e-6, factor_grad: 1.0e-6}
      data_type: input
      shares: products
      cost: {operations: 4 * numel(input)}
      bench:
        params: [..., N]
        small: 3x7 300 factor=auto addend=auto scale=0.3
        cases:
          - 512 4096 factor=auto addend=auto
