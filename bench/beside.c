/* beside OURS THEIRS PROBLEM: runs a problem line in two builds of libopwright.so, in turns and on
 * the same memory. Prints our seconds, and the median of the rounds' ratios of theirs to ours. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/median.h"
#include "machine/os.h"
#include "problem/instance.h"

enum { ROUNDS = 101 };
static const double ROUND_SECONDS = 0.002;

typedef struct build {
    __typeof__(opw_call_run) *run;
    opw_plan *plan;
    size_t workspace_size;
} build;

static opw_arg arguments[OW_MAX_ARGS];
static size_t argument_count;

static void require(bool is_true, const char *what) {
    if (!is_true) {
        fprintf(stderr, "beside: %s failed. %s\n", what, opw_last_error());
        exit(1);
    }
}

#define FIND(library, name) ((__typeof__(name) *)dlsym(library, #name))

static build plan_in(const char *path, const char *op) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    require(library, path);
    build loaded = {.run = FIND(library, opw_call_run)};
    require(!FIND(library, opw_call_plan)(op, arguments, argument_count, &loaded.plan), "a plan");
    loaded.workspace_size = FIND(library, opw_plan_workspace_size)(loaded.plan);
    return loaded;
}

static double seconds_of(const build *library, const opw_exec *exec) {
    const double start = ow_now();
    int calls = 0;
    for (; ow_now() - start < ROUND_SECONDS || !calls; calls++)
        require(!library->run(library->plan, arguments, argument_count, exec), "a run");
    return (ow_now() - start) / calls;
}

int main(int count, char **words) {
    static problem parsed;
    static instance data;
    const recipe how = recipe_default(1);
    require(count == 4 && !problem_parse(&parsed, words[3]), "reading the problem");
    require(!instance_create(&data, &parsed, &how, false), "drawing its data");
    argument_count = args_as_list(arguments, &data.args);
    const char *op = data.args.op->info.name;
    const build builds[] = {plan_in(words[1], op), plan_in(words[2], op)};

    opw_exec exec = opw_exec_defaults();
    exec.workspace_size =
        builds[builds[1].workspace_size > builds[0].workspace_size].workspace_size;
    exec.workspace = how.allocate(exec.workspace_size);
    double seconds[2][ROUNDS], ratios[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const int first = round % 2;
        seconds[first][round] = seconds_of(&builds[first], &exec);
        seconds[!first][round] = seconds_of(&builds[!first], &exec);
        ratios[round] = seconds[1][round] / seconds[0][round];
    }
    printf("%g %g\n", median(seconds[0], ROUNDS), median(ratios, ROUNDS));
    return 0;
}
