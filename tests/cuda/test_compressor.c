#include <math.h>
#include <stdio.h>

#include "base/half.h"
#include "harness.h"
#include "mirror.h"
#include "problem/verify.h"

/* ---- Problems that a line cannot spell ---- */

typedef enum weights { APART, JOINED, JOINED_GATE_FIRST } weights;

/* Rows of x that hold NaN have an 'n' here. */
static const char *spoiled_rows;

/* Packed sequences have 0, 1, 2, 3, 0, 1... tokens. */
static void fill(char *memory, int64_t count, opw_dtype dtype, const ow_param *param, rng *source) {
    const int64_t size = ow_dtype_size(dtype);
    recipe_default(0).fill(memory, count, dtype, param, source);
    if (strcmp(param->info.name, "cu_seqlens") == 0)
        for (int64_t i = 0, edge = 0; i < count; edge += i++ % 4)
            memcpy(memory + i * size, &edge, (size_t)size);
    for (int64_t i = 0; spoiled_rows && strcmp(param->info.name, "x") == 0 && i < count; i++)
        if (spoiled_rows[i * (int64_t)strlen(spoiled_rows) / count] == 'n')
            ow_store_f32(memory + i * size, dtype, NAN);
}

/* Moves wkv and wgate into one allocation. */
static char *join_weights(mirror *it, weights layout) {
    enum { WKV = 1 };
    const size_t bytes = it->memory[WKV].bytes;
    char *both;
    EXPECT(cudaMalloc((void **)&both, 2 * bytes) == cudaSuccess);
    for (int i = 0; i < 2; i++) {
        it->tensor[WKV + i].data = both + (layout == JOINED ? i : 1 - i) * bytes;
        EXPECT(cudaMemcpyAsync(it->tensor[WKV + i].data, it->memory[WKV + i].data, bytes,
                               cudaMemcpyDeviceToDevice, test_stream()) == cudaSuccess);
    }
    return both;
}

static void check_special(const char *line, weights layout, const char *rows_of_nan) {
    static problem parsed;
    static instance made;
    static mirror copy;
    recipe how = recipe_guarded(1, AT_THE_START, ORDINARY);
    how.fill = fill;
    spoiled_rows = rows_of_nan;
    EXPECT_OK(problem_parse(&parsed, line));
    EXPECT_OK(instance_create(&made, &parsed, &how, true));
    mirror_open(&copy, &made, AT_THE_START);
    char *joined = layout == APART ? NULL : join_weights(&copy, layout);
    mirror_plan(&copy);
    EXPECT_OK(ow_plan_run(&copy.plan, &copy.args, &copy.exec));
    EXPECT_OK(opw_synchronize((opw_device){OPW_DEVICE_CUDA, 0}, test_stream()));
    mirror_close(&copy);
    EXPECT(!joined || cudaFree(joined) == cudaSuccess);
    verdict result;
    EXPECT_OK(verify(&result, &made, INFINITY));
    if (result.mismatches)
        fail_test("%s: %s", line, result.first);
    instance_destroy(&made);
}

/* A line for compressor_grad. `rows` are the leading axes of the results. */
static const char *backward(int width, int hidden, int ratio, int overlap, const char *rows,
                            const char *rest) {
    static char line[512];
    snprintf(line, sizeof line,
             "compressor_grad %d %d cmp_ratio=%d coff=%d d_cmp_kv=[%s,%d] softmax_score=[%s,%d,%d] "
             "kv=[%s,%d,%d] %s",
             overlap * width, hidden, ratio, overlap, rows, width, rows, overlap * ratio, width,
             rows, overlap * ratio, width, rest);
    return line;
}

static void check(const char *line) {
    check_line(line, AS_DECLARED);
}

/* ---- The tests. The harness's small GPU cuts calls of a few hundred KB into chunks. ---- */

static void test_prompts(void) {
    check("compressor 1040 64 x=[2,70,64] coff=2 ape=auto");
    check("compressor 72 40 x=float16[1,700,40] cmp_ratio=128 ape=auto");
    check("compressor 8 8 x=float32[1,2500,8] cmp_ratio=600 coff=2 ape=auto");
    check("compressor 512 24 x=[3,90,24]:[24,72,1] wkv=:[48,2] coff=2 seqused={90,0,13} "
          "softmax_score=none");
    check("compressor 512 16 x=[200,16] coff=2 cu_seqlens={0,3,3,70,130,200} kv=none");
    check("compressor 16 7168 x=[1,40,7168] coff=2 ape=auto");
    check("compressor 8 16390 x=float16[1,36,16390]");
    check("compressor 1 8 x=[1,4,8] wkv=:[16,2]");
    check("compressor 1 8 x=[1,40,8] wkv=:[16,2]");
    check("compressor 8 0 x=[1,40,0] ape=auto");
    check("compressor 8 8 x=[0,8] cu_seqlens={0}");
    for (weights layout = JOINED; layout <= JOINED_GATE_FIRST; layout++)
        check_special("compressor 64 64 x=[1,48,64] coff=2 ape=auto", layout, NULL);
}

/* Sequences that replace their own history, also where a chunk ends in their first window. */
static void test_caches(void) {
#define CONTINUED                                                                                  \
    "compressor 512 16 x=[128,16] coff=2 ape=auto cu_seqlens={0,61,128} start_pos={7,5} "
    check(CONTINUED "cache_mode=2 state_cache=[2,7,1024] state_block_table={1,0}");
    check(CONTINUED "cache_mode=3 state_cache=[2,7,1024] state_block_table={1,0} seqused={61,7}");
    check(CONTINUED "cache_mode=3 state_cache=[2,66,1024] state_block_table={0,1}");
    check(CONTINUED "state_cache=[4,64,1024] state_block_table=[2,2]{1,0,2,3}");
    check("compressor 512 16 x=[128,16] coff=2 cu_seqlens={0,62,128} seqused={4,4} start_pos={0,4} "
          "state_cache=[4,4,1024] state_block_table=[2,2]{2,3,1,1}");
    check("compressor 4 8 x=[1,4,8] cmp_ratio=1100 start_pos={1099} cache_mode=3 "
          "state_cache=[2,1099,8] state_block_table={1}");
    /* A shared prefix may be read by both. */
    check("compressor 8 8 x=[2,4,8] coff=2 start_pos={4,4} state_cache=[4,4,16] "
          "state_block_table=[2,2]{1,2,1,3}");
    /* More sequences than threads, more claims than shared memory holds, and several inspectors. */
    check_special("compressor 4 8 x=[1800,8] cmp_ratio=2 cu_seqlens=[1201] start_pos=[1200] "
                  "state_cache=[2401,2,8] state_block_table=[1200,2]",
                  APART, NULL);
}

static void test_decoding(void) {
    check("compressor 264 4360 x=[3,1,4360] coff=2 ape=auto start_pos={7,4,11} cache_mode=2 "
          "state_cache=[4,7,528] state_block_table=[3]");
    check("compressor 20 264 x=float16[8,4,264] cmp_ratio=3 coff=2 ape=auto cache_mode=3 "
          "start_pos={7,0,2,9,5,5,1,8} seqused={4,4,0,3,4,1,2,4} state_cache=[9,5,40] "
          "state_block_table=[8]");
    check("compressor 16 64 x=[2,4,64] cmp_ratio=128 start_pos={126,127} cache_mode=3 "
          "state_cache=[3,127,32] state_block_table=[2]");
    check("compressor 72 64 x=[9,64] cmp_ratio=128 ape=auto cu_seqlens={0,2,2,5,6,9} "
          "start_pos=int64{127,3,254,5,4611686018427387904} cache_mode=3 state_cache=[6,127,144] "
          "state_block_table=[5]");
    check("compressor 32 64 x=[33,1,64] cmp_ratio=2 start_pos=[33] state_cache=[67,1,64] "
          "state_block_table=[33,2]");
    check("compressor 32 64 x=[1,17,64]");
}

static void test_gradients(void) {
    check(backward(260, 128, 4, 2, "2,36", "x=[2,144,128]"));
    check(backward(64, 1024, 4, 2, "1,5", "x=float16[1,19,1024]"));
    check(backward(36, 40, 128, 1, "2,4", "x=float32[2,500,40]"));
    check(backward(8, 8, 300, 2, "1,4", "x=[1,1000,8] start_pos={77}"));
    check(
        backward(256, 24, 4, 2, "79", "x=[300,24] cu_seqlens={0,3,3,99,300} start_pos={2,0,5,8}"));
    check(backward(256, 24, 3, 2, "1,100", "x=[1,299,24]:[0,1,299] d_x=:[0,48,2] d_wkv=none"));
    check(backward(16, 16, 4, 1, "2,3", "x=[2,10,16] d_x=none d_wgate=none d_ape=none"));
    check(backward(16, 16, 4, 2, "2,3", "x=[2,10,16] d_x=none d_wkv=none d_wgate=none"));
    check(backward(16, 16, 4, 2, "1,1", "x=[1,3,16]"));
    check(backward(8, 8, 1, 1, "1,1", "x=[1,1,8] d_x=:[16,16,2]"));
    check(backward(8, 8, 1, 1, "1,1", "x=[1,1,8] d_x=:[64,1,64]"));
    check(backward(1, 1, 1, 1, "1,1", "x=[1,1,1]:[3,3,3] d_x=:[0,0,0] d_wkv=:[5,5]"));
    check(backward(16, 16, 4, 2, "0,3", "x=[0,10,16]"));
    check(backward(0, 16, 4, 2, "1,2", "x=[1,8,16]"));
    check(backward(16, 0, 4, 2, "1,2", "x=[1,8,0]"));
    for (weights layout = JOINED; layout <= JOINED_GATE_FIRST; layout++)
        check_special(backward(32, 64, 4, 2, "1,12", "x=[1,48,64]"), layout, NULL);
}

static void test_idle_rows(void) {
    check_special("compressor 16 16 x=[2,6,16] coff=2 seqused={6,2}", APART, "....nnnnnnnn");
    check_special("compressor 16 12 x=[2,6,12] coff=2", APART, "....nn....nn");
    check_special(backward(8, 16, 4, 2, "1,2", "x=[1,6,16]"), APART, "....nn");
    check_special(backward(8, 16, 4, 2, "2,2", "x=[2,6,16]"), APART, "....nn....nn");
    check_special(backward(8, 16, 4, 2, "2,2", "x=[2,6,16] seqused={3,5}"), APART, "nnnnnn....nn");
    check_special(backward(8, 16, 2, 2, "6", "x=[6,16] cu_seqlens=[5]"), APART, "n....n");
}

static void test_bad_sequences(void) {
#define PACKED "compressor 8 8 x=[40,8]"
    check_refused(PACKED " cu_seqlens={1,40}", "from 0 to the 40 tokens, got 1 to 40");
    check_refused(PACKED " cu_seqlens={0,9,41}", "got 0 to 41");
    check_refused(PACKED " cu_seqlens={0}", "got 0 to 0");
    check_refused(PACKED " cu_seqlens={0,50,60,40}",
                  "must not decrease, got 40 after 60 at index 3");
    check_refused(PACKED " cu_seqlens=int64{0,-4294967296,40}", "must not decrease");
    check_refused(PACKED " cu_seqlens={0,9,40} seqused={10,3}",
                  "`seqused`[0] must be in [0, 9], got 10");
    check_refused("compressor 8 8 x=[2,4,8] seqused={0,-1}", "`seqused`[1]");
    check_refused("compressor 8 8 x=[2,4,8] start_pos={0,-4}",
                  "`start_pos`[1] must be in [0, 2^62]");
    check_refused("compressor 8 8 x=[1,1,8] start_pos=int64{4611686018427388928}",
                  "`start_pos`[0]");
    check_refused("compressor 8 8 x=[2,4,8] start_pos={4,6}",
                  "from 4 on, but there is no `state_cache`");
    check_refused(backward(8, 8, 4, 2, "12", "x=[40,8] cu_seqlens={0,41,40}"), "must not decrease");
    check_refused(backward(8, 8, 300, 1, "2,1", "x=[2,6,8] seqused={6,7}"), "`seqused`[1]");
    check_refused(backward(0, 8, 4, 1, "1,2", "x=[1,8,8] start_pos={-1}"), "`start_pos`[0]");
}

static void test_bad_tables(void) {
#define PAGED "compressor 8 8 x=[2,4,8] coff=2 state_cache=[6,4,16] state_block_table=[2,2]"
#define RINGS "compressor 8 8 x=[2,20,8] cache_mode=3 state_cache=[3,4,16] state_block_table="
    check_refused(PAGED "{1,2,3,6}", "blocks in [0, 6), got 6 at page 1 of sequence 1");
    check_refused(PAGED "{1,2,3,4} start_pos={4,5}", "sequence 1 reaches position 8");
    check_refused(PAGED "{1,2,0,4} start_pos={4,4}", "sequence 1 needs its earlier token 0");
    check_refused(PAGED "{1,2,1,4}", "gives block 1 to sequence");
    check_refused(PAGED "{1,1,3,4} start_pos={2,0}", "gives block 1 to sequence 0");
    check_refused(PAGED "{1,2,1,4} start_pos={0,4}", "gives block 1 to sequence 1");
    check_refused(PAGED "{1,2,1,4} start_pos={4,0}", "gives block 1 to sequence");
    check_refused(RINGS "{0,-1}", "got -1 at page 0 of sequence 1");
    check_refused(RINGS "{0,0}", "gives block 0 to sequence");
    check_refused(
        "compressor 4 8 x=[700,1,8] state_cache=[701,1,8] state_block_table=[700,1]:[0,1]",
        "gives block");
    check_refused("compressor 4 8 x=[2,1,8] state_cache=[6000,1,8] state_block_table=[2,3000]",
                  "got 6000 at page 2999 of sequence 1");
}

int main(void) {
    check_drawn("compressor", draw_compressor, 80, AS_DECLARED);
    check_drawn("compressor_grad", draw_compressor_grad, 60, AS_DECLARED);
    test_prompts();
    test_caches();
    test_decoding();
    test_gradients();
    test_idle_rows();
    test_bad_sequences();
    test_bad_tables();
    return 0;
}
