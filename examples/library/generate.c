/* Streams text from a language model, with no Python. The whole loop, sampling included, is in the library.
 *
 *   tokens=$(python prepare.py "The sky is blue because" FOLDER)
 *   cc generate.c -I. -L. -lgenerate -Wl,-rpath,'$ORIGIN' -o generate
 *   ./generate vocabulary.bin 128 0.7 $tokens
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libgenerate.h"

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static DLTensor tensor(void *data, uint8_t code, int ndim, int64_t *shape) {
    DLTensor x = {.data = data, .device = {kDLCPU, 0}, .ndim = ndim, .dtype = {code, 64, 1}, .shape = shape};
    return x;
}

/* The texts of the tokens, one after another, each ended by a zero. */
static char *read_vocabulary(const char *path, long *size) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END) || (*size = ftell(file)) < 0) fail("cannot open the vocabulary");
    rewind(file);
    char *texts = calloc(*size + 1, 1);
    if (!texts || fread(texts, 1, *size, file) != (size_t)*size) fail("cannot read the vocabulary");
    fclose(file);
    return texts;
}

static const char *text_of(int64_t token, const char *texts, long size) {
    const char *text = texts;
    for (; token > 0 && text < texts + size; token--) text += strlen(text) + 1;
    return text < texts + size ? text : "";
}

int main(int argc, char **argv) {
    if (argc < 5) fail("usage: generate VOCABULARY COUNT TEMPERATURE TOKEN...");
    long size;
    char *texts = read_vocabulary(argv[1], &size);
    int64_t count = atoll(argv[2]), top_k = 40, seed = 0, shape[] = {1, argc - 4};
    double temperature = atof(argv[3]);
    int64_t *prompt = malloc(shape[1] * sizeof *prompt);
    if (!prompt) fail("out of memory");
    for (int i = 0; i < shape[1]; i++) prompt[i] = atoll(argv[4 + i]);

    pir_model *model;
    pir_runner *runner;
    if (pir_open(NULL, &model) != PIR_OK || pir_runner_new(model, &runner) != PIR_OK) fail(pir_error(NULL));

    DLTensor token, inputs[] = {
        tensor(prompt, kDLInt, 2, shape),
        tensor(&count, kDLInt, 0, NULL),
        tensor(&temperature, kDLFloat, 0, NULL),
        tensor(&top_k, kDLInt, 0, NULL),
        tensor(&seed, kDLInt, 0, NULL),
    };
    int status = pir_start(runner, inputs, PIR_INPUT_COUNT);
    while (status == PIR_OK && (status = pir_next(runner, &token, 1)) == PIR_OK) {
        fputs(text_of(*(int64_t *)token.data, texts, size), stdout);
        fflush(stdout);
    }
    if (status != PIR_DONE) fail(pir_error(runner));
    putchar('\n');

    pir_runner_free(runner);
    pir_close(model);
    free(prompt);
    free(texts);
    return 0;
}
