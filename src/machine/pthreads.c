/* Each thread has a mailbox, whose state says who may touch the rest of it:
 *
 *     ABSENT or IDLE --> RESERVED --> OFFERED ==> TAKEN ==> DONE --> IDLE      --> by the caller
 *                                        '--> IDLE                             ==> by the thread
 *
 * A caller offers a share of its work to each of some threads, does its own, and then withdraws the
 * offers that were not taken. There is no lock, so a thread that is late or descheduled holds
 * nobody up unless it has taken a share, and a fork can come at any time. */
#include "machine/pthreads.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

#include "machine/parallel.h"
#include "machine/spin.h"

typedef enum state { ABSENT, IDLE, RESERVED, OFFERED, TAKEN, DONE, CLOSED } state;

/* Share s is the indices s, s + shares, ... */
typedef struct job {
    void (*body)(void *context, int index);
    void *context;
    int count, shares;
} job;

/* Where one side sleeps until the other has changed the state. */
typedef struct bell {
    atomic_bool has_listener;
    sem_t rings;
} bell;

typedef struct mailbox {
    alignas(OW_CACHE_LINE) _Atomic state state;
    int share;
    job job;
    bell for_thread, for_caller;
    pthread_t thread;
} mailbox;

static mailbox mailboxes[OW_MAX_THREADS - 1];

static void run_share(const job *it, int share) {
    for (int i = share; i < it->count; i += it->shares)
        it->body(it->context, i);
}

/* ---- Changing a state, and waiting for one ----
 *
 * All accesses are sequentially consistent: either the listener sees the new state, or the ringer
 * sees the listener. If both do, the spare ring only costs a later sleeper another look. */

static bool move(mailbox *box, state from, state to) {
    return box->state == from && atomic_compare_exchange_strong(&box->state, &from, to);
}

static void ring(bell *it) {
    if (it->has_listener && atomic_exchange(&it->has_listener, false))
        sem_post(&it->rings);
}

/* A caller that was cancelled here would leave threads at work on its stack. */
static void sleep_until_rung(bell *it) {
    int cancels;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancels);
    sem_wait(&it->rings);
    pthread_setcancelstate(cancels, NULL);
}

static bool has_come(const mailbox *box, state awaited) {
    const state now = box->state;
    return now == awaited || now == CLOSED;
}

/* It spins for about 100 us, which bridges the gap between two calls from Python. */
static void await(const mailbox *box, state awaited, bell *it) {
    enum { SPINS = 4000 };
    for (;;) {
        for (int turn = 0; turn < SPINS; turn++) {
            if (has_come(box, awaited))
                return;
            ow_spin_pause();
        }
        it->has_listener = true;
        if (!has_come(box, awaited))
            sleep_until_rung(it);
    }
}

/* ---- A thread ---- */

static void *serve(void *given) {
    mailbox *box = given;
    while (box->state != CLOSED) {
        await(box, OFFERED, &box->for_thread);
        if (move(box, OFFERED, TAKEN)) {
            run_share(&box->job, box->share);
            box->state = DONE;
            ring(&box->for_caller);
        }
    }
    return NULL;
}

static bool make_bell(bell *it) {
    it->has_listener = false;
    return sem_init(&it->rings, 0, 0) == 0;
}

/* Signals for the process must go to the program's own threads. Faults cannot, and blocking them
 * would bypass its handlers. */
static bool start_thread(mailbox *box) {
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
    sigset_t blocked, callers;
    sigfillset(&blocked);
    for (int i = 0; i < OW_COUNT(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &callers);
    const bool has_started = make_bell(&box->for_thread) && make_bell(&box->for_caller) &&
                             pthread_create(&box->thread, NULL, serve, box) == 0;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return has_started;
}

/* ---- A call ---- */

/* The first free mailbox from `box` on, or NULL. So a lone caller gives each share to the thread
 * that had it last time, in whose caches its data may still be. */
static mailbox *reserve(mailbox *box) {
    for (; box < mailboxes + OW_COUNT(mailboxes); box++) {
        if (move(box, IDLE, RESERVED))
            return box;
        if (!move(box, ABSENT, RESERVED))
            continue;
        if (start_thread(box))
            return box;
        box->state = ABSENT;
        break;
    }
    return NULL;
}

void ow_pthreads_for(int pool_size, int count, void (*body)(void *, int), void *context) {
    const job it = {body, context, count, (int)ow_min(ow_min(pool_size, count), OW_MAX_THREADS)};
    mailbox *holder[OW_MAX_THREADS]; /* of each share */
    int offered = 1;
    for (mailbox *box = mailboxes; offered < it.shares && (box = reserve(box)); box++) {
        box->job = it;
        box->share = offered;
        box->state = OFFERED;
        ring(&box->for_thread);
        holder[offered++] = box;
    }

    run_share(&it, 0);
    for (int share = offered; share < it.shares; share++)
        run_share(&it, share);
    for (int share = 1; share < offered; share++)
        if (move(holder[share], OFFERED, IDLE)) {
            holder[share] = NULL;
            run_share(&it, share);
        }
    for (int share = 1; share < offered; share++)
        if (holder[share]) {
            await(holder[share], DONE, &holder[share]->for_caller);
            holder[share]->state = IDLE;
        }
}

/* ---- Forking and unloading ---- */

/* A child has none of its parent's threads. */
static void forget_threads(void) {
    for (int i = 0; i < OW_COUNT(mailboxes); i++)
        if (mailboxes[i].state != ABSENT)
            mailboxes[i].state = ABSENT;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_threads);
}

/* After dlclose, no thread may be left in this code, and none may start. At exit, another thread
 * may still be in a call; those that serve it end with the process. */
__attribute__((destructor)) static void end_threads(void) {
    for (mailbox *box = mailboxes; box < mailboxes + OW_COUNT(mailboxes); box++)
        if (!move(box, ABSENT, CLOSED) && move(box, IDLE, CLOSED)) {
            ring(&box->for_thread);
            pthread_join(box->thread, NULL);
        }
}
