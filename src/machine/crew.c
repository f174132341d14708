#include "machine/crew.h"

#include <sched.h>
#include <stdatomic.h>

#include "machine/spin.h"

/* An offer is the number of workers in its high half and the next one to take in its low half, so
 * that one addition both takes a worker and tells whether there was one. */
#define OFFER(count, next) ((uint64_t)(count) << 32 | (uint64_t)(next))
#define NOTHING OFFER(0, 0)
#define DISMISSED OFFER(0, UINT32_C(1) << 31)

static uint32_t count_of(uint64_t offer) {
    return (uint32_t)(offer >> 32);
}

static uint32_t next_of(uint64_t offer) {
    return (uint32_t)offer;
}

struct ow_crew {
    /* The body stays as it is until all workers that were taken have finished. */
    alignas(OW_CACHE_LINE) _Atomic uint64_t offer;
    void (*body)(void *context, int index);
    void *body_context;

    alignas(OW_CACHE_LINE) _Atomic uint32_t finished;

    alignas(OW_CACHE_LINE) atomic_bool has_leader;
    void (*lead)(void *context, ow_crew *crew);
    void *context;
};

/* One turn of a waiting loop. After `patience` turns it lets any other thread have the core. */
static void wait_a_turn(int *turns, int patience) {
    if (*turns < patience) {
        ++*turns;
        ow_spin_pause();
    } else {
        sched_yield();
    }
}

/* In turns of about 20 ns. On a busy machine a yield costs a time slice. A follower can afford
 * that, and had better lose the core now than in the middle of a task. The leader cannot, so it
 * yields only when the worker that it waits for has probably lost its own. */
enum { FOLLOWER_PATIENCE = 1000, LEADER_PATIENCE = 10000 };

static void follow(ow_crew *crew) {
    for (int turns = 0;;) {
        uint64_t offer = atomic_load_explicit(&crew->offer, memory_order_relaxed);
        if (offer >= DISMISSED && !count_of(offer))
            return;
        if (next_of(offer) < count_of(offer))
            offer = atomic_fetch_add_explicit(&crew->offer, 1, memory_order_acquire);
        if (next_of(offer) >= count_of(offer)) {
            wait_a_turn(&turns, FOLLOWER_PATIENCE);
            continue;
        }
        crew->body(crew->body_context, (int)next_of(offer));
        atomic_fetch_add_explicit(&crew->finished, 1, memory_order_release);
        turns = 0;
    }
}

void ow_crew_for(void *pool, int count, void (*body)(void *context, int index), void *context) {
    ow_crew *crew = pool;
    crew->body = body;
    crew->body_context = context;
    atomic_store_explicit(&crew->finished, 0, memory_order_relaxed);
    atomic_store_explicit(&crew->offer, OFFER(count, 1), memory_order_release);
    body(context, 0);

    const uint64_t offer = atomic_exchange_explicit(&crew->offer, NOTHING, memory_order_relaxed);
    const int taken = (int)ow_min(next_of(offer), count);
    for (int index = taken; index < count; index++)
        body(context, index);
    for (int turns = 0;
         atomic_load_explicit(&crew->finished, memory_order_acquire) < (uint32_t)taken - 1;)
        wait_a_turn(&turns, LEADER_PATIENCE);
}

static void join(const void *job, ow_worker *worker) {
    ow_crew *crew = *(ow_crew *const *)job;
    (void)worker;
    if (atomic_exchange_explicit(&crew->has_leader, true, memory_order_relaxed)) {
        follow(crew);
    } else {
        crew->lead(crew->context, crew);
        atomic_store_explicit(&crew->offer, DISMISSED, memory_order_relaxed);
    }
}

void ow_crew_run(const ow_team *team, void (*lead)(void *context, ow_crew *crew), void *context) {
    ow_crew crew = {.lead = lead, .context = context};
    ow_parallel(team, ow_max(team->threads, 1), join, (const void *)&(ow_crew *){&crew});
}
