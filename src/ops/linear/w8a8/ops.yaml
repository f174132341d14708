family: quant
doc: W8A8 matrix products, with int8 weights scaled per channel and activations per token or per block.

declarations: |
  /* The length in bytes of what opw_pack makes of [k, n] weights on this CPU. */
  OPW_API opw_status opw_packed_size(int64_t k, int64_t n, int64_t *size);

ops:
  quant_matmul:
    doc: |
      Multiplies two int8 matrices and scales the result per token and per channel.

          out[i, j] = float32(sum_k a[i, k] * b[k, j]) * b_scale[j] * a_scale[i] + bias[j]

      The sum is exact. Each later step is rounded to float32, from left to right, and the result
      once more to `out_dtype`, where an overflow gives infinity. So the bits do not depend on the
      ISA, the thread count or the other rows of `a`.

      With `block_size`, each row of `a` is cut into blocks of that many elements, of which the last
      may be short, and each has a scale of its own. In place of float32(sum) then stands

          total = fma(sum over block t of a[i, k] * b[k, j], a_block_scale[i, t], total)

      in float32, from 0 and in the order of t. Those bits do not depend on the machine either.
    inputs:
      a: {dtype: int8, shape: [m, k], doc: Activations.}
      b: &weights
        dtype: int8
        shape: [k, n]
        packed_by: pack
        doc: Weights; for a linear layer, the transpose of its `weight`.
      a_scale:
        dtype: &floats [float32, bfloat16, float16]
        shape: [m]
        sample: [0.001, 0.02]
        doc: One scale per token.
      b_scale: &channel_scales
        dtype: *floats
        shape: [n]
        sample: [0.001, 0.02]
        doc: One scale per output channel.
      bias: &bias {dtype: *floats, shape: [n], optional: true, doc: Added last.}
      a_block_scale:
        dtype: *floats
        optional: true
        since: 2
        sample: [0.5, 2]
        doc: "[m, ceil(k / block_size)]: one scale per block. It comes with `block_size`."
    attrs:
      out_dtype: {type: dtype, choices: *floats, default: float16, doc: The dtype of the result.}
      block_size: &block_size
        type: int
        none: 0
        since: 2
        doc: 64 or 128, for a scale per block of so many activations.
    outputs:
      out: {dtype: like out_dtype, shape: [m, n], doc: The product.}
    devices: [cpu, cuda]
    data_type: out_dtype
    limits: {k: 131071}
    infer: ow_quant_matmul_infer
    check: ow_quant_matmul_check
    cost: {unit: int8, operations: 2 * m * n * k}
    bench:
      params: [m, n, k, layout a, layout b]
      rows: m
      case: m=70 n=200 k=300
      data:
        a_scale: {values: [0], stays_float32: true}
        b_scale: &scale_data {values: [0], stays_float32: true}
        bias: {normal: 1}
        a_block_scale: {values: [0], stays_float32: true}
      variants:
        - block_size=64
        - block_size=128 bias=auto
        - a_scale=bfloat16 b_scale=bfloat16
        - m=64 n=64 k=64
        - m=3 n=20 k=8200
      timed: n=1024 k=1024 m=1,32,512
      cases:
        - 1 4096 4096 0 1 b=packed out_dtype=bfloat16
        - 4 4096 4096 0 1 b=packed out_dtype=bfloat16
        - 16 4096 4096 0 1 b=packed out_dtype=bfloat16
        - 64 4096 4096 0 1 b=packed out_dtype=bfloat16
        - 256 4096 4096 0 1 b=packed out_dtype=bfloat16
        - 2048 4096 4096 0 1 b=packed out_dtype=bfloat16
        - 512 14336 4096 0 1 b=packed out_dtype=bfloat16
        - 512 4096 14336 0 1 b=packed out_dtype=bfloat16
        - 256 512 1024 0 1 b=packed out_dtype=bfloat16
        - 128 768 768 0 1 b=packed out_dtype=bfloat16
        - 333 1000 1111 0 1 b=packed out_dtype=bfloat16
        - 1 4096 4096 0 1
        - 16 4096 4096 0 1
        - 256 4096 4096 0 1
        - 1 4096 4096 0 0
        - 256 4096 4096 0 0
        - 256 4096 4096 1 1

  quant_linear:
    doc: |
      A linear layer with int8 weights on float activations.

      It gives the bits of `quantize_per_token` followed by `quant_matmul`, without their
      temporary. A row of zeros gives the bias; NaN or infinity makes its own row NaN.

      With one scale for a row, a single outlier coarsens all of it, which ruins some language
      models. With `block_size`, `quantize_per_token` is applied to each block of a row instead, and
      its scales are the `a_block_scale` of `quant_matmul`, with an `a_scale` of 1. The total is
      formed before `b_scale` applies, so it is sure to stay finite only while |x| < 2^103.
    inputs:
      x: {dtype: *floats, shape: [..., k], autocasts: true, doc: Activations.}
      b: *weights
      b_scale: *channel_scales
      bias: *bias
    attrs:
      block_size: *block_size
    outputs:
      out: {dtype: like x, shape: [..., n], doc: The layer's output.}
    devices: [cpu, cuda]
    data_type: x
    limits: {k: 131071}
    infer: ow_quant_linear_infer
    check: ow_quant_linear_check
    cost: {unit: int8, operations: 2 * numel(x) * n}
    bench:
      params: [..., n, k, layout b]
      rows: ...
      case: dims=70 n=200 k=300
      data:
        x: {normal: 1, rows: [0, 1.0e-6, 20]}
        b_scale: *scale_data
        bias: {normal: 1}
      variants: [block_size=64, block_size=128 bias=auto, b_scale=bfloat16, dims=3x23, dims=3 n=20 k=8200]
      timed: n=1024 k=1024 dims=1,32,512
      cases:
        - 1 4096 4096 1 b=packed x=bfloat16
        - 32 4096 4096 1 b=packed x=bfloat16
        - 512 4096 4096 1 b=packed x=bfloat16
        - 128 3072 768 1 b=packed bias=float32
        - 1 4096 4096 1 b=packed x=bfloat16 block_size=128
        - 512 4096 4096 1 b=packed x=bfloat16 block_size=128
        - 128 3072 768 1 b=packed bias=float32 block_size=64
    backward:
      op: quant_linear_grad
      doc: |
        The straight-through gradients of `quant_linear`, which take the rounding of `x` for exact.

            x_grad[i, k] = sum_j out_grad[i, j] * b_scale[j] * b[k, j]
            bias_grad[j] = sum_i out_grad[i, j]

        Products and sums are in float32 or wider. The weights and their scales get no gradient.
      inputs: [x, b, b_scale, bias, out_grad]
      shape_only: [x, bias]
      outputs: [x_grad, bias_grad]
      tolerance: {x_grad: 2.0e-5, bias_grad: 1.0e-12}
      data_type: x
      devices: [cpu, cuda]
      check: ow_quant_linear_grad_check
      cost: {unit: float32, operations: 2 * numel(x) * n}
      bench:
        params: [..., n, k, layout b]
        rows: ...
        cases:
          - 512 4096 4096 1 b=packed
