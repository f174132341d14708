/* Prints the seconds of a planned PReLU of 24 elements, which is nearly all overhead. */
#include <math.h>
#include <stdio.h>
#include <time.h>

#include <opwright/activation.h>

enum { ROWS = 4, COLUMNS = 6, ROUNDS = 50, RUNS = 10000 };

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(void) {
    float x[ROWS * COLUMNS] = {-4}, out[ROWS * COLUMNS] = {0}, alpha = 0.25f;
    const int64_t shape[] = {ROWS, COLUMNS}, one[] = {1};
    const opw_tensor tensors[] = {opw_dense_tensor(x, OPW_FLOAT32, 2, shape),
                                  opw_dense_tensor(&alpha, OPW_FLOAT32, 1, one),
                                  opw_dense_tensor(out, OPW_FLOAT32, 2, shape)};
    opw_prelu_args args = opw_prelu_defaults();
    args.x = &tensors[0];
    args.alpha = &tensors[1];
    args.out = &tensors[2];
    opw_plan *plan;
    opw_status status = opw_prelu_plan(&args, &plan);

    double least = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = now();
        for (int run = 0; run < RUNS && status == OPW_OK; run++)
            status = opw_prelu_run(plan, &args, NULL);
        least = fmin(least, (now() - start) / RUNS);
    }
    opw_plan_destroy(plan);
    if (status != OPW_OK || out[0] != -1) {
        fprintf(stderr, "prelu went wrong. %s\n", opw_last_error());
        return 1;
    }
    printf("%g\n", least);
    return 0;
}
