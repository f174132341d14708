/* Fuzzes the by-name entry. Any call is planned; one that is small enough also runs, on tensors
 * and a workspace of their exact sizes. */
#include "core/plan.h"
#include "mutations.h"

enum { MOST_ELEMENTS = 1 << 18, MOST_BYTES = 1 << 21, MOST_WORKSPACE = 1 << 26 };
static const double MOST_OPERATIONS = 2e7;

static void choose_cpu(choices *from) {
    ow_cpu cpu;
    ow_cpu_pretend(NULL);
    require(ow_cpu_get(&cpu, "fuzz") == OPW_OK, "OPWRIGHT_MAX_ISA names a tier");
    int tiers = 0;
    while (ow_tiers[tiers].name)
        tiers++;
    const ow_isa isa = ow_tiers[choose(from, tiers)].isa;
    if (ow_cpu_has(&cpu, isa))
        cpu.features = isa;
    cpu.l1_bytes = 8 << 10 << choose(from, 4);
    cpu.l2_bytes = 32 << 10 << choose(from, 8);
    cpu.uarch = (ow_uarch)choose(from, OW_UARCH_COUNT);
    ow_cpu_pretend(&cpu);
    ow_cycles_per_thread = 1;
}

static void in_turn(void *pool, int count, void (*body)(void *, int), void *context) {
    (void)pool;
    for (int i = 0; i < count; i++)
        body(context, i);
}

static char *allocate(size_t bytes) {
    return bytes <= MOST_BYTES ? malloc(bytes + !bytes) : NULL;
}

static void release(char *memory, size_t bytes) {
    (void)bytes;
    free(memory);
}

/* As frameworks do. */
static void drop_empty_data(instance *made) {
    for (buffer *it = made->tensor; it < made->tensor + OW_MAX_TENSORS; it++)
        if (it->bytes == 0) {
            free(it->tensor.data);
            it->tensor.data = NULL;
        }
}

static bool is_small(const opw_plan *plan) {
    const ow_call *call = &plan->call;
    for (int i = 0; i < ow_tensor_count(call->op); i++)
        if (ow_call_tensor(call, i) && call->tensor[i].numel > MOST_ELEMENTS)
            return false;
    return opw_plan_workspace_size(plan) <= MOST_WORKSPACE &&
           (!call->op->operations || call->op->operations(call) <= MOST_OPERATIONS);
}

static void require_unchanged(const instance *made, char *const *before, bool was_refused) {
    const ow_op *op = made->args.op;
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const buffer *it = &made->tensor[i];
        const bool is_written = ow_param_is(&op->params[i], OPW_PARAM_OUTPUT | OPW_PARAM_IN_PLACE);
        if (it->bytes && (was_refused || !is_written))
            require(memcmp(before[i], it->tensor.data, it->bytes) == 0,
                    "only the outputs of an accepted call change");
    }
}

static void run(const instance *made, choices *from) {
    const ow_op *op = made->args.op;
    opw_arg list[OW_MAX_ARGS];
    const size_t count = args_as_list(list, &made->args);
    opw_plan *plan;
    if (opw_call_plan(op->info.name, list, count, &plan) != OPW_OK)
        return;
    char *before[OW_MAX_TENSORS] = {NULL};
    for (int i = 0; i < ow_tensor_count(op); i++) {
        const buffer *it = &made->tensor[i];
        if (it->bytes)
            before[i] = memcpy(malloc(it->bytes), it->tensor.data, it->bytes);
    }
    if (is_small(plan)) {
        opw_exec exec = opw_exec_defaults();
        exec.parallel_for = in_turn;
        exec.workspace_size = opw_plan_workspace_size(plan);
        exec.workspace = malloc(exec.workspace_size + !exec.workspace_size);
        const opw_status status = choose(from, 8) == 7
                                      ? opw_call_reference(op->info.name, list, count)
                                      : opw_call_run(plan, list, count, &exec);
        require_unchanged(made, before, status != OPW_OK);
        free(exec.workspace);
    }
    for (int i = 0; i < ow_tensor_count(op); i++)
        free(before[i]);
    opw_plan_destroy(plan);
}

/* Whether the problem may be worth giving data. */
static bool plan_without_data(const problem *chosen, choices *from) {
    const ow_op *op = chosen->args.op;
    opw_tensor tensors[OW_MAX_TENSORS];
    opw_arg list[OW_MAX_ARGS];
    const ow_args args = problem_describe(chosen, tensors);
    const size_t count = args_as_list(list, &args);
    if (choose(from, 16) == 15) {
        opw_arg *wrong = &list[choose(from, (int)count)];
        wrong->name = choose(from, 2) ? list[choose(from, (int)count)].name : NULL;
    }
    opw_plan *plan;
    if (opw_call_plan(op->info.name, list, count, &plan) != OPW_OK) {
        require(strstr(opw_last_error(), op->info.name), "an error names the op");
        return op->params[0].packed_only && strstr(opw_last_error(), "NULL");
    }
    char tiling[16];
    opw_plan_tiling(plan, tiling, sizeof tiling);
    require(opw_plan_workspace_size(plan) <= INT64_MAX, "a workspace has a size");
    const bool can_run = is_small(plan);
    opw_plan_destroy(plan);
    return can_run;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int THREADS[] = {1, 2, 3, 7, 64, 256};
    choices from = {data, data + size};
    problem chosen;
    choose_cpu(&from);
    const int threads = CHOOSE_FROM(&from, THREADS);
    choose_problem(&chosen, &from);
    chosen.args.threads = threads;
    if (!plan_without_data(&chosen, &from))
        return 0;
    const recipe how = {1, allocate, release, recipe_default(0).fill};
    instance made;
    if (instance_create(&made, &chosen, &how, false) == OPW_OK) {
        drop_empty_data(&made);
        mutate_values(&made, &from);
        run(&made, &from);
    }
    instance_destroy(&made);
    return 0;
}
