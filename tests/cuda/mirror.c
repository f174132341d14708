#include "mirror.h"

#include <stdlib.h>

#include "harness.h"

enum { PAGE = 4096, JUNK = 0xff };

cudaStream_t test_stream(void) {
    static cudaStream_t stream;
    if (!stream) {
        EXPECT(opw_device_name((opw_device){OPW_DEVICE_CUDA, 0}));
        EXPECT(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    }
    return stream;
}

static void copy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, test_stream());
    error = error ? error : cudaStreamSynchronize(test_stream());
    if (error)
        fail_test("%s", cudaGetErrorString(error));
}

static device_bytes allocate(size_t bytes, placement where, size_t element_size) {
    device_bytes made = {.page_bytes = ((bytes + element_size) / PAGE + 1) * PAGE, .bytes = bytes};
    cudaStream_t stream = test_stream();
    EXPECT(cudaMalloc((void **)&made.pages, made.page_bytes) == cudaSuccess);
    EXPECT(cudaMemsetAsync(made.pages, JUNK, made.page_bytes, stream) == cudaSuccess);
    made.data = made.pages + (where == AT_THE_END   ? made.page_bytes - bytes
                              : where == MISALIGNED ? element_size
                                                    : 0);
    return made;
}

static void expect_junk(const char *start, const char *end, const char *name) {
    unsigned char seen[2 * PAGE];
    copy(seen, start, (size_t)(end - start), cudaMemcpyDeviceToHost);
    for (int64_t i = 0; i < end - start; i++)
        if (seen[i] != JUNK)
            fail_test("a stray write beside `%s`", name);
}

static void release(const device_bytes *it, const char *name) {
    if (!it->pages)
        return;
    expect_junk(it->pages, it->data, name);
    expect_junk(it->data + it->bytes, it->pages + it->page_bytes, name);
    EXPECT(cudaFree(it->pages) == cudaSuccess);
}

void mirror_open(mirror *it, instance *host, placement where) {
    memset(it, 0, sizeof *it);
    it->host = host;
    it->args = host->args;
    for (int i = 0; i < ow_tensor_count(host->args.op); i++) {
        const buffer *source = &host->tensor[i];
        if (!host->args.value[i].tensor)
            continue;
        it->memory[i] = allocate(source->bytes, where, opw_dtype_size(source->tensor.dtype));
        copy(it->memory[i].data, source->tensor.data, source->bytes, cudaMemcpyHostToDevice);
        it->tensor[i] = source->tensor;
        it->tensor[i].data = it->memory[i].data;
        it->tensor[i].device = (opw_device){OPW_DEVICE_CUDA, 0};
        it->args.value[i].tensor = &it->tensor[i];
    }
}

void mirror_plan(mirror *it) {
    EXPECT_OK(ow_call_init(&it->plan.call, &it->args));
    EXPECT_OK(ow_plan_choose(&it->plan, &it->args));
    it->workspace = allocate(opw_plan_workspace_size(&it->plan), AT_THE_END, 1);
    it->exec = opw_exec_defaults();
    it->exec.workspace = it->workspace.data;
    it->exec.workspace_size = it->workspace.bytes;
    it->exec.stream = test_stream();
}

void mirror_close(mirror *it) {
    const ow_op *op = it->args.op;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const device_bytes *memory = &it->memory[i];
        if (memory->pages)
            copy(it->host->tensor[i].tensor.data, memory->data, memory->bytes,
                 cudaMemcpyDeviceToHost);
        release(memory, op->params[i].info.name);
    }
    release(&it->workspace, "exec.workspace");
}
