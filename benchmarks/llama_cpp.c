// What llama_cpp.py calls. llama.cpp passes structures by value, and changes them from release to release.

#include <stddef.h>

#include "ggml-cpu.h"
#include "llama.h"

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

__attribute__((constructor)) static void start(void) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
}

// As llama-quantize does it, without an importance matrix.
int peer_quantize(const char *source, const char *destination, int type) {
    llama_model_quantize_params options = llama_model_quantize_default_params();
    options.ftype = type;
    return llama_model_quantize(source, destination, &options);
}

// With the defaults and the thread pool of llama-bench.
struct llama_context *peer_open(const char *path, int length, int threads) {
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) return NULL;
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = length;
    options.n_threads = options.n_threads_batch = threads;
    struct llama_context *context = llama_init_from_model(model, options);
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    if (context) llama_attach_threadpool(context, ggml_threadpool_new(&pool), NULL);
    return context;
}

void peer_close(struct llama_context *context) {
    struct llama_model *model = (struct llama_model *)llama_get_model(context);
    llama_free(context);
    llama_model_free(model);
}

// Keep the first `start` tokens of the KV cache, and add `count`. Gives the logits of the last `wanted`.
float *peer_extend(struct llama_context *context, const int *tokens, int start, int count, int wanted) {
    llama_memory_seq_rm(llama_get_memory(context), 0, start, -1);
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = start + i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = i >= count - wanted;
    }
    int status = llama_decode(context, batch);
    llama_batch_free(batch);
    return status ? NULL : llama_get_logits(context);
}
