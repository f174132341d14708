family: attention

ops:
  kv_cache_update:
    doc: |
      Writes the keys and values of new tokens into a dense or paged cache.

      The n new tokens are the last of their sequence: token i of sequence b goes to position
      j = seqused_k[b] - n + i. The same caches, `seqused_k` and `block_table` then serve `attention`.

          the caches              position j of sequence b
          [B, Sk, G, .]           [b, j]
          [blocks, size, G, .]    [block_table[b, j // size], j % size]

      Any strides do, so a [B, G, Sk, D] cache goes in transposed. The rest of the caches is
      neither read nor written. There is no gradient.
    inputs:
      k_cache: {dtype: [float32, bfloat16, float16], shape: [Bk, Sk, G, D], in_place: true, rows_used: k, doc: The keys of all tokens.}
      v_cache: {dtype: like k_cache, shape: [Bk, Sk, G, Dv], in_place: true, rows_used: v, doc: Their values.}
      k: {dtype: like k_cache, shape: [B, n, G, D], doc: The keys of the new tokens.}
      v: {dtype: like k_cache, shape: [B, n, G, Dv], doc: Their values.}
      seqused_k: {dtype: &indices [int32, int64], shape: [B], sample: [1, Sk], doc: "The length of each sequence, with its new tokens."}
      block_table:
        dtype: *indices
        shape: [B, pages]
        optional: true
        sample: counting
        doc: The blocks of each sequence. Only pages with a new token are read, and no two of those may be one block.
    signature: [k_cache, v_cache, k, v, "*", seqused_k, block_table]
    data_type: k_cache
    infer: ow_kv_cache_update_infer
    check: ow_kv_cache_update_check
    cost: {operations: numel(k) + numel(v)}
    bench:
      params: [B, n, Sk, G, D, Dv]
      small: 2 5 19 3 24 20 Bk=2 seqused_k={5,17} block_table=none
      case: B=2 n=5 Sk=19 G=3 D=24 Dv=D Bk=B
      scenarios:
        decode: n=1
        paged: Sk=4 pages=3 Bk=B*pages+1 block_table=auto
      data:
        k: &new {normal: 1, rows: [0], values: [60000]}
        v: *new
      variants: [Dv=40]
      timed: B=1 G=8 D=128 Sk=n+64 n=16,128,1024
      cases:
        - 1 1 8192 8 128 128 Bk=1 k_cache=bfloat16
        - 1 2048 2048 8 128 128 Bk=1 k_cache=bfloat16 seqused_k={2048}
