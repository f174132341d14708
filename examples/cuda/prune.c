/* An op on a GPU: plan once, run on a stream of your own, and ask for the verdict on its values.
 *
 *     make cuda
 *     nvcc examples/cuda/prune.c -Iinclude -Lbuild/cuda-release -lopwright \
 *         -Xlinker -rpath,"$PWD"/build/cuda-release
 */
#include <stdio.h>
#include <stdlib.h>

#include <cuda_runtime_api.h>
#include <opwright/opwright.h>

enum { ROUTES = 6, EXPERTS = 2 };

static const opw_device gpu = {OPW_DEVICE_CUDA, 0};
static cudaStream_t stream;

static void check(opw_status status) {
    if (status != OPW_OK) {
        fprintf(stderr, "%s\n", opw_last_error());
        exit(1);
    }
}

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        exit(1);
    }
}

static opw_tensor upload(const int32_t *values, const int64_t *count) {
    const size_t bytes = (size_t)*count * sizeof *values;
    opw_tensor tensor = opw_dense_tensor(NULL, OPW_INT32, 1, count);
    tensor.device = gpu;
    check_cuda(cudaMalloc(&tensor.data, bytes));
    check_cuda(cudaMemcpyAsync(tensor.data, values, bytes, cudaMemcpyHostToDevice, stream));
    return tensor;
}

int main(void) {
    int32_t ids[ROUTES] = {0, 1, 0, 0, 1, 1};
    const int32_t quotas[EXPERTS] = {2, 1};
    const int64_t routes = ROUTES, experts = EXPERTS;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const opw_tensor gate_idx = upload(ids, &routes), expert_count = upload(quotas, &experts);

    opw_prune_gate_by_capacity_args args = opw_prune_gate_by_capacity_defaults();
    args.gate_idx = args.out_gate_idx = &gate_idx;
    args.expert_count = &expert_count;
    args.n_expert = EXPERTS;
    args.n_worker = 1;
    opw_plan *plan;
    check(opw_prune_gate_by_capacity_plan(&args, &plan));

    opw_exec exec = opw_exec_defaults();
    exec.stream = stream;
    exec.workspace_size = opw_plan_workspace_size(plan);
    check_cuda(cudaMalloc(&exec.workspace, exec.workspace_size));

    check(opw_prune_gate_by_capacity_run(plan, &args, &exec)); /* returns at once */
    check_cuda(cudaMemcpyAsync(ids, gate_idx.data, sizeof ids, cudaMemcpyDeviceToHost, stream));
    check(opw_synchronize(gpu, stream)); /* an id of 2 or more would be reported here */

    printf("On %s:", opw_device_name(gpu));
    for (int i = 0; i < ROUTES; i++)
        printf(" %d", (int)ids[i]);
    puts("");
    opw_plan_destroy(plan);
    check_cuda(cudaFree(exec.workspace));
    check_cuda(cudaFree(expert_count.data));
    check_cuda(cudaFree(gate_idx.data));
    return memcmp(ids, (int32_t[]){0, 1, 0, -1, -1, -1}, sizeof ids) != 0;
}
