ops:
  block_diagonal_linear:
    doc: |
      A linear layer in which each block of channels has a matrix of its own, as in DeepSeek-V4's
      grouped output projection.

          out[..., b, j] = sum_k input[..., b, k] * weight[b, j, k] + bias[b, j]

      Sums are in float32, and the result is rounded once. No tensor is transposed or copied. A
      weight that is stored as [blocks * n, k] is passed as a view.
    inputs:
      input: {dtype: &floats [float32, bfloat16, float16], shape: [..., blocks, k], autocasts: true, doc: Activations.}
      weight: {dtype: like input, shape: [blocks, n, k], autocasts: true, doc: "The blocks of the diagonal, each as a linear layer holds it."}
      bias: {dtype: *floats, shape: [blocks, n], optional: true, doc: Added last.}
    outputs:
      out: {dtype: like input, shape: [..., blocks, n], tolerance: &sums [2.0e-5, 0, 1.0e-2], doc: The layer's output.}
    data_type: input
    limits: {blocks: 65536, n: 16777216, k: 16777216}
    cost: {unit: float, operations: 2 * numel(input) * n}
    bench:
      params: [..., blocks, n, k]
      rows: ...
      finite: true
      case: dims=35 blocks=3 n=70 k=150 bias=auto
      data:
        input: {normal: 1, rows: [0, 100]}
        weight: {normal: 1, fan_in: 2, rows: [0]}
        bias: {normal: 1}
      variants: [dims=2x17, n=64 k=64, dims=2 n=20 k=4100, dims=1 bias=none]
      timed: blocks=4 n=256 k=1024 dims=1,32,512
      cases:
        - 1 8 1024 4096 input=bfloat16
        - 128 8 1024 4096 input=bfloat16
    backward:
      op: block_diagonal_linear_grad
      doc: The gradients of `block_diagonal_linear`, which are those of `linear` for each block.
      inputs: [input, weight, bias, out_grad]
      shape_only: [bias]
      outputs: [input_grad, weight_grad, bias_grad]
      tolerance: {input_grad: *sums, weight_grad: *sums, bias_grad: *sums}
      data_type: input
      cost: {unit: float, operations: 4 * numel(input) * n}
      bench:
        params: [..., blocks, n, k]
        finite: true
        cases:
          - 128 8 1024 4096 input=bfloat16
