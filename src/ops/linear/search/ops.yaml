family: quant

ops:
  quantize_groups:
    doc: |
      Quantizes weights to 4 or 8 bits, with a scale and an integer zero for each group of inputs.

      The results are what `pack_groups` takes: w is about (code - zero) * scale. A group gets the
      scale and the zero that leave the least sum of importance * error^2, among trials whose step
      is the group's range over a little less or more than the codes that there are. Each trial
      fits its scale by least squares, and is judged with that scale rounded as it is stored.
      Every code is then the nearest to its weight.

      0 is always exact, and no dequantized weight overflows the dtype. A scale is at least 2^-24
      in float16 and 2^-126 otherwise. A group that holds NaN or infinity has the scale NaN. The
      results have the same bits on every CPU.
    inputs:
      weight: {dtype: [float32, bfloat16, float16], shape: [n, k], doc: A row for each output.}
      importance:
        dtype: float32
        shape: [k]
        optional: true
        sample: [0, 1]
        doc: |
          What an error costs for each input, such as the mean square of the activations. It must
          be finite and not negative. An input counts at least 2^-16 of the most in its group.
    attrs:
      bits: {type: int, default: 4, min: 4, max: 8, doc: 4 or 8.}
      group_size:
        type: int
        default: 32
        min: 1
        doc: A multiple of 16, or k. The last group may be short.
      symmetric:
        type: bool
        default: false
        doc: |
          Every zero is 8 or 128, and need not be stored. With 4 bits a scale may then be negative,
          so that the largest weight can take the code -8.
    outputs:
      codes:
        dtype: uint8
        shape: [n, code_bytes]
        doc: With 4 bits, two to a byte from the low bits up. An odd k ends with 0.
      scale: {dtype: like weight, shape: [n, groups], doc: The step between two codes.}
      zero: {dtype: uint8, shape: [n, groups], doc: The code of 0.}
    signature: [weight, "*", bits, group_size, importance, symmetric]
    data_type: weight
    infer: ow_quantize_groups_infer
    check: ow_quantize_groups_check
    checks_floats: true
    cost: {operations: 500 * n * k, unit: float32}
    bench:
      params: [n, k]
      rows: n
      finite: true
      small: 37 83
      case: n=37 k=83
      data:
        weight: {normal: 0.02, rows: [0, 0.001, 100], values: [0, 0.2]}
        importance: {uniform: [0, 1], scales: [0, 0.01, 100], values: [0]}
      variants: [bits=8, bits=8 symmetric=true, group_size=16, k=300 group_size=128 importance=auto, k=83 group_size=83]
      timed: k=1024 n=16,64,256
      cases:
        - 2048 2048 weight=bfloat16
        - 2048 2048 weight=bfloat16 group_size=128 importance=auto
        - 2048 2048 weight=bfloat16 bits=8 group_size=2048 symmetric=true
