family: quant

ops:
  pack:
    doc: |
      Rearranges int8 weights into the order in which this CPU's kernels read them.

      The result can stand for `b` in any op of this family. It may be copied to any address, but
      it is no storage format: another ISA tier or another release may refuse it.
    inputs:
      b: {dtype: int8, shape: [k, n], doc: "Weights; for a linear layer, the transpose of its `weight`."}
    outputs:
      packed: {dtype: uint8, shape: [packed_size], doc: A header and the weights.}
    data_type: b
    limits: {k: 131071}
    infer: ow_pack_infer
    check: ow_pack_check
    bench:
      params: [k, n, layout b]
      case: k=300 n=200
      timed: k=1024 n=64,512,4096
      cases:
        - 4096 4096 1

  unpack:
    doc: Recovers the weights that `pack` was given.
    inputs:
      packed:
        dtype: int8
        shape: [k, n]
        packed_by: pack
        packed_only: true
        doc: Packed weights. Shape inference reads their header, so it needs their data.
    outputs:
      b: {dtype: int8, shape: [k, n], doc: The weights.}
    data_type: packed
    infer: ow_unpack_infer
    bench:
      params: [k, n]
      case: k=300 n=200
      timed: k=1024 n=64,512,4096
      cases:
        - 4096 4096
