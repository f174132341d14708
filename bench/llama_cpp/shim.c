/* The calls of llama.h that take structs, in a form that ctypes can call. */
#include <stdio.h>

#include <llama.h>

struct llama_context *shim_open(const char *path, int threads, bool flash_attention, int sequences,
                                int capacity);
int shim_feed(struct llama_context *context, const llama_token *tokens, int sequences, int count,
              llama_pos start, int outputs);
int shim_quantize(const char *from, const char *to, enum llama_ftype type);

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR)
        fputs(text, stderr);
}

/* Room for `capacity` tokens in each sequence. It is kept until the process ends. */
struct llama_context *shim_open(const char *path, int threads, bool flash_attention, int sequences,
                                int capacity) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model)
        return NULL;
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = (uint32_t)(sequences * capacity);
    params.n_seq_max = (uint32_t)sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type =
        flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    return llama_init_from_model(model, params);
}

/* Puts tokens [sequences, count] at positions from `start`, with logits for each sequence's last
 * `outputs`. Returns 0 on success. */
int shim_feed(struct llama_context *context, const llama_token *tokens, int sequences, int count,
              llama_pos start, int outputs) {
    static struct llama_batch_ext *batch; /* a process has one context */
    if (!batch)
        batch = llama_batch_ext_init(context);
    llama_batch_ext_clear(batch);
    for (llama_seq_id sequence = 0; sequence < sequences; sequence++)
        for (int i = 0; i < count; i++) {
            const llama_pos position = start + i;
            const int entry = llama_batch_ext_add_token(batch, sequence, *tokens++);
            if (entry < 0 || !llama_batch_ext_set_pos(batch, entry, &position) ||
                !llama_batch_ext_set_output_logits(batch, entry, i >= count - outputs))
                return -1;
        }
    return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
}

int shim_quantize(const char *from, const char *to, enum llama_ftype type) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = type;
    return (int)llama_model_quantize(from, to, &params);
}
