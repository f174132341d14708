#include "machine/os.h"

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

/* Empty if the file cannot be read. */
static const char *file_start(char *line, int size, const char *path) {
    FILE *file = fopen(path, "r");
    line[file ? fread(line, 1, (size_t)size - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
    return line;
}

static const char *cache_property(char line[32], int index, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
    return file_start(line, 32, path);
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
    const char *field = strrchr(file_start(line, sizeof line, "/proc/self/stat"), ')');
    for (int number = 2; field && number < 9; number++)
        field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}
