#include "harness/sample.h"

#include <pthread.h>

#include "draws/guarded.h"
#include "harness/testing.h"

bool sample_try(sample *it, const ow_op *op, const char *words) {
    char text[1024];
    ow_text line = ow_text_in(text, sizeof text);
    problem_small(&line, op);
    ow_text_add(&line, " %s", words);
    it->op = op;
    it->name = op->info.name;
    const recipe how = recipe_guarded(1, AT_THE_END, ORDINARY);
    if (problem_parse(&it->parsed, text) != OPW_OK)
        return false;
    if (instance_create(&it->made, &it->parsed, &how, false) != OPW_OK) {
        instance_destroy(&it->made);
        return false;
    }
    it->count = args_as_list(it->list, &it->made.args);
    sample_set_threads(it, 1);
    return true;
}

void sample_open(sample *it, const ow_op *op) {
    if (!sample_try(it, op, ""))
        fail_msg("%s", opw_last_error());
}

void sample_close(sample *it) {
    instance_destroy(&it->made);
}

uint64_t sample_digest(const sample *it) {
    uint64_t digest = 0;
    for (int i = 0; i < ow_tensor_count(it->op); i++)
        digest = digest_bytes(digest, it->made.tensor[i].tensor.data, it->made.tensor[i].bytes);
    return digest;
}

uint64_t digest_of_a_call(const ow_op *op, int threads) {
    sample it;
    sample_open(&it, op);
    sample_set_threads(&it, threads);
    assert_ok(sample_call(&it));
    const uint64_t digest = sample_digest(&it);
    sample_close(&it);
    return digest;
}

planned sample_plan(const sample *it) {
    planned made = {.exec = opw_exec_defaults()};
    assert_ok(opw_call_plan(it->name, it->list, it->count, &made.plan));
    made.exec.workspace_size = opw_plan_workspace_size(made.plan);
    made.exec.workspace = malloc(made.exec.workspace_size + 1);
    return made;
}

void planned_destroy(planned *it) {
    opw_plan_destroy(it->plan);
    free(it->exec.workspace);
}

typedef struct errand {
    void (*body)(void *, int);
    void *context;
    int index;
    pthread_t thread;
} errand;

static void *run_errand(void *given) {
    const errand *it = given;
    it->body(it->context, it->index);
    return NULL;
}

void on_own_threads(void *pool, int count, void (*body)(void *, int), void *context) {
    errand errands[OW_MAX_THREADS];
    for (int i = 0; i < count; i++) {
        errands[i] = (errand){body, context, .index = i};
        if (pthread_create(&errands[i].thread, NULL, run_errand, &errands[i]) != 0)
            abort();
    }
    for (int i = 0; i < count; i++)
        pthread_join(errands[i].thread, NULL);
    if (pool)
        *(int *)pool += count;
}
