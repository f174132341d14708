family: groups
doc: Weights of 4 and 8 bits with a scale for each group of inputs, such as GPTQ, AWQ, FP4 and FP8.

declarations: |
  /* What opw_pack_groups was given, apart from the values. */
  typedef struct opw_groups_layout {
      int64_t out_features, in_features, group_size;
      const char *kind;      /* a static string */
      opw_dtype scale_dtype; /* OPW_UINT8 for E4M3 */
      bool has_zero, has_table, has_channel_scale, has_order;
  } opw_groups_layout;

  /* Reads the header of a packed matrix, for opw_unpack_group_tensors. A matrix without rows has
   * none, and counts as u8 without inputs. */
  OPW_API opw_status opw_groups_layout_of(const opw_tensor *packed, opw_groups_layout *layout);

ops:
  pack_groups:
    doc: |
      Arranges low-bit weights in the order in which the kernels read them.

      They stand for a matrix [n, k], in which G consecutive columns of `codes` share a scale:

          w[j, order[c]] = (value(codes[j, c]) - zero[j, c / G]) * scale[j, c / G] * channel_scale[j]

      Nothing is rounded again, and `unpack_groups` gives the arguments back. The bytes are the same
      on every CPU and may be copied to any address, but another release may refuse them. The result
      has n rows only so that its shape tells n: it cannot be sliced or concatenated.
    inputs:
      codes:
        dtype: uint8
        shape: [n, code_bytes]
        doc: A byte for each weight; for `u4`, one for two, with the first in the low nibble.
      scale:
        dtype: [float32, bfloat16, float16, uint8]
        shape: [n, groups]
        sample: [-0.02, 0.02]
        doc: One for each of the ceil(k / G) groups, of either sign and finite. It keeps its dtype.
      zero:
        dtype: uint8
        shape: like scale
        sample: [0, 15]
        optional: true
        doc: The code that stands for 0; by default 8 for `u4` and 128 for `u8`. A table and `e4m3` have none.
      table:
        dtype: int8
        shape: [16]
        optional: true
        doc: The value of each `u4` code. Twice FP4 is 0, 1, 2, 3, 4, 6, 8, 12, then their negatives.
      channel_scale:
        dtype: float32
        shape: [n]
        optional: true
        sample: [0.5, 2]
        doc: A finite factor for each row, such as FP4's 1/2 or NVFP4's global scale.
      order:
        dtype: [int32, int64]
        optional: true
        doc: "[k]: the input that each column of `codes` multiplies. For GPTQ, a stable argsort of `g_idx`."
    attrs:
      kind: &kind
        type: string
        choices: [u4, u8, e4m3]
        doc: Codes are unsigned integers of 4 or 8 bits, or FP8 numbers other than NaN.
      group_size: &group_size
        type: int
        min: 0
        max: 2147483647
        doc: "G: a multiple of 16, or k. The last group may be short."
      in_features:
        type: int
        min: -1
        max: 2147483647
        none: -1
        doc: k. It is needed only if it is odd with `u4`, and neither `order` nor `group_size` tells it.
      scale_kind:
        type: string
        choices: [float, e4m3]
        default: float
        doc: With `e4m3`, `scale` is uint8 and holds FP8 numbers, as NVFP4's does.
    outputs:
      packed: {dtype: uint8, shape: [n, width], doc: A header and the weights. It must be contiguous.}
    signature: [codes, scale, "*", kind, group_size, zero, table, channel_scale, order, in_features, scale_kind]
    data_type: codes
    limits: {n: 2147483647}
    infer: ow_pack_groups_infer
    check: ow_pack_groups_check
    checks_floats: true
    bench:
      params: [n, code_bytes, groups]
      small: 37 40 3 kind=u4 group_size=32 scale=float32
      finite: true
      case: n=200 code_bytes=150 kind=u4 group_size=32
      variants:
        - zero=auto order=auto scale=float16
        - table=auto channel_scale=auto group_size=16 scale=uint8 scale_kind=e4m3
        - kind=u8 zero=auto scale=bfloat16
        - in_features=299
        - group_size=300
      timed: code_bytes=1024 n=64,512,4096
      cases:
        - 4096 2048 128 kind=u4 group_size=32 scale=bfloat16 zero=auto
        - 4096 4096 32 kind=u8 group_size=128

  unpack_group_tensors:
    doc: |
      Recovers the tensors that `pack_groups` was given.

      The attributes must be those of the matrix, which `opw_groups_layout_of` tells in C. In Python,
      `unpack_groups` does both steps. A tensor that the matrix lacks gets the values that have no
      effect: the default zero or else 0, a table and an order that count up, and ones.
    inputs:
      packed: {dtype: uint8, shape: [n, width], groups_of: in_features, doc: The result of `pack_groups`.}
    attrs:
      kind: *kind
      group_size: *group_size
      in_features: {type: int, min: 0, max: 2147483647, doc: k.}
      scale_dtype:
        type: dtype
        choices: [float32, bfloat16, float16, uint8]
        default: float32
        doc: uint8 stands for E4M3.
    outputs:
      codes: {dtype: uint8, shape: [n, code_bytes], doc: "With an odd k, the last nibble of `u4` is 0."}
      scale: {dtype: like scale_dtype, shape: [n, groups], doc: One for each group.}
      zero: {dtype: uint8, shape: [n, groups], optional: true, doc: One for each group.}
      table: {dtype: int8, shape: [16], optional: true, doc: The value of each `u4` code.}
      channel_scale: {dtype: float32, shape: [n], optional: true, doc: One for each row.}
      order: {dtype: int32, shape: [in_features], optional: true, doc: The input of each column of `codes`.}
    signature: [packed, "*", kind, group_size, in_features, scale_dtype]
    data_type: packed
    infer: ow_unpack_group_tensors_infer
    check: ow_unpack_group_tensors_check
    describe: ow_unpack_group_tensors_describe
    bench:
      params: [n, in_features]
      small: 37 80 kind=u4 group_size=32 scale_dtype=float32
      case: n=200 in_features=300 kind=u4 group_size=32
      variants:
        - packed=u4-g128-float16-zero-order group_size=128 scale_dtype=float16
        - packed=u4-g16-e4m3_scale-fp4-channel_scale group_size=16 scale_dtype=uint8
        - packed=u8-g32-zero kind=u8
        - packed=e4m3-g32 kind=e4m3
      timed: in_features=2048 n=64,512,4096
      cases:
        - 4096 4096 kind=u4 group_size=32 scale_dtype=bfloat16 packed=u4-g32-bfloat16-zero
