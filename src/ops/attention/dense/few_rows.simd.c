/* A few rows, as in decoding. Memory bounds them, so each key and value is read once, in place. */
#include "gemm/split.h"
#include "ops/attention/dense/scores.h"

enum {
    ROWS = VF_REGISTERS > 16 ? 4 : 3, /* of a micro-kernel */
    WIDTH = 4,                        /* its keys, or its vectors of channels */
    CHUNK = 16,                       /* the values that it adds at a time */
    LEAD = 32                         /* how many keys or values ahead it prefetches */
};

/* The rows [row, row + ROWS) and some keys or values. from[i + LEAD] is read later. */
typedef struct operands {
    ow_floats channels; /* the queries, or the sums */
    ow_floats scores;
    const char *const *from;
    int64_t count, width;
} operands;

/* Adds the products of up to a vector of channels from c on. */
OW_INLINE void add_products(vf *acc, operands in, opw_dtype dtype, int rows, int64_t c,
                            int64_t count) {
    const int64_t offset = c * ow_dtype_size(dtype);
    OW_UNROLL
    for (int j = 0; j < WIDTH; j++) {
        const vf key = vf_load_upto(in.from[j] + offset, dtype, count);
        OW_UNROLL
        for (int r = 0; r < rows; r++)
            acc[r * WIDTH + j] = vf_accumulate(
                acc[r * WIDTH + j], *(const vf *)(ow_floats_row(in.channels, r) + c), key);
    }
}

OW_INLINE void prefetch_keys(operands in, int64_t offset) {
    OW_UNROLL
    for (int j = 0; j < WIDTH; j++)
        ow_prefetch((uintptr_t)in.from[j + LEAD] + (uintptr_t)offset);
}

/* The dots of `rows` queries with WIDTH keys. */
OW_INLINE void dot_tile(operands in, opw_dtype dtype, int rows) {
    vf acc[ROWS * WIDTH];
    OW_UNROLL
    for (int i = 0; i < ROWS * WIDTH; i++)
        acc[i] = vf_splat(0);
    const int64_t size = ow_dtype_size(dtype), per_line = OW_CACHE_LINE / size;
    int64_t c = 0;
    for (; c + per_line <= in.width; c += per_line) {
        prefetch_keys(in, c * size);
        OW_UNROLL
        for (int i = 0; i < per_line; i += VF_LANES)
            add_products(acc, in, dtype, rows, c + i, VF_LANES);
    }
    for (; c < in.width; c += VF_LANES) {
        prefetch_keys(in, c * size);
        add_products(acc, in, dtype, rows, c, in.width - c);
    }
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vf dots = vf_reduce_four(acc + r * WIDTH);
        memcpy(ow_floats_row(in.scores, r), &dots, sizeof(float[WIDTH]));
    }
}

/* Adds the weighted values to `vectors` of channels from c on. A single one may be partial. */
OW_INLINE void axpy_tile(operands in, opw_dtype dtype, int rows, int64_t c, int vectors) {
    const int64_t size = ow_dtype_size(dtype);
    vf acc[ROWS][WIDTH];
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        acc[i / vectors][i % vectors] =
            ((const vf *)(ow_floats_row(in.channels, i / vectors) + c))[i % vectors];
    for (int64_t j = 0; j < in.count; j++) {
        const char *from = in.from[j] + c * size;
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const int64_t offset = v * VF_LANES * size;
            const vf value = vectors > 1 ? vf_load(from + offset, dtype)
                                         : vf_load_upto(from, dtype, in.width - c);
            if (offset % OW_CACHE_LINE == 0)
                ow_prefetch((uintptr_t)in.from[j + LEAD] + (uintptr_t)(c * size + offset));
            OW_UNROLL
            for (int r = 0; r < rows; r++)
                acc[r][v] =
                    vf_accumulate(acc[r][v], vf_splat(ow_floats_row(in.scores, r)[j]), value);
        }
    }
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        ((vf *)(ow_floats_row(in.channels, i / vectors) + c))[i % vectors] =
            acc[i / vectors][i % vectors];
}

OW_INLINE void multiply_rows(operands in, bool adds, opw_dtype dtype, int rows) {
    if (!adds) {
        dot_tile(in, dtype, rows);
        return;
    }
    int64_t c = 0;
    for (; c + WIDTH * VF_LANES <= in.width; c += WIDTH * VF_LANES)
        axpy_tile(in, dtype, rows, c, WIDTH);
    for (; c < in.width; c += VF_LANES)
        axpy_tile(in, dtype, rows, c, 1);
}

OW_INLINE void multiply_keys(operands all, bool adds, opw_dtype dtype, int rows) {
    const int64_t step = adds ? CHUNK : WIDTH;
    for (int64_t j = 0; j < all.count; j += step)
        multiply_rows((operands){all.channels,
                                 {all.scores.data + j, all.scores.stride},
                                 all.from + j,
                                 ow_min(all.count - j, step),
                                 all.width},
                      adds, dtype, rows);
}

/* With several tiles of rows, each takes a CHUNK of keys at a time, which the others then find in
 * L1. */
OW_INLINE void multiply_as(const operands *all, int64_t rows, bool adds, opw_dtype dtype) {
    const row_split split = split_rows(rows, ROWS);
    const int64_t step = split.count > 1 ? CHUNK : all->count;
    for (int64_t j = 0; j < all->count; j += step)
        for (int t = 0, r = 0; t < split.count; r += height_of(split, t++)) {
            const operands in = {ow_floats_from(all->channels, r),
                                 {ow_floats_row(all->scores, r) + j, all->scores.stride},
                                 all->from + j,
                                 ow_min(all->count - j, step),
                                 all->width};
            switch (height_of(split, t)) {
            case 1: multiply_keys(in, adds, dtype, 1); break;
            case 2: multiply_keys(in, adds, dtype, 2); break;
            case 3: multiply_keys(in, adds, dtype, 3); break;
            default: multiply_keys(in, adds, dtype, ROWS); break;
            }
        }
}

OW_INLINE void multiply(const operands *all, int64_t rows, bool adds, opw_dtype dtype) {
    switch (dtype) {
    case OPW_BFLOAT16: multiply_as(all, rows, adds, OPW_BFLOAT16); break;
    case OPW_FLOAT16: multiply_as(all, rows, adds, OPW_FLOAT16); break;
    default: multiply_as(all, rows, adds, OPW_FLOAT32); break;
    }
}

static __attribute__((noinline)) void dots(const operands *all, int64_t rows, opw_dtype dtype) {
    multiply(all, rows, false, dtype);
}

static __attribute__((noinline)) void axpys(const operands *all, int64_t rows, opw_dtype dtype) {
    multiply(all, rows, true, dtype);
}

/* The online softmax of one row: its dots become probabilities, and its sums follow the new top. */
static void exponentiate_row(const ow_attention_task *task, const ow_attention_sequence *s,
                             ow_attention_row row, ow_positions keys, ow_attention_sums sums) {
    const ow_attention_call *op = task->op;
    const ow_positions seen = ow_common_keys(ow_keys_between(op, s, row.query, row.query), keys);
    const int64_t vectors = vf_count(ow_key_count(keys));
    const scoring how = scoring_of(op);
    vf *scores = vf_row(task->few_scores, row.index), top = vf_splat(*sums.top);
    vf *terms = op->mask || op->bias ? vf_row(task->few_scores, OW_FEW_ROWS) : NULL;
    if (terms)
        load_terms(op, (float *)terms, s->batch, row, keys);
    for (int64_t v = 0, key = keys.first; v < vectors; v++, key += VF_LANES) {
        const vf hidden = vf_splat(-INFINITY);
        scores[v] = score_of(how, scores[v], terms ? terms + v : NULL, NULL);
        if (key < seen.first || key + VF_LANES > seen.end)
            scores[v] = vf_select(vmask_below(seen.first - key), hidden,
                                  vf_select(vmask_below(seen.end - key), scores[v], hidden));
        top = vf_max(scores[v], top);
    }
    OW_UNROLL
    for (int half = VF_LANES / 2; half > 0; half /= 2)
        top = vf_max(top, vf_permute(top, vi_lanes() ^ half));
    vf_fill(scores + vectors, -INFINITY, ow_round_up(vectors, VF_CHAINS) - vectors);
    vf total = vf_splat(0);
    for (int64_t v = 0; v < vectors; v += VF_CHAINS) {
        vf p[VF_CHAINS];
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            p[c] = scores[v + c] - top;
        vf_exp_each(p, VF_CHAINS);
        OW_UNROLL
        for (int c = 0; c < VF_CHAINS; c++)
            total += scores[v + c] = p[c];
    }
    const float decay = vf_exp(*sums.top - top)[0];
    vf_scale_row(vf_row(sums.values, 0), vf_row(sums.values, 0), decay, vf_count(op->Dv));
    *sums.total = *sums.total * decay + vf_reduce_add(total);
    *sums.top = top[0];
}

/* Appends the addresses of some keys or values, and repeats one of them up to `count` in all. */
static const char **list_keys(const char **list, int64_t count, const ow_attention_call *op,
                              const ow_view *view, const ow_attention_rows *tile,
                              ow_positions keys) {
    const char **const after = list + count;
    const char *row = view->data; /* without keys, it is only prefetched */
    const int64_t stride = view->stride[1];
    for (int64_t key = keys.first, end; key < keys.end; key = end) {
        row = ow_attention_key(op, view, tile->sequence, key, tile->group);
        end = ow_attention_page_end(op, key, keys.end);
        for (int64_t j = 0; j < end - key; j++)
            *list++ = row + j * stride;
    }
    for (; list < after; list++)
        *list = row;
    return after;
}

static void attend(ow_attention_task *task, const ow_attention_rows *tile, ow_positions keys,
                   ow_attention_sums sums) {
    const ow_attention_call *op = task->op;
    OW_FOR_EACH_ROW (row, tile) {
        char *q = ow_attention_query(op->q, tile->sequence, row.query, row.head);
        vf_load_block(ow_floats_from(task->rows, row.index), ow_block_at(op->q, q, 2), 1, op->D);
        sums.top[row.index] = OW_NO_TOP;
        sums.total[row.index] = 0;
    }
    vf_clear_rows(sums.values, tile->count);
    for (int64_t key = keys.first; key < keys.end; key += OW_SEGMENT) {
        const ow_positions segment = {key, ow_min(key + OW_SEGMENT, keys.end)};
        const ow_positions next = {segment.end, ow_min(segment.end + LEAD, keys.end)};
        const int64_t count = ow_key_count(segment);
        const char *list[2 * OW_SEGMENT + LEAD]; /* in the order of reading */
        const char **values = list_keys(list, ow_round_up(count, WIDTH), op, op->k, tile, segment);
        list_keys(list_keys(values, count, op, op->v, tile, segment), LEAD, op, op->k, tile, next);
        dots(&(operands){task->rows, task->few_scores, list, count, op->D}, tile->count,
             op->k->dtype);
        OW_FOR_EACH_ROW (row, tile)
            exponentiate_row(task, tile->sequence, row, segment,
                             ow_attention_sums_from(sums, row.index));
        axpys(&(operands){sums.values, task->few_scores, values, count, op->Dv}, tile->count,
              op->v->dtype);
    }
}

const ow_attention_few OW_SIMD_NAME(ow_attention_few_kernel) = {attend};
