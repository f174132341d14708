/* The thread count for which nobody has asked. The linker sends the library's question for the CPU
 * quota through here, to a mock of /proc and /sys. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/testing.h"
#include "machine/os.h"
#include "machine/pool.h"

static char root[64];

// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_ow_cpu_quota(const char *), __wrap_ow_cpu_quota(const char *);
int __wrap_ow_cpu_quota(const char *real_root) {
    (void)real_root;
    return __real_ow_cpu_quota(root);
}
// NOLINTEND(bugprone-reserved-identifier)

static int make_root(__attribute__((unused)) void **state) {
    strcpy(root, "/tmp/opwright-XXXXXX");
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int remove_root(__attribute__((unused)) void **state) {
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void join_version_2(const char *line) {
    put("/proc/self/mountinfo", "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
                                "30 22 0:26 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw\n");
    put("/proc/self/cgroup", line);
}

TEST(version_2_gives_the_tightest_quota_up_to_the_root) {
    assert_int_equal(ow_cpu_quota(""), INT_MAX);
    join_version_2("0::/pods/one pod/app\n");
    put("/sys/fs/cgroup/pods/one pod/app/cpu.max", "max 100000\n");
    put("/sys/fs/cgroup/pods/one/cpu.max", "100000 100000\n");
    assert_int_equal(ow_cpu_quota(""), INT_MAX);
    put("/sys/fs/cgroup/pods/one pod/app/cpu.max", "400000 50000\n");
    assert_int_equal(ow_cpu_quota(""), 8);
    put("/sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
    assert_int_equal(ow_cpu_quota(""), 3);
    put("/sys/fs/cgroup/cpu.max", "1000 100000\n"); /* the root of a container's namespace */
    assert_int_equal(ow_cpu_quota(""), 1);
    join_version_2("0::/\n");
    assert_int_equal(ow_cpu_quota(""), 1);
    join_version_2("0::/../outside\n");
    assert_int_equal(ow_cpu_quota(""), INT_MAX);
}

TEST(version_1_is_read_where_its_subtree_is_mounted) {
    put("/proc/self/mountinfo",
        "31 22 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        "32 22 0:28 /box\\134x2d1 /cg/cpu\\040time rw - cgroup cgroup rw,cpuacct,cpu\n"
        "33 22 0:28 /box /cg/other rw - cgroup cgroup rw,cpuacct,cpu\n"
        "34 22 0:29 / /cg/unified rw - cgroup2 cgroup2 rw\n");
    put("/proc/self/cgroup", "5:cpuset:/\n4:cpuacct,cpu:/box\\x2d1/job\n0::/\n");
    static const char *const groups[] = {"cpuset", "other", "cpu time/job", "cpu time"};
    static const char *const quotas[] = {"100000\n", "100000\n", "-1\n", "600000\n"};
    for (int i = 0; i < OW_COUNT(groups); i++) {
        char name[64];
        snprintf(name, sizeof name, "/cg/%s/cpu.cfs_quota_us", groups[i]);
        put(name, quotas[i]);
        snprintf(name, sizeof name, "/cg/%s/cpu.cfs_period_us", groups[i]);
        put(name, "100000\n");
    }
    assert_int_equal(ow_cpu_quota(""), 6);
    put("/cg/cpu time/job/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(ow_cpu_quota(""), 2);
    put("/cg/cpu time/job/cpu.cfs_period_us", "0\n");
    assert_int_equal(ow_cpu_quota(""), 6);
}

/* A child reads its quota and its environment anew. */
static int in_a_child(int (*count)(void), const char *omp_num_threads) {
    const pid_t child = fork();
    if (child == 0) {
        if (omp_num_threads)
            setenv("OMP_NUM_THREADS", omp_num_threads, 1);
        else
            unsetenv("OMP_NUM_THREADS");
        _exit(count());
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    return WEXITSTATUS(status);
}

static int fit_many(void) {
    return ow_pool_fit(200);
}

static int count_on_one_cpu(void) {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    opw_get_num_threads();
    return sched_setaffinity(0, sizeof mask, &mask) == 0 ? opw_get_num_threads() : 0;
}

static int count_once_set(void) {
    return opw_set_num_threads(5) == OPW_OK ? count_on_one_cpu() : 0;
}

TEST(the_default_keeps_to_the_mask_and_the_quota_but_a_wish_wins) {
    assert_int_equal(in_a_child(fit_many, NULL), ow_min(ow_allowed_cpus(), 200));
    assert_int_equal(in_a_child(count_on_one_cpu, NULL), 1);
    join_version_2("0::/\n");
    put("/sys/fs/cgroup/cpu.max", "100000 100000\n");
    assert_int_equal(in_a_child(opw_get_num_threads, NULL), 1);
    assert_int_equal(in_a_child(fit_many, "-3"), 1);
    assert_int_equal(in_a_child(count_on_one_cpu, "77,2"), 77);
    assert_int_equal(in_a_child(count_once_set, "77"), 5);
}

int main(void) {
#define IN_A_MOCK(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)
    const struct CMUnitTest tests[] = {
        IN_A_MOCK(version_2_gives_the_tightest_quota_up_to_the_root),
        IN_A_MOCK(version_1_is_read_where_its_subtree_is_mounted),
        IN_A_MOCK(the_default_keeps_to_the_mask_and_the_quota_but_a_wish_wins),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
