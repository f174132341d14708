family: quant

ops:
  quantize_per_token:
    doc: |
      Quantizes each row to int8 with a scale of its own.

      With M = max |x| over the row, in float32:

          scale = M / 127        q = round_to_nearest_even(x * (127 / M))

      A row of zeros has scale 0. A row that holds NaN or infinity has that as its scale, and
      q = 0. Where 127 / M would overflow, the row is first multiplied by 2^64, which is exact.
    inputs:
      x: {dtype: [float32, bfloat16, float16], shape: [..., k], doc: Activations.}
    outputs:
      q: {dtype: int8, shape: like x, doc: "Codes in [-127, 127]."}
      scale: {dtype: float32, shape: [...], doc: One scale per row.}
    devices: [cpu, cuda]
    data_type: x
    cost: {operations: 2 * numel(x)}
    bench:
      params: [..., k]
      rows: ...
      case: dims=70 k=300
      data:
        x: {normal: 1, rows: [0, 1.0e-6, 20]}
      variants: [dims=3x23, dims=7 k=8200]
      timed: k=4096 dims=8,64,512
      cases:
        - 2048 4096
        - 2048 4096 x=bfloat16
