#include "bench/ceiling.h"

#include <math.h>

#include "bench/probes.h"
#include "gemm/float/float.h"
#include "gemm/int8/int8.h"
#include "machine/os.h"
#include "machine/tuning.h"
#include "problem/instance.h"

static ow_cpu this_cpu(void) {
    ow_cpu cpu;
    ow_cpu_get(&cpu, "opwright-bench");
    return cpu;
}

static double time_tasks(int threads, int64_t tasks, ow_work *work, const void *job) {
    const ow_team team = {.threads = threads, .pool_size = threads};
    const double start = ow_now();
    ow_parallel(&team, tasks, work, job);
    return ow_now() - start;
}

/* ---- Arithmetic ---- */

enum { STEPS_PER_TASK = 20000, TASKS_PER_THREAD = 100 };

/* The tiers with an instruction of their own for int8 or bf16. */
static const struct {
    ow_isa isa;
    arithmetic_probe *probe;
} special[] = {
#ifdef OW_HAVE_AVX2
    {OW_ISA_AVX2, probe_int8_avx2},
#endif
#ifdef OW_HAVE_AVX2_VNNI
    {OW_ISA_AVX2_VNNI, probe_int8_avx2_vnni},
#endif
#ifdef OW_HAVE_AVX512
    {OW_ISA_AVX512, probe_int8_avx512},
#endif
#ifdef OW_HAVE_AVX512_VNNI
    {OW_ISA_AVX512_VNNI, probe_int8_avx512_vnni},
#endif
#ifdef OW_HAVE_AVX512_BF16
    {OW_ISA_AVX512_BF16, probe_bf16_avx512_bf16},
#endif
#ifdef OW_HAVE_NEON
    {OW_ISA_NEON, probe_int8_neon},
#endif
#ifdef OW_HAVE_NEON_DOTPROD
    {OW_ISA_NEON_DOTPROD, probe_int8_neon_dotprod},
#endif
#ifdef OW_HAVE_NEON_I8MM
    {OW_ISA_NEON_I8MM, probe_int8_neon_i8mm},
#endif
    {OW_ISA_PORTABLE, NULL},
};

static arithmetic_probe *probe_for(arithmetic_unit unit, opw_dtype dtype) {
    const ow_cpu cpu = this_cpu();
    ow_isa isa = unit == UNIT_INT8 ? ow_i8_tier_for(&cpu)->isa : OW_ISA_PORTABLE;
    if (unit == UNIT_FLOAT && ow_float_tier_for(&cpu, dtype)->isa != ow_simd_isa(&cpu))
        isa = ow_float_tier_for(&cpu, dtype)->isa;
    for (int i = 0; special[i].probe; i++)
        if (special[i].isa == isa)
            return special[i].probe;
    return OW_SIMD_SELECT(probes, &cpu)->float32; /* which portable int8 uses too */
}

static void calculate(const void *job, ow_worker *worker) {
    arithmetic_probe *const *probe = job;
    while (ow_next_task(worker) >= 0)
        (*probe)(STEPS_PER_TASK);
}

double ceiling_arithmetic(arithmetic_unit unit, opw_dtype dtype, int threads) {
    arithmetic_probe *probe = probe_for(unit, dtype);
    const int64_t tasks = (int64_t)threads * TASKS_PER_THREAD;
    return probe(1) * STEPS_PER_TASK * (double)tasks /
           time_tasks(threads, tasks, calculate, &probe);
}

/* ---- Memory ---- */

enum { TASK_BYTES = 1 << 20 };

typedef struct memory_job {
    enum { READ, UPDATE, COPY, MEMCPY, STREAM } kind;
    int streams;
    int64_t lead; /* of the prefetches */
    char *memory;
} memory_job;

static void move_bytes(const void *context, ow_worker *worker) {
    const memory_job *job = context;
    const ow_cpu cpu = this_cpu();
    const vector_probes *loops = OW_SIMD_SELECT(probes, &cpu);
    for (int64_t task; (task = ow_next_task(worker)) >= 0;) {
        char *from = job->memory + task * TASK_BYTES;
        switch (job->kind) {
        case READ: loops->read(from, TASK_BYTES, job->streams, job->lead); break;
        case UPDATE: loops->copy(from, from, TASK_BYTES, job->lead); break;
        case COPY: loops->copy(from + COLD_BYTES / 2, from, TASK_BYTES, job->lead); break;
        case MEMCPY: memcpy(from + COLD_BYTES / 2, from, TASK_BYTES); break;
        case STREAM: loops->stream(from + COLD_BYTES / 2, from, TASK_BYTES, job->lead); break;
        }
    }
}

static double bandwidth(memory_job job, int threads) {
    static char *spare;
    if (!job.memory && !spare) {
        spare = recipe_default(0).allocate(COLD_BYTES);
        if (!spare)
            return 0;
        memset(spare, 0x5a, COLD_BYTES);
    }
    job.memory = job.memory ? job.memory : spare;
    const int64_t tasks = COLD_BYTES / TASK_BYTES / (job.kind <= UPDATE ? 1 : 2);
    const double bytes = (double)tasks * TASK_BYTES * (job.kind == READ ? 1 : 2);
    time_tasks(threads, tasks, move_bytes, &job); /* ops are timed in a steady state too */
    return bytes / time_tasks(threads, tasks, move_bytes, &job);
}

/* Which loop is the fastest differs between machines. */
double ceiling_read(char *memory, int threads) {
    const memory_job loops[] = {{READ, 1, 16384, memory},
                                {READ, 1, 1024, memory},
                                {READ, 4, 1024, memory},
                                {READ, 8, OW_STREAM_LEAD, memory}};
    double best = 0;
    for (int i = 0; i < OW_COUNT(loops); i++)
        best = fmax(best, bandwidth(loops[i], threads));
    return best;
}

static double with_or_without_prefetch(memory_job job, int threads) {
    const double without = bandwidth(job, threads);
    job.lead = OW_NEAR_LEAD;
    return fmax(without, bandwidth(job, threads));
}

double ceiling_update(int threads) {
    return with_or_without_prefetch((memory_job){.kind = UPDATE}, threads);
}

double ceiling_copy(int64_t bytes, int threads) {
    const ow_cpu cpu = this_cpu();
    const double cached = fmax(with_or_without_prefetch((memory_job){.kind = COPY}, threads),
                               bandwidth((memory_job){.kind = MEMCPY}, threads));
    if (!ow_outgrows_caches(&cpu, bytes, threads))
        return cached;
    return fmax(cached, with_or_without_prefetch((memory_job){.kind = STREAM}, threads));
}
