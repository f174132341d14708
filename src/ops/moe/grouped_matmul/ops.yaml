ops:
  grouped_matmul:
    doc: |
      Multiplies each run of rows by a matrix of its own.

          out[r] = weight[e] . x[r] + bias[e]        for offsets[e] <= r < offsets[e + 1]

      Sums are in float32. Rows outside all runs are not read, and give zeros. Weights that are stored
      as [E, K, N] are passed as a transposed view; they are read where they lie.
    inputs:
      x: {dtype: &floats [float32, bfloat16, float16], shape: [M, K], autocasts: true, doc: "The rows, sorted by group."}
      weight: {dtype: like x, shape: [E, N, K], autocasts: true, doc: "A matrix per group, each as a linear layer holds it."}
      offsets: {dtype: [int64, int32], shape: [edges], doc: "E + 1 values in [0, M] that never decrease."}
      bias: {dtype: *floats, shape: [E, N], optional: true, doc: A vector per group.}
    outputs:
      out: {dtype: like x, shape: [M, N], tolerance: &sums [2.0e-5, 0, 1.0e-2], doc: The products.}
    data_type: x
    limits: {N: 16777216, K: 16777216}
    infer: ow_grouped_matmul_infer
    check: ow_grouped_matmul_check
    cost: {unit: float, operations: 2 * M * N * K}
    bench:
      params: []
      small: x=[100,96] weight=[4,80,96] offsets={0,70,70,73,100}
      case: M=300 N=80 K=100 E=5 edges=E+1
      data:
        x: {normal: 1, rows: [0]}
        weight: {normal: 1, fan_in: -1}
        bias: {normal: 1}
      variants:
        - M=100 E=5 offsets={0,0,70,71,90,90} bias=auto
        - M=100 E=3 offsets={7,40,40,100}
        - M=20 E=2 offsets={0,0,0}
        - offsets=int32
      timed: N=512 K=512 E=8 M=16,256,2048
      cases:
        - x=bfloat16[256,2048] weight=[4,512,2048] offsets={0,60,130,190,256}
    backward:
      op: grouped_matmul_grad
      doc: The gradients of `grouped_matmul`. Groups without rows, and rows outside all groups, get zeros.
      inputs: [x, weight, offsets, bias, out_grad]
      shape_only: [bias]
      outputs: [x_grad, weight_grad, bias_grad]
      tolerance: {x_grad: *sums, weight_grad: *sums, bias_grad: *sums}
      data_type: x
      infer: ow_grouped_matmul_grad_infer
      check: ow_grouped_matmul_grad_check
      cost: {unit: float, operations: 4 * M * N * K}
      bench:
        params: []
        small: x=[100,96] weight=[4,80,96] offsets={0,70,70,73,100}
        cases:
          - x=bfloat16[256,2048] weight=[4,512,2048] offsets={0,60,130,190,256}
