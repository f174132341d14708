/* Tensors of [b, H, S] as one run of tokens, row after row, and the chunks that it is cut into.
 * A dense tensor then has aligned vectors whatever S is, and short rows leave no thread idle. */
#ifndef OW_OPS_MAMBA_DECAY_CUDA_TOKENS_CUH
#define OW_OPS_MAMBA_DECAY_CUDA_TOKENS_CUH

#include "cuda/divisor.cuh"
#include "cuda/elements.cuh"

/* A thread's consecutive tokens, which start at a multiple of their number. */
constexpr int OW_GROUP = 8;
using ow_group = ow_vector<float, OW_GROUP>;

/* ---- Chunks ---- */

struct ow_chunk {
    int64_t first, end, sequence_end;
};

/* The chunks that hold a group's tokens. */
struct ow_group_chunks {
    int64_t first, end;
    unsigned ends; /* bit i: the group's token i is the last of its chunk */
};

/* Rows go on past the last one, so any token has a chunk. */
struct ow_chunking {
    ow_divisor S, L;    /* L <= S */
    ow_view cu_seqlens; /* already checked; without elements if a row is one sequence */

    __device__ static int64_t remainder(int64_t number, const ow_divisor &by) {
        return by.split(number);
    }

    __device__ int64_t edge(int64_t i) const {
        return ow_read_index(cu_seqlens.data + i * cu_seqlens.stride[0], cu_seqlens.dtype);
    }

    __device__ ow_chunk around(int64_t token) const {
        const int64_t t = remainder(token, S), row = token - t;
        int64_t start = 0, end = S.value;
        for (int64_t low = 0, high = cu_seqlens.numel - 1; high - low > 1;) {
            const int64_t middle = (low + high) >> 1, at = edge(middle);
            if (at <= t)
                low = middle, start = at;
            else
                high = middle, end = at;
        }
        const int64_t first = token - remainder(t - start, L);
        return {first, ow_min(first + L.value, row + end), row + end};
    }

    __device__ ow_chunk after(const ow_chunk &chunk) const {
        if (chunk.end == chunk.sequence_end)
            return around(chunk.end);
        return {chunk.end, ow_min(chunk.end + L.value, chunk.sequence_end), chunk.sequence_end};
    }

    __device__ ow_group_chunks of_group(int64_t first) const {
        ow_chunk chunk = around(first);
        ow_group_chunks all = {chunk.first, 0, 0};
        for (; chunk.end < first + OW_GROUP; chunk = after(chunk))
            all.ends |= 1u << (chunk.end - 1 - first);
        all.ends |= chunk.end == first + OW_GROUP ? 1u << (OW_GROUP - 1) : 0;
        all.end = chunk.end;
        return all;
    }
};

/* ---- Loads and stores ---- */

/* With IS_WIDE, an access is to aligned vectors, and its whole group must exist. Otherwise
 * tokens past the end read as 0, and are not written. */
struct ow_tokens {
    ow_view view;

    bool has_vectors() const {
        int64_t stride;
        return ow_view_merge_axes(&view, view.rank, &stride) &&
               stride == ow_dtype_size(view.dtype) && view.stride[2] == stride &&
               (uintptr_t)view.data % OW_WIDEST_ACCESS == 0;
    }

    /* Wide loads leave the bits to `widen`, so that several tensors can be in flight although their
     * dtypes are known only at run time. */
    template <bool IS_WIDE> __device__ ow_group fetch(int64_t first) const {
        ow_group bits = {};
        if constexpr (IS_WIDE) {
            using quad = ow_vector<float>;
            const bool is_float32 = view.dtype == OPW_FLOAT32;
            const quad *from = &ow_at<quad>(view.data + first * view.stride[2]);
            const quad halves[] = {from[0], is_float32 ? from[1] : quad{}};
            memcpy(&bits, halves, sizeof bits);
        } else {
            walk(first, [&](int i, char *from) { bits.at[i] = ow_read_float(from, view.dtype); });
        }
        return bits;
    }

    template <bool IS_WIDE> __device__ ow_group widen(const ow_group &bits) const {
        if (!IS_WIDE || view.dtype == OPW_FLOAT32)
            return bits;
        return view.dtype == OPW_BFLOAT16 ? unpack<ow_bf16>(bits) : unpack<ow_f16>(bits);
    }

    template <bool IS_WIDE> __device__ void store(int64_t first, const ow_group &values) const {
        if constexpr (!IS_WIDE)
            walk(first, [&](int i, char *to) { ow_write_float(to, view.dtype, values.at[i]); });
        else if (view.dtype == OPW_FLOAT32)
            store_as<float>(first, values);
        else if (view.dtype == OPW_BFLOAT16)
            store_as<ow_bf16>(first, values);
        else
            store_as<ow_f16>(first, values);
    }

  private:
    template <typename T> __device__ static ow_group unpack(const ow_group &bits) {
        ow_vector<T> packed;
        ow_group values;
        memcpy(static_cast<void *>(&packed), &bits, sizeof packed);
        OW_UNROLL
        for (int i = 0; i < OW_GROUP; i++)
            values.at[i] = ow_widen(packed.at[i]);
        return values;
    }

    template <typename T> __device__ void store_as(int64_t first, const ow_group &values) const {
        ow_vector<T, OW_GROUP> narrow;
        OW_UNROLL
        for (int i = 0; i < OW_GROUP; i++)
            narrow.at[i] = ow_narrow<T>(values.at[i]);
        ow_at<ow_vector<T, OW_GROUP>>(view.data + first * sizeof(T)) = narrow;
    }

    /* Calls visit(i, address) for the tokens of a group that exist. */
    template <typename Visit> __device__ void walk(int64_t first, Visit visit) const {
        int64_t t = first % view.shape[2], row = first / view.shape[2];
        int64_t head = row % view.shape[1], batch = row / view.shape[1];
        OW_UNROLL
        for (int i = 0; i < OW_GROUP; i++) {
            if (batch < view.shape[0])
                visit(i, view.data + batch * view.stride[0] + head * view.stride[1] +
                             t * view.stride[2]);
            if (++t == view.shape[2])
                t = 0, head++;
            if (head == view.shape[1])
                head = 0, batch++;
        }
    }
};

#endif
