#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include "machine/os.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sched.h>
#include <sys/mman.h>
#endif

double ow_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void ow_advise_huge_pages(void *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    enum { HUGE_PAGE = 2 << 20 };
    const int64_t head = (int64_t)(-(uintptr_t)data % HUGE_PAGE);
    const int64_t pages = (bytes - head) / HUGE_PAGE;
    if (pages > 0)
        madvise((char *)data + head, (size_t)(pages * HUGE_PAGE), MADV_HUGEPAGE);
#else
    (void)data;
    (void)bytes;
#endif
}

/* Closes the file. Empty if that is NULL. */
static const char *start_of(char *line, int size, FILE *file) {
    line[file ? fread(line, 1, (size_t)size - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
    return line;
}

static const char *cache_property(char line[32], int index, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
    return start_of(line, 32, fopen(path, "r"));
}

int64_t ow_data_cache_bytes(int level) {
    char line[32];
    for (int index = 0; index < 4; index++)
        if (*cache_property(line, index, "level") == '0' + level &&
            *cache_property(line, index, "type") != 'I')
            return ow_capped_product(strtol(cache_property(line, index, "size"), NULL, 10), 1024);
    return 0;
}

/* Linux has a flag for it in the ninth field of /proc/self/stat. The second may hold blanks. */
bool ow_was_forked(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    char line[256];
    const char *field = strrchr(start_of(line, sizeof line, fopen("/proc/self/stat", "r")), ')');
    for (int number = 2; field && number < 9; number++)
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

int ow_allowed_cpus(void) {
#ifdef __linux__
    cpu_set_t mask[8]; /* the kernel refuses one that is smaller than its own */
    if (sched_getaffinity(0, sizeof mask, mask) == 0)
        return CPU_COUNT_S(sizeof mask, mask);
#endif
    return (int)ow_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

/* ---- CPU quotas ----
 *
 * A cgroup may use `quota` microseconds of CPU time in each `period`, and so may each group above
 * it. /proc/self/cgroup gives its path in each hierarchy, and /proc/self/mountinfo tells which
 * subtree of a hierarchy is mounted where. Version 1 has a hierarchy for the controller "cpu". */

enum { PATH_SIZE = 1024, LINE_SIZE = 4 * PATH_SIZE };

static FILE *open_in(const char *folder, const char *name) {
    char path[LINE_SIZE];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < LINE_SIZE ? fopen(path, "re")
                                                                          : NULL;
}

/* A number in a file of up to two, or 0. */
static int64_t number_in(const char *folder, const char *name, int position) {
    char line[64], *next;
    const int64_t first = strtoll(start_of(line, sizeof line, open_in(folder, name)), &next, 10);
    return position ? strtoll(next, NULL, 10) : first;
}

/* Without a quota, version 1 says -1 and version 2 "max". */
static int64_t quota_of_group(const char *folder, bool is_v2) {
    const int64_t quota = number_in(folder, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    const int64_t period = number_in(folder, is_v2 ? "cpu.max" : "cpu.cfs_period_us", is_v2);
    return quota > 0 && period > 0 ? ow_ceil_div(quota, period) : INT_MAX;
}

static bool lists_cpu(const char *names) {
    for (const char *at = names; (at = strstr(at, "cpu")); at++)
        if ((at == names || at[-1] == ',') && (at[3] == ',' || at[3] == '\0'))
            return true;
    return false;
}

/* A line is "id:controllers:path", where version 2 has no controllers. */
static bool find_group(char group[PATH_SIZE], const char *root, bool is_v2) {
    FILE *file = open_in(root, "proc/self/cgroup");
    bool is_found = false;
    for (char line[LINE_SIZE], names[256]; file && !is_found && fgets(line, sizeof line, file);)
        is_found = is_v2 ? sscanf(line, "0::%1023[^\n]", group) == 1
                         : sscanf(line, "%*[0-9]:%255[^:]:%1023[^\n]", names, group) == 2 &&
                               lists_cpu(names);
    if (file)
        fclose(file);
    return is_found;
}

/* mountinfo spells blanks and backslashes as \ooo. */
static char *unescaped(char *path) {
    char *to = path;
    for (const char *from = path; *from; to++) {
        const bool is_octal = *from == '\\' && strspn(from + 1, "01234567") >= 3;
        *to = (char)(is_octal ? (from[1] & 7) << 6 | (from[2] & 7) << 3 | (from[3] & 7) : *from);
        from += is_octal ? 4 : 1;
    }
    *to = '\0';
    return path;
}

/* What follows `subtree` in `group`, or NULL if the group lies outside it. */
static const char *path_below(const char *subtree, const char *group) {
    const size_t length = strcmp(subtree, "/") == 0 ? 0 : strlen(subtree);
    const char *rest = strncmp(group, subtree, length) == 0 ? group + length : NULL;
    return rest && (*rest == '/' || !*rest) && strncmp(rest, "/..", 3) != 0 ? rest : NULL;
}

/* A line is "id parent device subtree mount-point ... - type source options". */
static int64_t quota_in_mount(const char *line, const char *root) {
    char subtree[PATH_SIZE], point[PATH_SIZE], group[PATH_SIZE], type[16], options[256];
    const char *tail = strstr(line, " - ");
    if (!tail || sscanf(line, "%*s %*s %*s %1023s %1023s", subtree, point) != 2 ||
        sscanf(tail, " - %15s %*s %255s", type, options) != 2)
        return INT_MAX;
    const bool is_v2 = strcmp(type, "cgroup2") == 0;
    if (!(is_v2 || (strcmp(type, "cgroup") == 0 && lists_cpu(options))) ||
        !find_group(group, root, is_v2))
        return INT_MAX;

    const char *below = path_below(unescaped(subtree), group);
    int64_t tightest = INT_MAX;
    unescaped(point);
    for (int length = below ? (int)strlen(below) : -1; length >= 0; length--) {
        char folder[LINE_SIZE];
        if ((below[length] == '/' || !below[length]) &&
            snprintf(folder, sizeof folder, "%s%s%.*s", root, point, length, below) < LINE_SIZE)
            tightest = ow_min(tightest, quota_of_group(folder, is_v2));
    }
    return tightest;
}

int ow_cpu_quota(const char *root) {
    FILE *mounts = open_in(root, "proc/self/mountinfo");
    int64_t tightest = INT_MAX;
    for (char line[LINE_SIZE]; mounts && fgets(line, sizeof line, mounts);)
        tightest = ow_min(tightest, quota_in_mount(line, root));
    if (mounts)
        fclose(mounts);
    return (int)tightest;
}
