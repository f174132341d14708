#include "machine/crew.h"

#include <sched.h>
#include <stdatomic.h>

#include "machine/spin.h"

/* A thread keeps one seat, and runs only the worker of that index. So its scratch stays in its
 * caches, and it knows what to prefetch. The leader has seat 0. */
struct ow_crew {
    /* What the followers watch. The rest stays as it is until all who took a bit have finished. */
    alignas(OW_CACHE_LINE) _Atomic uint64_t offered[OW_MAX_THREADS / 64]; /* a bit per seat */
    void (*body)(void *context, int index);
    void *body_context;
    atomic_bool is_dismissed;
    ow_shares next;

    alignas(OW_CACHE_LINE) atomic_int finished;

    alignas(OW_CACHE_LINE) atomic_int seats_taken;
    void (*lead)(void *context, ow_crew *crew);
    void *context;
    ow_shares expected;
};

/* ---- Waiting ---- */

typedef struct waiter {
    uintptr_t next, end; /* what is left to prefetch */
    int patience;        /* the pauses that are left */
} waiter;

/* In pauses. On a busy machine a yield costs a time slice. A follower can afford that, and had
 * better lose the core now than in the middle of a task. The leader cannot, so it yields only when
 * the worker that it waits for has probably lost its own. */
enum { FOLLOWER_PATIENCE = 1000, LEADER_PATIENCE = 10000 };

static waiter waiter_in(int seat, ow_shares next) {
    enum { MOST_BYTES = 128 << 10 }; /* which any L2 holds */
    const uintptr_t start = next.start + (uintptr_t)(seat * next.share);
    const int64_t bytes = seat < next.workers ? ow_min(next.share, MOST_BYTES) : 0;
    return (waiter){start, start + (uintptr_t)bytes, seat ? FOLLOWER_PATIENCE : LEADER_PATIENCE};
}

static void wait_a_little(waiter *self) {
    enum { BYTES_A_TURN = 512 };
    if (self->next < self->end) {
        ow_prefetch_span(self->next, BYTES_A_TURN);
        self->next += BYTES_A_TURN;
    } else if (self->patience > 0) {
        self->patience--;
        ow_spin_pause();
    } else {
        sched_yield();
    }
}

void ow_crew_expect(ow_crew *crew, ow_shares next) {
    crew->expected = next;
}

/* ---- Following ---- */

static void follow(ow_crew *crew, int seat) {
    _Atomic uint64_t *offered = &crew->offered[seat / 64];
    const uint64_t bit = UINT64_C(1) << seat % 64;
    waiter self = waiter_in(seat, (ow_shares){0});
    while (!atomic_load_explicit(&crew->is_dismissed, memory_order_relaxed))
        if (atomic_load_explicit(offered, memory_order_relaxed) & bit &&
            atomic_fetch_and_explicit(offered, ~bit, memory_order_acquire) & bit) {
            crew->body(crew->body_context, seat);
            self = waiter_in(seat, crew->next);
            atomic_fetch_add_explicit(&crew->finished, 1, memory_order_release);
        } else {
            wait_a_little(&self);
        }
}

/* ---- Leading ---- */

/* The bits of the seats [1, count) in the word that begins with seat `first`. */
static uint64_t followers_from(int first, int count) {
    const uint64_t seats = count - first >= 64 ? UINT64_MAX : (UINT64_C(1) << (count - first)) - 1;
    return first ? seats : seats & ~UINT64_C(1);
}

void ow_crew_for(void *pool, int count, void (*body)(void *context, int index), void *context) {
    ow_crew *crew = pool;
    crew->body = body;
    crew->body_context = context;
    crew->next = crew->expected;
    atomic_store_explicit(&crew->finished, 0, memory_order_relaxed);
    for (int first = 0; first < count; first += 64)
        atomic_store_explicit(&crew->offered[first / 64], followers_from(first, count),
                              memory_order_release);
    body(context, 0);

    int taken = count - 1;
    for (int first = 0; first < count; first += 64)
        OW_FOR_EACH_BIT (i, atomic_exchange(&crew->offered[first / 64], 0)) {
            body(context, first + i);
            taken--;
        }
    waiter self = waiter_in(0, crew->expected);
    while (atomic_load_explicit(&crew->finished, memory_order_acquire) < taken)
        wait_a_little(&self);
}

static void join(const void *job, ow_worker *worker) {
    ow_crew *crew = *(ow_crew *const *)job;
    const int seat = atomic_fetch_add_explicit(&crew->seats_taken, 1, memory_order_relaxed);
    (void)worker;
    if (seat) {
        follow(crew, seat);
    } else {
        crew->lead(crew->context, crew);
        atomic_store_explicit(&crew->is_dismissed, true, memory_order_relaxed);
    }
}

void ow_crew_run(const ow_team *team, void (*lead)(void *context, ow_crew *crew), void *context) {
    ow_crew crew = {.lead = lead, .context = context};
    ow_parallel(team, ow_max(team->threads, 1), join, (const void *)&(ow_crew *){&crew});
}
