/* A task is one panel. Its codes pass through a *tile* of dense rows in L1, in which each 4 bytes
 * of a row are that column's share of one line:
 *
 *     rows of `codes`  <->  tile  <->  a word of each row  <->  line */
#include "gemm/lowbit/pack.h"

#include "base/half.h"
#include "gemm/lowbit/header.h"

enum { COLUMNS = OW_LOWBIT_COLUMNS, WORD = sizeof(uint32_t), TILE_WIDTH = 256 };

/* ---- Lines ---- */

/* Exchanges the bits of `mask` with those `distance` above them. */
OW_INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    const uint32_t changes = (word ^ word >> distance) & mask;
    return word ^ changes ^ changes << distance;
}

/* Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7. */
OW_INLINE uint32_t zip_nibbles(uint32_t word) {
    return swap_bits(swap_bits(word, 0x0000ff00, 8), 0x00f000f0, 4);
}

OW_INLINE uint32_t unzip_nibbles(uint32_t word) {
    return swap_bits(swap_bits(word, 0x00f000f0, 4), 0x0000ff00, 8);
}

OW_INLINE void pack_line(char *restrict line, const char *restrict tile, ow_lowbit_kind kind) {
    uint32_t words[COLUMNS];
    OW_UNROLL
    for (int j = 0; j < COLUMNS; j++)
        memcpy(&words[j], tile + j * TILE_WIDTH, WORD);
    if (kind == OW_LOWBIT_U4)
        for (int j = 0; j < COLUMNS; j++)
            words[j] = zip_nibbles(words[j]);
    if (kind == OW_LOWBIT_E4M3)
        for (int i = 0; i < WORD; i++)
            for (int j = 0; j < COLUMNS; j++)
                line[i * COLUMNS + j] = (char)(words[j] >> 8 * i);
    else
        memcpy(line, words, sizeof words);
}

/* The 4 bytes that column j has in a line, as they are in `codes`. */
OW_INLINE uint32_t word_of(const char *line, int64_t j, ow_lowbit_kind kind) {
    uint32_t word = 0;
    if (kind == OW_LOWBIT_E4M3)
        for (int i = 0; i < WORD; i++)
            word |= (uint32_t)(uint8_t)line[i * COLUMNS + j] << 8 * i;
    else
        memcpy(&word, line + j * WORD, WORD);
    return kind == OW_LOWBIT_U4 ? unzip_nibbles(word) : word;
}

OW_INLINE void unpack_line(char *restrict tile, const char *restrict line, ow_lowbit_kind kind) {
    uint32_t words[COLUMNS];
    for (int j = 0; j < COLUMNS; j++)
        words[j] = word_of(line, j, kind);
    OW_UNROLL
    for (int j = 0; j < COLUMNS; j++)
        memcpy(tile + j * TILE_WIDTH, &words[j], WORD);
}

/* Steps through the lines of a panel, over the scales and zeros between them. */
typedef struct line_cursor {
    char *next;
    int64_t left_in_group; /* bytes */
} line_cursor;

OW_INLINE char *next_line(line_cursor *at, const ow_lowbit_matrix *matrix) {
    if (at->left_in_group == 0) {
        at->next += matrix->prefix_bytes;
        at->left_in_group = matrix->group_bytes - matrix->prefix_bytes;
    }
    at->left_in_group -= OW_LOWBIT_LINE;
    at->next += OW_LOWBIT_LINE;
    return at->next - OW_LOWBIT_LINE;
}

/* ---- Panels ---- */

typedef struct copy_job {
    ow_lowbit_matrix matrix;
    char *packed;
    const ow_lowbit_tensors *plain;
} copy_job;

typedef struct panel {
    char *data;
    int64_t first, columns;
} panel;

static panel panel_of(const copy_job *job, int64_t index) {
    const int64_t first = index * COLUMNS;
    return (panel){job->packed + job->matrix.panels_at + index * job->matrix.panel_bytes, first,
                   ow_min(COLUMNS, job->matrix.header.n - first)};
}

static char *element_at(const ow_view *matrix, int64_t row, int64_t column) {
    return matrix->data + row * matrix->stride[0] + column * matrix->stride[1];
}

/* The bytes of a row of codes, with the padding of k. */
static int64_t padded_width(const ow_lowbit_matrix *matrix) {
    return matrix->depth * matrix->bytes_per_k / COLUMNS;
}

static void pack_codes(const copy_job *job, panel to) {
    const ow_lowbit_matrix matrix = job->matrix;
    const ow_view *codes = job->plain->codes;
    const bool ends_in_half = matrix.header.kind == OW_LOWBIT_U4 && matrix.header.k % 2;
    line_cursor at = {to.data, 0};
    char tile[COLUMNS * TILE_WIDTH];
    for (int64_t first = 0; first < codes->shape[1]; first += TILE_WIDTH) {
        const int64_t count = ow_min(TILE_WIDTH, codes->shape[1] - first);
        if (count < TILE_WIDTH || to.columns < COLUMNS)
            memset(tile, 0, sizeof tile);
        for (int64_t j = 0; j < to.columns; j++) {
            char *row = tile + j * TILE_WIDTH;
            ow_copy_strided(row, 1, element_at(codes, to.first + j, first), codes->stride[1], count,
                            1);
            if (ends_in_half && first + count == codes->shape[1])
                row[count - 1] &= 0xf;
        }
        for (int64_t i = 0; i < ow_min(TILE_WIDTH, padded_width(&matrix) - first); i += WORD)
            pack_line(next_line(&at, &matrix), tile + i, matrix.header.kind);
    }
}

static void unpack_codes(const copy_job *job, panel from) {
    const ow_lowbit_matrix matrix = job->matrix;
    const ow_view *codes = job->plain->codes;
    line_cursor at = {from.data, 0};
    char tile[COLUMNS * TILE_WIDTH];
    for (int64_t first = 0; first < codes->shape[1]; first += TILE_WIDTH) {
        const int64_t count = ow_min(TILE_WIDTH, codes->shape[1] - first);
        for (int64_t i = 0; i < count; i += WORD)
            unpack_line(tile + i, next_line(&at, &matrix), matrix.header.kind);
        for (int64_t j = 0; j < from.columns; j++)
            ow_copy_strided(element_at(codes, from.first + j, first), codes->stride[1],
                            tile + j * TILE_WIDTH, 1, count, 1);
    }
}

/* The scales or the zeros, which start `offset` bytes into each scale group. */
static void pack_prefix(const copy_job *job, panel to, int64_t offset, const ow_view *from) {
    const int64_t size = ow_dtype_size(from->dtype), zero = 0;
    for (int64_t j = 0; from->numel && j < COLUMNS; j++) {
        const bool is_padding = j >= to.columns;
        ow_copy_strided(to.data + offset + j * size, job->matrix.group_bytes,
                        is_padding ? (const char *)&zero : element_at(from, to.first + j, 0),
                        is_padding ? 0 : from->stride[1], from->shape[1], size);
    }
}

static void unpack_prefix(const copy_job *job, panel from, int64_t offset, const ow_view *to) {
    const int64_t size = ow_dtype_size(to->dtype);
    for (int64_t j = 0; to->numel && j < from.columns; j++)
        ow_copy_strided(element_at(to, from.first + j, 0), to->stride[1],
                        from.data + offset + j * size, job->matrix.group_bytes, to->shape[1], size);
}

static uint8_t default_zero(const ow_lowbit_header *header) {
    if (header->has_table || header->kind == OW_LOWBIT_E4M3)
        return 0;
    return header->kind == OW_LOWBIT_U4 ? 8 : 128;
}

static void pack_panels(const void *context, ow_worker *worker) {
    const copy_job *job = context;
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const panel to = panel_of(job, task);
        pack_codes(job, to);
        pack_prefix(job, to, 0, job->plain->scale);
        if (job->plain->zero)
            pack_prefix(job, to, job->matrix.scale_bytes, job->plain->zero);
    }
}

static void unpack_panels(const void *context, ow_worker *worker) {
    const copy_job *job = context;
    const ow_view *zero = job->plain->zero;
    const char usual = (char)default_zero(&job->matrix.header);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        const panel from = panel_of(job, task);
        unpack_codes(job, from);
        unpack_prefix(job, from, 0, job->plain->scale);
        if (zero && job->matrix.header.has_zero)
            unpack_prefix(job, from, job->matrix.scale_bytes, zero);
        else if (zero)
            for (int64_t j = from.first; j < from.first + from.columns; j++)
                ow_copy_strided(element_at(zero, j, 0), zero->stride[1], &usual, 0, zero->shape[1],
                                1);
    }
}

/* ---- Whole matrices ---- */

static int64_t count_panels(const ow_lowbit_header *header) {
    return header->k ? ow_ceil_div(header->n, COLUMNS) : 0;
}

/* Little-endian: the first four bytes of an int64 are its int32. */
static void pack_vector(char *to, int64_t size, const ow_view *from) {
    if (from)
        ow_copy_strided(to, size, from->data, from->stride[0], from->numel, size);
}

void ow_lowbit_pack(const ow_view *packed, ow_lowbit_header header, const ow_lowbit_tensors *from,
                    const ow_team *team) {
    pack_vector((char *)header.table, 1, from->table);
    const copy_job job = {ow_lowbit_matrix_of(&header), packed->data, from};
    memset(job.packed, 0, (size_t)job.matrix.panels_at);
    memcpy(job.packed, &header, sizeof header);
    pack_vector(job.packed + job.matrix.channel_scale_at, sizeof(float), from->channel_scale);
    pack_vector(job.packed + job.matrix.order_at, sizeof(int32_t), from->order);
    ow_parallel(team, count_panels(&header), pack_panels, &job);
    memset(job.packed + job.matrix.bytes, 0, (size_t)(packed->numel - job.matrix.bytes));
}

static float channel_scale_of(const ow_lowbit_matrix *matrix, const char *packed, int64_t j) {
    const char *scales = packed + matrix->channel_scale_at;
    return matrix->header.has_channel_scale
               ? ow_load_f32(scales + j * (int64_t)sizeof(float), OPW_FLOAT32)
               : 1;
}

void ow_lowbit_unpack(const ow_lowbit_tensors *to, const char *packed, const ow_team *team) {
    const copy_job job = {ow_lowbit_matrix_at(packed), (char *)packed, to};
    const ow_lowbit_header *header = &job.matrix.header;
    for (int code = 0; to->table && code < OW_COUNT(header->table); code++)
        *ow_view_element(to->table, code) = (char)(header->has_table ? header->table[code] : code);
    for (int64_t j = 0; to->channel_scale && j < header->n; j++)
        ow_store_f32(ow_view_element(to->channel_scale, j), OPW_FLOAT32,
                     channel_scale_of(&job.matrix, packed, j));
    for (int64_t c = 0; to->order && c < header->k; c++)
        memcpy(ow_view_element(to->order, c),
               &(int32_t){(int32_t)ow_lowbit_input_of(&job.matrix, packed, c)}, sizeof(int32_t));
    ow_parallel(team, count_panels(header), unpack_panels, &job);
}

/* ---- One row as floats ---- */

/* Its bits, moved to their places in an f16, are the value / 256. */
OW_INLINE float e4m3_to_f32(uint32_t code) {
    return 256 * ow_f16_to_f32((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7));
}

static float scale_of(const ow_lowbit_header *header, const char *group, int64_t column) {
    const opw_dtype dtype = ow_lowbit_scale_dtype(header);
    return dtype == OPW_UINT8 ? e4m3_to_f32((uint8_t)group[column])
                              : ow_load_f32(group + column * ow_dtype_size(dtype), dtype);
}

/* The values of one column in the lines of OW_LOWBIT_MIN_BLOCK k. */
OW_INLINE void read_block(float *values, const ow_lowbit_header *header, const char *lines,
                          int64_t column, ow_lowbit_kind kind) {
    const int bits = kind == OW_LOWBIT_U4 ? 4 : 8, per_line = 32 / bits;
    OW_UNROLL
    for (int i = 0; i < OW_LOWBIT_MIN_BLOCK; i++) {
        const uint32_t word = word_of(lines + i / per_line * OW_LOWBIT_LINE, column, kind);
        const int code = (int)(word >> i % per_line * bits) & ((1 << bits) - 1);
        values[i] = kind == OW_LOWBIT_E4M3                      ? e4m3_to_f32((uint32_t)code)
                    : kind == OW_LOWBIT_U4 && header->has_table ? (float)header->table[code]
                                                                : (float)code;
    }
}

OW_INLINE void read_row(float *w, const ow_lowbit_matrix *matrix, const char *packed, int64_t j,
                        ow_lowbit_kind kind) {
    const ow_lowbit_header *header = &matrix->header;
    const int64_t k = header->k, column = j % COLUMNS;
    const float channel_scale = channel_scale_of(matrix, packed, j);
    const char *at = packed + matrix->panels_at + j / COLUMNS * matrix->panel_bytes;
    for (int64_t c = 0; c < k;) {
        const float scale = scale_of(header, at, column);
        const float zero = (float)(header->has_zero ? (uint8_t)at[matrix->scale_bytes + column]
                                                    : default_zero(header));
        const int64_t end = ow_min(c + matrix->group_depth, k);
        for (at += matrix->prefix_bytes; c < end; c += OW_LOWBIT_MIN_BLOCK) {
            float values[OW_LOWBIT_MIN_BLOCK];
            read_block(values, header, at, column, kind);
            at += OW_LOWBIT_MIN_BLOCK * matrix->bytes_per_k;
            for (int i = 0; i < OW_LOWBIT_MIN_BLOCK; i++)
                values[i] = (values[i] - zero) * scale * channel_scale;
            if (!header->has_order && c + OW_LOWBIT_MIN_BLOCK <= k)
                memcpy(w + c, values, sizeof values);
            else
                for (int i = 0; i < OW_LOWBIT_MIN_BLOCK && c + i < k; i++)
                    w[ow_lowbit_input_of(matrix, packed, c + i)] = values[i];
        }
    }
}

void ow_lowbit_read_row(float *w, const ow_lowbit_matrix *matrix, const char *packed, int64_t j) {
    if (matrix->header.has_order) /* a damaged one leaves gaps */
        memset(w, 0, (size_t)matrix->header.k * sizeof *w);
    switch (matrix->header.kind) {
    case OW_LOWBIT_U4: read_row(w, matrix, packed, j, OW_LOWBIT_U4); break;
    case OW_LOWBIT_U8: read_row(w, matrix, packed, j, OW_LOWBIT_U8); break;
    default: read_row(w, matrix, packed, j, OW_LOWBIT_E4M3); break;
    }
}
