family: groups

ops:
  group_linear:
    doc: |
      A linear layer with the low-bit weights of `pack_groups` on float activations.

          out[i, j] = sum_c x[i, c] * w[j, c] + bias[j]

      By default it multiplies integers. Each row of `x`, in the order of the codes, is cut into
      blocks of B: the largest of 128, 64, 32 and 16 that divides the group size, or 128 if that is
      k. `quantize_per_token` gives each block its codes q and its scale a. Then, in float32,

          total = fma(float32(sum over the block of q * (value - zero)) * scale, a, total)
          out = total * channel_scale + bias

      from 0 and in the order of the blocks. The sum is exact, every other step is rounded, and the
      result once more to the dtype of `x`. So the bits do not depend on the ISA, the thread count or
      the other rows. NaN or infinity makes its own row NaN.

      With `activations="float"`, and always for `e4m3`, `x` is not quantized, and sums are in float32.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [..., k], autocasts: true, doc: Activations.}
      packed: {dtype: uint8, shape: [n, width], groups_of: k, doc: The result of `pack_groups`.}
      bias: {dtype: *floats, shape: [n], optional: true, doc: Added last.}
    attrs:
      activations:
        type: string
        choices: [int8, float]
        default: int8
        doc: "`float` is slower, but does not round `x`."
    outputs:
      out: {dtype: like x, shape: [..., n], tolerance: &sums [2.0e-5, 0, 1.0e-2], exact_on_integers: true, doc: The layer's output.}
    data_type: x
    limits: {n: 2147483647, k: 2147483647}
    check: ow_group_linear_check
    describe: ow_group_linear_describe
    cost: {unit: int8, operations: 2 * numel(x) * n}
    bench:
      params: [..., n, k]
      rows: ...
      case: dims=70 n=200 k=300
      data:
        x: {normal: 1, rows: [0, 1.0e-6, 20]}
        bias: {normal: 1}
      variants:
        - packed=u4-g32-bfloat16-zero
        - packed=u4-g128-float16-zero-order
        - packed=u4-g16-e4m3_scale-fp4-channel_scale
        - packed=u4-g64-table
        - packed=u8-g128-bfloat16
        - packed=u8-gk-zero
        - packed=e4m3-g128-float32
        - packed=u4-g128-float16-zero-order activations=float bias=auto
        - dims=3x23
      timed: n=1024 k=1024 dims=1,32,512
      cases:
        - 1 4096 4096 x=bfloat16 packed=u4-g32-bfloat16-zero
        - 1 4096 4096 x=bfloat16 packed=u4-g128-bfloat16
        - 1 4096 4096 x=bfloat16 packed=u4-g16-e4m3_scale-fp4-channel_scale
        - 1 4096 4096 x=bfloat16 packed=u8-g128-bfloat16
        - 1 4096 4096 x=bfloat16 packed=e4m3-g128-float32
        - 4 4096 4096 x=bfloat16 packed=u4-g32-bfloat16-zero
        - 32 4096 4096 x=bfloat16 packed=u4-g32-bfloat16-zero
        - 512 4096 4096 x=bfloat16 packed=u4-g32-bfloat16-zero
        - 512 4096 4096 x=bfloat16 packed=u4-g128-bfloat16
        - 512 4096 4096 x=bfloat16 packed=u4-g128-float16-zero-order
        - 512 4096 4096 x=bfloat16 packed=u4-g32-bfloat16-fp4-channel_scale
        - 512 4096 4096 x=bfloat16 packed=u8-g128-bfloat16
        - 512 4096 4096 x=bfloat16 packed=e4m3-g128-float32
    backward:
      op: group_linear_grad
      doc: |
        The straight-through gradients of `group_linear`, which take the rounding of `x` for exact.

            x_grad[i, c] = sum_j out_grad[i, j] * w[j, c]
            bias_grad[j] = sum_i out_grad[i, j]

        Products and sums are in float32 or wider. The weights get no gradient.
      inputs: [x, packed, bias, out_grad]
      shape_only: [x, bias]
      outputs: [x_grad, bias_grad]
      tolerance: {x_grad: *sums, bias_grad: 1.0e-12}
      data_type: x
      check: ow_group_linear_grad_check
      describe: ow_group_linear_describe
      cost: {unit: float32, operations: 2 * numel(x) * n}
      bench:
        params: [..., n, k]
        rows: ...
        cases:
          - 512 4096 4096 packed=u4-g32-bfloat16-zero
