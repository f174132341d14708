#include "machine/parallel.h"

#include <stdatomic.h>

#include "base/status.h"
#include "machine/fp_mode.h"
#include "machine/pool.h"

/* ---- The thread count ---- */

double ow_cycles_per_thread = 12000;

static atomic_int chosen_threads;

int ow_thread_count(int64_t requested, int host) {
    if (requested > 0)
        return (int)ow_min(requested, OW_MAX_THREADS);
    const int chosen = atomic_load_explicit(&chosen_threads, memory_order_relaxed);
    return (int)ow_min(chosen ? chosen : host ? host : ow_pool_default_size(), OW_MAX_THREADS);
}

opw_status opw_set_num_threads(int threads) {
    if (threads < 0)
        return ow_fail(OPW_ERROR_ARGUMENT, "set_num_threads",
                       "the count must be positive, or 0 to unset it, got %d", threads);
    atomic_store_explicit(&chosen_threads, threads, memory_order_relaxed);
    return OPW_OK;
}

int opw_get_num_threads(void) {
    ow_pool_forget_mask();
    return ow_thread_count(0, 0);
}

/* ---- Sharing tasks ---- */

/* One worker's share of the tasks. */
typedef struct lane {
    _Alignas(OW_CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} lane;

typedef struct ow_region {
    const ow_team *team;
    ow_work *work;
    const void *job;
    ow_fp_mode fp_mode;
    int workers;
    lane lanes[OW_MAX_THREADS];
} ow_region;

int64_t ow_next_task(ow_worker *worker) {
    if (!worker->region)
        return worker->next < worker->end ? worker->next++ : -1;
    for (; worker->lanes_left > 0; worker->lanes_left--) {
        lane *share = &worker->region->lanes[worker->lane];
        if (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            const int64_t task = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
            if (task < share->end)
                return task;
        }
        worker->lane = (worker->lane + 1) % worker->region->workers;
    }
    return -1;
}

static void run_worker(void *context, int index) {
    ow_region *region = context;
    const ow_team *team = region->team;
    ow_worker worker = {
        .scratch = team->scratch ? team->scratch + index * team->scratch_stride : NULL,
        .region = region,
        .lane = index,
        .lanes_left = region->workers,
    };
    const ow_fp_mode own_mode = ow_fp_mode_set(region->fp_mode);
    region->work(region->job, &worker);
    ow_fp_mode_set(own_mode);
}

static void share_tasks(const ow_team *team, int workers, int64_t tasks, ow_work *work,
                        const void *job) {
    ow_region region; /* not cleared: most lanes go unused */
    region.team = team;
    region.work = work;
    region.job = job;
    region.fp_mode = ow_fp_mode_get();
    region.workers = workers;
    for (int i = 0; i < workers; i++) {
        atomic_init(&region.lanes[i].next, ow_part_start(tasks, workers, i));
        region.lanes[i].end = ow_part_start(tasks, workers, i + 1);
    }
    if (team->parallel_for)
        team->parallel_for(team->pool, workers, run_worker, &region);
    else
        ow_pool_for(team->pool_size, workers, run_worker, &region);
}

void ow_parallel(const ow_team *team, int64_t tasks, ow_work *work, const void *job) {
    const int64_t workers = ow_min(team->threads, tasks);
    if (workers > 1)
        share_tasks(team, (int)workers, tasks, work, job);
    else if (tasks > 0)
        work(job, &(ow_worker){.scratch = team->scratch, .end = tasks});
}
