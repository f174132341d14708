#include <stdio.h>
#include <stdlib.h>

#include "base/element.h"
#include "harness.h"
#include "mirror.h"

#define PRUNE "prune_gate_by_capacity "

/* ---- Routings that a problem line cannot spell ---- */

typedef enum routing {
    EVEN,
    SKEWED,  /* the last experts get most routes */
    SORTED,  /* each expert's routes are consecutive */
    ONE_BAD, /* even, but for the last id */
    ROUTINGS
} routing;

static int64_t draw_id(routing kind, int64_t route, int64_t routes, int64_t experts, rng *source) {
    if (kind == SORTED)
        return route * experts / routes;
    if (kind == ONE_BAD && route == routes - 1)
        return experts;
    const int64_t id = rng_int(source, 0, experts);
    return experts - 1 - (kind == SKEWED ? id >> rng_int(source, 0, 20) : id);
}

/* Quotas lie at the edges of each expert's demand, or anywhere below it. */
static void draw_routing(const ow_view *ids, const ow_view *quotas, routing kind) {
    rng source = {kind};
    for (int64_t e = 0; e < quotas->numel; e++)
        ow_set(quotas, e, 0);
    for (int64_t route = 0; route < ids->numel; route++) {
        const int64_t id = draw_id(kind, route, ids->numel, quotas->numel, &source);
        ow_set(ids, route, (double)id);
        if (id >= 0 && id < quotas->numel)
            ow_set(quotas, id, ow_get(quotas, id) + 1);
    }
    for (int64_t e = 0; e < quotas->numel; e++) {
        const int64_t demand = ow_view_index(quotas, e);
        ow_set(quotas, e,
               (double)rng_int(&source, one_in(2, &source) ? -1 : demand - 1, demand + 1));
    }
}

static void make_routing(instance *made, ow_call *call, const char *line, routing kind) {
    static problem parsed;
    const recipe how = recipe_guarded(1, AT_THE_START, ORDINARY);
    EXPECT_OK(problem_parse(&parsed, line));
    EXPECT_OK(instance_create(made, &parsed, &how, true));
    EXPECT_OK(ow_call_init(call, &made->args));
    draw_routing(&call->tensor[0], &call->tensor[1], kind);
}

static void check_routing(const char *line, const char *method, routing kind) {
    static instance on_cpu, on_gpu;
    static ow_call call;
    static mirror copy;
    opw_arg list[OW_MAX_ARGS];
    make_routing(&on_cpu, &call, line, kind);
    make_routing(&on_gpu, &call, line, kind);
    const opw_status status =
        opw_call("prune_gate_by_capacity", list, args_as_list(list, &on_cpu.args));
    EXPECT(status == (kind == ONE_BAD ? OPW_ERROR_ARGUMENT : OPW_OK));
#ifdef OW_CUDA_SHIM
    shim_set_order(kind);
#endif
    mirror_open(&copy, &on_gpu, AT_THE_START);
    mirror_plan(&copy);
    EXPECT(strcmp(copy.plan.kernel, method) == 0);
    EXPECT_OK(ow_plan_run(&copy.plan, &copy.args, &copy.exec));
    EXPECT_REFUSED(opw_synchronize((opw_device){OPW_DEVICE_CUDA, 0}, test_stream()), status,
                   "`gate_idx` must hold values in [-1, ");
    mirror_close(&copy);
    const buffer *got = &on_gpu.tensor[2], *want = &on_cpu.tensor[2];
    if (memcmp(got->tensor.data, want->tensor.data, want->bytes) != 0)
        fail_test("%s: routing %d differs from the CPU's", line, kind);
    instance_destroy(&on_cpu);
    instance_destroy(&on_gpu);
}

static void check_routings(int routes, int experts, const char *dtype, const char *method) {
    char line[128];
    snprintf(line, sizeof line, PRUNE "%d %d 1 gate_idx=%s expert_count=[%d]", routes, experts,
             dtype, experts);
    for (routing kind = EVEN; kind < ROUTINGS; kind++)
        check_routing(line, method, kind);
}

/* ---- The tests ---- */

static void test_methods(void) {
    check_routings(4096, 512, "int64", "one_block");
    check_routings(70, 300, "int32", "one_block");
    check_routings(4097, 3, "int32", "tiles");
    check_routings(8192, 255, "int64", "tiles");
    check_routings(30001, 256, "int32", "tiles");
    check_routings(9000, 513, "int64", "tiles");
    check_routings(16383, 8193, "int32", "digits");
    check_routings(16384, 20000, "int64", "digits");
    check_routing(PRUNE "20000 8192 1 gate_idx=int32 expert_count=[8192]", "tiles", SKEWED);
    /* Tiles of several steps, and more of them than a block has threads. */
    check_routing(PRUNE "4300000 9 1 gate_idx=int32 expert_count=[9]", "tiles", SORTED);
}

static void test_layouts(void) {
    check_line(PRUNE "0 2 1 expert_count=[2]", CPU_BITS);
    check_line(PRUNE "[] 1 1 gate_idx={0} expert_count=[]", CPU_BITS);
    check_line(PRUNE "5 2 1 gate_idx={0,1,0,1,1} expert_count=int64{4294967296,-4294967295}",
               CPU_BITS);
    check_line(PRUNE "9000 2 1 expert_count=int64{4294967296,-4294967295}", CPU_BITS);
    check_line(PRUNE "3000x3 2 1 gate_idx=:[1,3000] expert_count={9,2000}", CPU_BITS);
    check_line(PRUNE "300x3 2 4100 out_gate_idx=:[-1,300] expert_count=[2,4100]:[1,2]", CPU_BITS);
}

static void test_in_place(void) {
    check_line_in_place(PRUNE "1000 3 1 expert_count={100,0,200}");
    check_line_in_place(PRUNE "20000 3 1 expert_count={100,0,4000}");
    check_line_in_place(PRUNE "30000 1 8200 expert_count=[8200]");
}

static void test_refusals(void) {
    check_refused(PRUNE "4 2 1 gate_idx={0,1,2,0} expert_count=[2]", "[-1, 1], got 2 at index 2");
    check_refused(PRUNE "2 2 1 gate_idx=int32{0,-2} expert_count=[2]", "got -2 at index 1");
    check_refused(PRUNE "2 2 1 gate_idx=int64{4294967296,0} expert_count=[2]", "got 4294967296");
    check_refused(PRUNE "2 600 1 gate_idx=int64{0,65536} expert_count=[600]", "got 65536");
    check_refused(PRUNE "2 9000 1 gate_idx={-2,0} expert_count=[9000]", "got -2 at index 0");
}

int main(void) {
    check_drawn("prune_gate_by_capacity", draw_prune, 100, CPU_BITS);
    test_methods();
    test_layouts();
    test_in_place();
    test_refusals();
    return 0;
}
