/* The plans of recent calls on the CPU, the most recently used first.
 *
 * The GIL guards the table and the counts of references. A plan never changes once it is here, so
 * several threads may run it at once without the GIL, and each keeps it alive if it is evicted. */
#include "native.h"

#include <stdlib.h>

/* A model's decoding step makes about 20 kinds of call. A plan takes about 11 kB. */
enum { CAPACITY = 64 };

typedef struct slot {
    uint64_t key;
    cached_plan *plan;
} slot;

static slot table[CAPACITY];
static int count;
static long long plans_made;

/* ---- Keys ---- */

static uint64_t hash_of_tensor(const opw_tensor *tensor) {
    uint64_t hash = tensor->dtype;
    for (int axis = 0; tensor->shape && axis < tensor->ndim && axis < OPW_MAX_RANK; axis++) {
        const uint64_t stride = tensor->strides ? (uint64_t)tensor->strides[axis] : 0;
        hash = mix(hash, (uint64_t)tensor->shape[axis] ^ stride << 32);
    }
    return hash;
}

static uint64_t hash_of_attr(const ow_param *attr, opw_value value) {
    if (attr->info.kind != OPW_KIND_STRING)
        return (uint64_t)value.integer;
    uint64_t hash = 0;
    for (const char *letter = value.string; letter && *letter; letter++)
        hash = 31 * hash + (uint8_t)*letter;
    return hash;
}

uint64_t key_of_call(const ow_args *args, uint64_t new_outputs) {
    const ow_op *op = args->op;
    const int tensors = ow_tensor_count(op);
    uint64_t key = mix((uintptr_t)op, new_outputs);
    for (int i = 0; i < tensors; i++)
        key = mix(key, args->value[i].tensor ? hash_of_tensor(args->value[i].tensor) : 0);
    for (int i = tensors; i < ow_param_count(op); i++)
        key = mix(key, hash_of_attr(&op->params[i], args->value[i]));
    return key;
}

/* ---- The table ---- */

/* `count` if no slot has the key. */
static int index_of(uint64_t key) {
    int index = 0;
    while (index < count && table[index].key != key)
        index++;
    return index;
}

/* Overwrites the slot at `index` by those before it. */
static void put_first(slot first, int index) {
    if (index)
        memmove(table + 1, table, (size_t)index * sizeof *table);
    table[0] = first;
}

cached_plan *find_plan(uint64_t key, const ow_op *op) {
    const int index = index_of(key);
    if (index == count || table[index].plan->plan.call.op != op)
        return NULL;
    put_first(table[index], index);
    table[0].plan->references++;
    return table[0].plan;
}

cached_plan *add_plan(uint64_t key, const ow_call *call, const ow_args *args,
                      const opw_shape *outputs) {
    cached_plan *added = malloc(sizeof *added);
    if (!added) {
        PyErr_NoMemory();
        return NULL;
    }
    added->plan.call = *call;
    if (raise_on(ow_plan_choose(&added->plan, args))) {
        free(added);
        return NULL;
    }
    memcpy(added->outputs, outputs, (size_t)call->op->info.output_count * sizeof *outputs);
    plans_made++;
    added->references = 2; /* the table's and the caller's */

    const int index = (int)ow_min(index_of(key), CAPACITY - 1);
    if (index == count)
        count++;
    else
        release_plan(table[index].plan);
    put_first((slot){key, added}, index);
    return added;
}

void release_plan(cached_plan *plan) {
    if (plan && --plan->references == 0)
        free(plan);
}

PyObject *native_count_plans(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return Py_BuildValue("Li", plans_made, count);
}
