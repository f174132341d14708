doc: Linear layers with float weights.

ops:
  linear:
    doc: |
      A linear layer, as `torch.nn.functional.linear` with a matrix of weights and a vector of biases.

          out[..., j] = sum_k input[..., k] * weight[j, k] + bias[j]

      Sums are in float32, and the result is rounded once. The weights are read where they lie, and
      nothing is kept between calls. Those that are stored as [k, n] are passed as a transposed view.
    inputs:
      input: {dtype: &floats [float32, bfloat16, float16], shape: [..., k], autocasts: true, doc: Activations.}
      weight: {dtype: like input, shape: [n, k], autocasts: true, doc: A row per output channel.}
      bias: {dtype: *floats, shape: [n], optional: true, doc: Added last.}
    outputs:
      out: {dtype: like input, shape: [..., n], tolerance: &sums [2.0e-5, 0, 1.0e-2], doc: The layer's output.}
    data_type: input
    limits: {n: 16777216, k: 16777216}
    cost: {unit: float, operations: 2 * numel(input) * n}
    bench:
      params: [..., n, k]
      rows: ...
      finite: true # bf16 dot products take a subnormal for 0, and infinity times that is NaN
      case: dims=70 n=200 k=300 bias=auto
      data:
        input: {normal: 1, rows: [0, 100]}
        weight: {normal: 1, fan_in: 1, rows: [0]}
        bias: {normal: 1}
      variants: [dims=3x23, n=64 k=64, dims=3 n=20 k=4100, dims=1 bias=none]
      timed: n=1024 k=1024 dims=1,32,512
      cases:
        - 1 4096 4096 input=bfloat16
        - 8 4096 4096 input=bfloat16
        - 512 4096 4096 input=bfloat16
        - 1 4096 4096
        - 128 3072 768 bias=float32
    backward:
      op: linear_grad
      doc: |
        The gradients of `linear`, with i running over all leading axes. Sums are in float32 or wider.

            input_grad[i, k] = sum_j out_grad[i, j] * weight[j, k]
            weight_grad[j, k] = sum_i out_grad[i, j] * input[i, k]
            bias_grad[j] = sum_i out_grad[i, j]
      inputs: [input, weight, bias, out_grad]
      shape_only: [bias]
      outputs: [input_grad, weight_grad, bias_grad]
      tolerance: {input_grad: *sums, weight_grad: *sums, bias_grad: *sums}
      data_type: input
      cost: {unit: float, operations: 4 * numel(input) * n}
      bench:
        params: [..., n, k]
        finite: true
        cases:
          - 512 2048 2048 input=bfloat16
          - 128 3072 768 bias=float32
