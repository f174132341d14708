#include "draws/guarded.h"

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/element.h"

static placement chosen_placement;
static flavour chosen_flavour;

static size_t page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* Room for the bytes even when they are moved by one. */
static size_t usable_size(size_t bytes) {
    return (bytes / page_size() + 1) * page_size();
}

static size_t offset_in_pages(size_t bytes) {
    return chosen_placement == AT_THE_END ? usable_size(bytes) - bytes
                                          : chosen_placement == MISALIGNED;
}

static char *allocate(size_t bytes) {
    char *all = mmap(NULL, usable_size(bytes) + 2 * page_size(), PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED ||
        mprotect(all + page_size(), usable_size(bytes), PROT_READ | PROT_WRITE))
        return NULL;
    return all + page_size() + offset_in_pages(bytes);
}

static void release(char *memory, size_t bytes) {
    munmap(memory - offset_in_pages(bytes) - page_size(), usable_size(bytes) + 2 * page_size());
}

static void add_special_floats(char *memory, int64_t count, opw_dtype dtype, rng *source) {
    static const double special[] = {0.0,      -0.0,    INFINITY,  -INFINITY, NAN,
                                     0x1p-149, 0x1p-24, -0x1p-133, 1,         -1};
    for (int64_t left = count ? rng_int(source, 0, 4) : 0; left > 0; left--)
        ow_write(memory + rng_int(source, 0, count - 1) * ow_dtype_size(dtype), dtype,
                 special[rng_int(source, 0, OW_COUNT(special) - 1)]);
}

static void rescale(char *memory, int64_t count, opw_dtype dtype, rng *source) {
    const int reach = dtype == OPW_FLOAT16 || rng_bits(source) % 2 ? 18 : 135;
    const int power = (int)rng_int(source, -reach, reach);
    for (char *at = memory; count > 0; count--, at += ow_dtype_size(dtype))
        ow_write(at, dtype, ldexp(ow_read(at, dtype), power));
}

static void fill(char *memory, int64_t count, opw_dtype dtype, const ow_param *param, rng *source) {
    recipe_default(0).fill(memory, count, dtype, param, source);
    if (chosen_flavour == ORDINARY || ow_param_is(param, OPW_PARAM_OUTPUT))
        return;
    if (dtype == OPW_INT8 && rng_bits(source) % 2)
        memset(memory, rng_bits(source) % 2 ? 127 : -128, (size_t)count);
    else if (ow_dtype_is_float(dtype) && chosen_flavour == SPECIAL_VALUES)
        add_special_floats(memory, count, dtype, source);
    else if (ow_dtype_is_float(dtype))
        rescale(memory, count, dtype, source);
}

recipe recipe_guarded(uint64_t seed, placement where, flavour values) {
    chosen_placement = where;
    chosen_flavour = values;
    return (recipe){seed, allocate, release, fill};
}
