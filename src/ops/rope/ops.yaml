doc: Rotary position embeddings.

ops:
  rope:
    doc: |
      Rotates pairs of each head's channels by the angles of the token's position p.

          (a, b) of pair i  becomes  (a*cos[p,i] - b*sin[p,i], b*cos[p,i] + a*sin[p,i])

      Pair i is channels (i, pairs + i), as in transformers' `rotate_half`, or (2i, 2i + 1) if
      `interleaved`. The channels from 2 * pairs on are copied. Scaled frequencies and YaRN's factor
      go into the tables. The arithmetic is float32, rounded once to the dtype of `input`.
    inputs:
      input: {dtype: &floats [float32, bfloat16, float16], shape: [..., heads, D], doc: "Queries, keys or both, such as [B, S, heads, D]."}
      cos: {dtype: *floats, shape: [P, pairs], rows_used: position_ids, doc: "A row for each position, with 2 * pairs <= D."}
      sin: {dtype: like cos, shape: like cos, rows_used: position_ids, doc: The sines of the same angles.}
      position_ids:
        dtype: [int64, int32]
        shape: [...]
        optional: true
        sample: [0, P]
        doc: "In [0, P). By default a token's position is its index along the axis before `heads`."
    attrs:
      interleaved: {type: bool, default: false, doc: "Pairs are neighbours, as in GPT-J."}
    outputs:
      out: {dtype: like input, shape: like input, may_alias: input, keeps_layout: true, tolerance: 1.0e-6, doc: The result.}
    data_type: input
    shares: rotation
    infer: ow_rotation_infer
    check: ow_rotation_check
    cost: {operations: 3 * numel(input)}
    bench:
      params: [..., heads, D, P, pairs]
      small: 2x7 3 70 11 19 position_ids=auto
      case: dims=2x21 heads=4 D=64 P=300 pairs=D//2 position_ids=auto
      data:
        input: {normal: 1, rows: [0, 100]}
        cos: {stays_float32: true}
      variants:
        - pairs=D//4
        - pairs=D//4 interleaved=true
        - D=70 pairs=19 position_ids=none
        - dims=37
        - position_ids=int32
        - cos=bfloat16
      timed: heads=16 D=128 P=1024 dims=1x16,1x128,1x1024
      cases:
        - 1x1 40 128 8192 64 input=bfloat16 position_ids=auto
        - 1x2048 40 128 8192 64 input=bfloat16
        - 1x2048 40 128 8192 32 interleaved=true
    backward:
      op: rope_grad
      doc: The gradient of `rope`, which is the rotation back. The tables get none.
      inputs: [cos, sin, position_ids, out_grad]
      attrs: [interleaved]
      outputs: [input_grad]
      may_alias: {input_grad: out_grad}
      tolerance: {input_grad: 1.0e-6}
      data_type: out_grad
      shares: rotation
      infer: ow_rotation_infer
      check: ow_rotation_check
      cost: {operations: 3 * numel(out_grad)}
      bench:
        params: [..., heads, D, P, pairs]
        small: 2x7 3 70 11 19 position_ids=auto
        cases:
          - 1x2048 40 128 8192 64 out_grad=bfloat16
