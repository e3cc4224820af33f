/* Runs one runner on a small stack, and then on a large one. */
#include <pthread.h>
#include <stdio.h>

#include "libmodel.h"

static void *run(void *runner) {
    float x[] = {1, 2};
    int64_t shape[] = {2};
    DLTensor input = {.data = x, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLFloat, 32, 1}, .shape = shape}, output;
    int status = pir_run(runner, &input, 1, &output, 1);
    printf("%d: %s\n", status, pir_error(runner));
    return NULL;
}

int main(void) {
    pir_model *model;
    pir_runner *runner;
    pthread_attr_t attributes;
    pthread_t thread;
    if (pir_open(NULL, &model) || pir_runner_new(model, &runner) || pthread_attr_init(&attributes)) return 1;
    if (pthread_attr_setstacksize(&attributes, 36 << 10) || pthread_create(&thread, &attributes, run, runner))
        puts("no such thread");
    else
        pthread_join(thread, NULL);
    run(runner);
    pir_runner_free(runner);
    pir_close(model);
}
