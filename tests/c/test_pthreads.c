/* The library's own pool. Each test runs in a child, where OpenMP is out of use and the pool is
 * empty. The linker sends the pool's calls of pthread_create through here. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/testing.h"
#include "machine/pool.h"

typedef void *routine(void *);

static atomic_int started, most_started = OW_MAX_THREADS;
static routine *instead; /* of what a new thread should run */

// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_pthread_create(pthread_t *, const pthread_attr_t *, routine *, void *);
int __wrap_pthread_create(pthread_t *, const pthread_attr_t *, routine *, void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *how, routine *run, void *with) {
    if (started >= most_started)
        return EAGAIN;
    started++;
    return __real_pthread_create(thread, how, instead ? instead : run, with);
}

static pthread_t start(routine *run) {
    pthread_t thread;
    if (__real_pthread_create(&thread, NULL, run, NULL) != 0)
        abort();
    return thread;
}
// NOLINTEND(bugprone-reserved-identifier)

/* cmocka's assertions do not cross a fork or a thread. */
#define require(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

/* The child leaves through exit, and so through the library's destructor. */
static bool passes_in_a_child(void (*test)(void)) {
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        alarm(120);
        started = 0;
        test();
        exit(0);
    }
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

#define CHILD_TEST(name)                                                                           \
    static void name##_body(void);                                                                 \
    TEST(name) {                                                                                   \
        assert_true(passes_in_a_child(name##_body));                                               \
    }                                                                                              \
    static void name##_body(void)

static void count_run(void *runs, int index) {
    ((int *)runs)[index]++;
}

static void run_each_index_once(int pool_size, int count) {
    int runs[OW_MAX_THREADS] = {0};
    ow_pool_for(pool_size, count, count_run, runs);
    for (int i = 0; i < OW_COUNT(runs); i++)
        require(runs[i] == (i < count));
}

typedef struct meeting {
    atomic_int missing;
    void (*then)(int index);
} meeting;

static void attend(void *context, int index) {
    meeting *it = context;
    for (it->missing--; it->missing > 0;)
        sched_yield();
    if (it->then)
        it->then(index);
}

/* It returns only if so many threads work at once. */
static void meet(int threads, void (*then)(int index)) {
    ow_pool_for(threads, threads, attend, &(meeting){threads, then});
}

static void nap(int index) {
    if (index > 0)
        usleep(20000);
}

CHILD_TEST(threads_start_when_wanted_and_stay) {
    run_each_index_once(8, 1);
    require(started == 0);
    for (int round = 0; round < 300; round++)
        run_each_index_once(1 + round % 4, round % 7);
    meet(4, nap); /* the caller falls asleep */
    nap(1);       /* and so do the threads */
    meet(4, NULL);
    require(started == 3);
}

static void *idle_forever(void *unused) {
    while (pause() < 0)
        continue;
    return unused;
}

static void run_beside_threads_that_never_come(void) {
    instead = idle_forever;
    run_each_index_once(4, 4);
    run_each_index_once(4, 9);
    _exit(started != 3);
}

TEST(the_caller_does_not_wait_for_a_thread_that_has_taken_nothing) {
    assert_true(passes_in_a_child(run_beside_threads_that_never_come));
}

CHILD_TEST(work_gets_done_when_threads_cannot_start) {
    for (most_started = 0; most_started < 3; most_started++)
        run_each_index_once(6, 11);
    most_started = 5;
    meet(6, NULL);
}

static void *call_often(void *unused) {
    for (int round = 0; round < 200; round++)
        run_each_index_once(3, 1 + round % 5);
    meet(3, NULL);
    return unused;
}

static void call_within(int index) {
    run_each_index_once(2, 2 + index);
}

CHILD_TEST(callers_may_be_concurrent_or_nested) {
    const pthread_t others[] = {start(call_often), start(call_often)};
    call_often(NULL);
    for (int i = 0; i < OW_COUNT(others); i++)
        pthread_join(others[i], NULL);
    meet(2, call_within);
}

static void check_signals(int index) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    require(sigismember(&blocked, SIGINT) == (index > 0));
    require(sigismember(&blocked, SIGTERM) == (index > 0));
    require(!sigismember(&blocked, SIGSEGV));
}

CHILD_TEST(its_threads_take_no_signals_but_faults) {
    meet(3, check_signals);
}

/* ---- Forks, exits and unloading ---- */

static atomic_int stuck;

static void get_stuck(int index) {
    (void)index;
    stuck++;
    idle_forever(NULL);
}

static void *call_forever(void *unused) {
    meet(2, get_stuck);
    return unused;
}

static void leave_a_call_running(void) {
    pthread_detach(start(call_forever));
    while (stuck < 2)
        sched_yield();
}

CHILD_TEST(a_process_may_exit_while_a_call_runs) {
    meet(4, NULL);
    leave_a_call_running();
}

static void use_threads_of_its_own(void) {
    meet(3, NULL);
    require(started == 2);
}

CHILD_TEST(a_pool_may_be_forked_while_a_call_runs) {
    meet(4, NULL);
    leave_a_call_running();
    require(passes_in_a_child(use_threads_of_its_own));
    meet(3, NULL);
}

static int count_threads(void) {
    DIR *folder = opendir("/proc/self/task");
    int count = 0;
    require(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static void *library;

static void use_and_unload(void) {
    enum { COUNT = 1 << 20 };
    static float x[COUNT], slope;
    opw_prelu_args args = opw_prelu_defaults();
    args.x = args.out = TENSOR(x, OPW_FLOAT32, COUNT);
    args.alpha = TENSOR(&slope, OPW_FLOAT32, 1);
    args.threads = 3;
    opw_status (*prelu)(const opw_prelu_args *) = dlsym(library, "opw_prelu");
    meet(2, NULL); /* a sanitizer starts a thread along with the first */
    const int before = count_threads();
    require(prelu(&args) == OPW_OK);
    require(count_threads() > before);
    require(dlclose(library) == 0 && !dlopen(OW_PLUGIN, RTLD_NOW | RTLD_NOLOAD));
    while (count_threads() > before) /* the list lags behind a join */
        sched_yield();
}

TEST(unloading_the_library_ends_its_threads) {
    library = dlopen(OW_PLUGIN, RTLD_NOW);
    assert_non_null(library);
    assert_true(passes_in_a_child(use_and_unload));
    dlclose(library);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_start_when_wanted_and_stay),
        cmocka_unit_test(the_caller_does_not_wait_for_a_thread_that_has_taken_nothing),
        cmocka_unit_test(work_gets_done_when_threads_cannot_start),
        cmocka_unit_test(callers_may_be_concurrent_or_nested),
        cmocka_unit_test(its_threads_take_no_signals_but_faults),
        cmocka_unit_test(a_process_may_exit_while_a_call_runs),
        cmocka_unit_test(a_pool_may_be_forked_while_a_call_runs),
        cmocka_unit_test(unloading_the_library_ends_its_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
