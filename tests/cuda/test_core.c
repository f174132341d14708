/* What all ops share on CUDA: devices, pointers, streams and how a refusal reaches its caller. */
#include <stdlib.h>

#include <opwright/opwright.h>

#include "harness.h"
#include "mirror.h"

static const opw_device gpu = {OPW_DEVICE_CUDA, 0};

#define PRELU "prelu 4x6 alpha=[1]"
#define GOOD_ROUTES "prune_gate_by_capacity 4 2 1 expert_count=[2]{1,1} gate_idx=int32{0,1,0,1}"
#define BAD_ROUTES "prune_gate_by_capacity 4 2 1 expert_count=[2]{1,1} gate_idx=int32{0,1,7,1}"

/* A planned problem on the GPU. It points into itself. */
typedef struct job {
    problem parsed;
    instance host;
    mirror on_gpu;
} job;

static mirror *open_job(job *it, const char *line) {
    const recipe how = recipe_default(1);
    EXPECT_OK(problem_parse(&it->parsed, line));
    EXPECT_OK(instance_create(&it->host, &it->parsed, &how, true));
    mirror_open(&it->on_gpu, &it->host, AT_THE_START);
    mirror_plan(&it->on_gpu);
    return &it->on_gpu;
}

static opw_status run(const mirror *it) {
    return ow_plan_run(&it->plan, &it->args, &it->exec);
}

static opw_status in_one_step(opw_status (*verb)(const char *, const opw_arg *, size_t),
                              const mirror *it) {
    opw_arg list[OW_MAX_ARGS];
    return verb(it->args.op->info.name, list, args_as_list(list, &it->args));
}

static void close_job(job *it) {
    mirror_close(&it->on_gpu);
    instance_destroy(&it->host);
}

/* Closes a job of four int32 routes. */
static void expect_routes(job *it, const int32_t *routes) {
    mirror_close(&it->on_gpu);
    EXPECT(memcmp(it->host.tensor[2].tensor.data, routes, 4 * sizeof *routes) == 0);
    instance_destroy(&it->host);
}

static job first, second;

static void every_declared_op_has_a_back_end(void) {
    const ow_gpu_op *entry = ow_gpu_registry;
    for (const ow_op *const *op = ow_registry; *op; op++)
        if ((*op)->info.devices & 1 << OPW_DEVICE_CUDA)
            EXPECT(entry++->op == *op);
    EXPECT(entry > ow_gpu_registry && !entry->op);
}

static void devices_are_named(void) {
    EXPECT(opw_device_name(gpu) && *opw_device_name(gpu));
    EXPECT(!opw_device_name((opw_device){OPW_DEVICE_CUDA, 999}));
    EXPECT(strstr(opw_last_error(), "there is no cuda:999"));
    EXPECT_REFUSED(opw_synchronize((opw_device){OPW_DEVICE_CUDA, -1}, NULL), OPW_ERROR_DEVICE,
                   "there is no cuda:-1");

    mirror *it = open_job(&first, PRELU);
    EXPECT_REFUSED(in_one_step(opw_call_reference, it), OPW_ERROR_DEVICE, "runs on the CPU");
    EXPECT_REFUSED(ow_plan_run(&it->plan, &first.host.args, NULL), OPW_ERROR_DEVICE,
                   "`plan` was made for cuda:0, but the tensors are on the CPU");
    close_job(&first);
}

static void pointers_are_checked(void) {
    mirror *it = open_job(&first, GOOD_ROUTES);
    it->tensor[0].data = first.host.tensor[0].tensor.data;
    EXPECT_REFUSED(run(it), OPW_ERROR_DEVICE, "`gate_idx` must be on cuda:0, but points to host");
    it->tensor[0].data = it->memory[0].data + 2;
    EXPECT_REFUSED(run(it), OPW_ERROR_ARGUMENT, "address of `gate_idx` must be a multiple of 4");
    it->tensor[0].data = it->memory[0].data;

    it->exec.workspace_size--;
    EXPECT_REFUSED(run(it), OPW_ERROR_ARGUMENT, "`exec.workspace` must have");
    it->exec.workspace = malloc(++it->exec.workspace_size);
    EXPECT_REFUSED(run(it), OPW_ERROR_DEVICE, "`exec.workspace` must be on cuda:0");
    free(it->exec.workspace);
    close_job(&first);
}

static void packed_weights_are_refused(void) {
    mirror *it = open_job(&first, "quant_matmul 4 8 8 0 1");
    it->tensor[1] = opw_dense_tensor(it->memory[1].data, OPW_UINT8, 1, (int64_t[]){64});
    it->tensor[1].device = gpu;
    EXPECT_REFUSED(in_one_step(opw_call, it), OPW_ERROR_DEVICE, "`b` is packed");
    close_job(&first);
}

static void a_call_in_one_step_gives_the_final_status(void) {
    EXPECT_REFUSED(in_one_step(opw_call, open_job(&first, BAD_ROUTES)), OPW_ERROR_ARGUMENT,
                   "got 7");
    close_job(&first);
    EXPECT_OK(in_one_step(opw_call, open_job(&first, GOOD_ROUTES)));
    expect_routes(&first, (int32_t[]){0, 1, -1, -1});
}

static void a_refusal_is_reported_once_on_its_own_stream(void) {
    mirror *bad = open_job(&first, BAD_ROUTES), *good = open_job(&second, GOOD_ROUTES);
    cudaStream_t other;
    EXPECT(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking) == cudaSuccess);
    EXPECT_OK(run(bad));
    EXPECT(cudaStreamSynchronize(test_stream()) == cudaSuccess);
    good->exec.stream = other;
    EXPECT_OK(run(good));
    EXPECT_OK(opw_synchronize(gpu, other));

    good->exec.stream = test_stream();
    EXPECT_REFUSED(run(good), OPW_ERROR_ARGUMENT, "prune_gate_by_capacity: `gate_idx` must");
    EXPECT_OK(opw_synchronize(gpu, test_stream()));

    /* The flag of the refused run does not outlive it in the workspace. */
    good->exec.workspace = bad->exec.workspace;
    EXPECT(cudaMemsetAsync(good->memory[2].data, 0, 16, test_stream()) == cudaSuccess);
    EXPECT_OK(run(good));
    EXPECT_OK(opw_synchronize(gpu, test_stream()));
    expect_routes(&second, (int32_t[]){0, 1, -1, -1});
    close_job(&first);
}

static void a_binding_can_have_refused_results_marked(void) {
    mirror *it = open_job(&first, BAD_ROUTES);
    it->args.marks_refusal = true;
    EXPECT_OK(run(it));
    EXPECT_REFUSED(opw_synchronize(gpu, test_stream()), OPW_ERROR_ARGUMENT, "got 7");
    expect_routes(&first, (int32_t[]){INT32_MIN, INT32_MIN, INT32_MIN, INT32_MIN});

    it = open_job(&first, GOOD_ROUTES);
    it->args.marks_refusal = true;
    EXPECT_OK(run(it));
    expect_routes(&first, (int32_t[]){0, 1, -1, -1});
}

int main(void) {
    every_declared_op_has_a_back_end();
    devices_are_named();
    pointers_are_checked();
    packed_weights_are_refused();
    a_call_in_one_step_gives_the_final_status();
    a_refusal_is_reported_once_on_its_own_stream();
    a_binding_can_have_refused_results_marked();
    return 0;
}
