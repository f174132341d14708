#include "core/os.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#ifdef __linux__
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

/* Linux has a flag for it in the ninth field of /proc/self/stat. The second may hold blanks. */
bool ow_was_forked(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    char line[256] = {0};
    FILE *file = fopen("/proc/self/stat", "r");
    if (!file)
        return false;
    const char *field = fread(line, 1, sizeof line - 1, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    for (int number = 2; field && number < 9; number++)
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}
