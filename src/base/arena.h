/* Cuts a workspace into arrays.
 *
 * An op has one function, `lay_out`, that takes its arrays from an arena. The plan passes its own,
 * which has no base and only counts. The run passes one on the workspace and gets the pointers, so
 * the two cannot disagree. Under AddressSanitizer a poisoned gap follows each array. */
#ifndef OW_BASE_ARENA_H
#define OW_BASE_ARENA_H

#include "base/base.h"

#if defined(__SANITIZE_ADDRESS__)
#define OW_HAS_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define OW_HAS_ASAN
#endif
#endif

#ifdef OW_HAS_ASAN
#include <sanitizer/asan_interface.h>
enum { OW_ARENA_GAP = OW_CACHE_LINE };
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
enum { OW_ARENA_GAP = 0 };
#endif

typedef struct ow_arena {
    char *base; /* on a cache line, or NULL to count only */
    int64_t used;
} ow_arena;

/* `count` elements of `size` bytes. An array fills whole cache lines, so its last vector may be
 * read and written whole. An empty one takes no room. */
static inline void *ow_arena_take(ow_arena *arena, int64_t count, int64_t size) {
    const int64_t bytes = ow_round_up(ow_capped_product(count, size), OW_CACHE_LINE);
    const int64_t gap = bytes ? OW_ARENA_GAP : 0;
    char *array = arena->base ? arena->base + arena->used : NULL;
    arena->used += bytes + gap;
    if (array) {
        ASAN_UNPOISON_MEMORY_REGION(array, (size_t)bytes);
        ASAN_POISON_MEMORY_REGION(array + bytes, (size_t)gap);
    }
    return array;
}

#define OW_ARENA_TAKE(arena, type, count) ((type *)ow_arena_take(arena, count, sizeof(type)))

/* Raises a count to `bytes`, for arrays that use the same memory at another time. */
static inline void ow_arena_fit(ow_arena *arena, int64_t bytes) {
    arena->used = ow_max(arena->used, bytes);
}

/* Lifts the poison from memory that goes back to its owner. */
static inline void ow_arena_release(char *base, int64_t bytes) {
    ASAN_UNPOISON_MEMORY_REGION(base, (size_t)bytes);
}

#endif
