/* Usage: soak LAYERS.so GROWING.so ROUNDS
 *
 * Each round loads both libraries, uses them with one allocation after another failing, forks, and unloads them.
 * Nothing may be left: no memory, no thread, no file and no mapping. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libmodel.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define CALL(library, name) ((__typeof__(&name))dlsym(library, #name))

static long asked, first_to_fail, failing, outstanding, failures;

static void *allocate(size_t size) {
    long number = asked++;
    if (number >= first_to_fail && number < first_to_fail + failing) return NULL;
    outstanding++;
    return memset(malloc(size), 0xA5, size);
}

static void give_back(void *memory) {
    outstanding--;
    free(memory);
}

static float x[300 * 128], expected[300 * 128];
static int has_expected;

static int is_ok(void *library, pir_runner *runner, int status) {
    size_t live = 1;
    if (status <= PIR_DONE) return 1;
    CALL(library, pir_memory)(runner, &live, NULL);
    CHECK(status == PIR_MEMORY_ERROR && live == 0 && strstr(CALL(library, pir_error)(runner), "out of memory"));
    failures++;
    return 0;
}

static void run_layers(void *library, pir_runner *runner) {
    for (int64_t rows = 300; rows > 0; rows -= 140) {
        int64_t shape[] = {rows, 128};
        DLTensor y = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
        if (!is_ok(library, runner, CALL(library, pir_run)(runner, &y, 1, &y, 1))) continue;
        if (!is_ok(library, runner, CALL(library, pir_run)(runner, &y, 1, &y, 1))) continue;
        if (!has_expected++) memcpy(expected, y.data, sizeof expected);
        CHECK(y.shape[0] == rows && !memcmp(y.data, expected, rows * 128 * sizeof(float)));
        if (rows < 200) CALL(library, pir_shrink)(runner);
    }
}

static void run_streams(void *library, pir_runner *runner) {
    int64_t total = 0, length = 500, stride = 2;
    for (int64_t count = 1; count < 7; count++) {
        DLTensor item[2], before, inputs[] = {{x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &length, &stride, 0},
                                              {&count, {kDLCPU, 0}, 0, {kDLInt, 64, 1}, NULL, NULL, 0}};
        int status = CALL(library, pir_start)(runner, inputs, 2);
        for (int taken = 0; status == PIR_OK && !(count % 3 == 0 && taken == 2); taken++) {
            status = CALL(library, pir_next)(runner, item, 2);
            if (status == PIR_OK) CHECK(((float *)item[1].data)[length * (taken + 2) - 1] == x[998]);
        }
        if (!is_ok(library, runner, status) || status != PIR_DONE) continue;
        CHECK(CALL(library, pir_results)(runner, &before, 1) == PIR_OK && *(int64_t *)before.data == total);
        total += count;
    }
}

static void in_a_child(void (*work)(void *, pir_runner *), void *library, pir_model *model, pir_runner *runner) {
    int status;
    pid_t child = fork();
    if (!child) {
        alarm(60);
        if (work) work(library, runner), CALL(library, pir_runner_free)(runner), CALL(library, pir_close)(model);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void use(void *library, void (*work)(void *, pir_runner *)) {
    pir_options options = {.size = sizeof options, .threads = 3, .check_leaks = 1, .allocate = allocate, .free = give_back};
    pir_model *model;
    pir_runner *runner = NULL;
    if (is_ok(library, NULL, CALL(library, pir_open)(&options, &model)) &&
        is_ok(library, NULL, CALL(library, pir_runner_new)(model, &runner))) {
        work(library, runner);
        if (!failing && work == run_layers) in_a_child(work, library, model, runner);
    }
    CALL(library, pir_runner_free)(runner);
    CALL(library, pir_close)(model);
    CHECK(outstanding == 0);
}

static int entries(const char *path) {
    int count = -2;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static int is_mapped(const char *name) {
    char line[1024];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) found |= strstr(line, name) != NULL;
    fclose(maps);
    return found;
}

int main(int count, char **arguments) {
    CHECK(count == 4);
    int files = entries("/proc/self/fd");
    for (int i = 0; i < 300 * 128; i++) x[i] = (float)(i % 11) / 8;
    for (int round = 0; round < atoi(arguments[3]); round++) {
        void *layers = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL), *growing = dlopen(arguments[2], RTLD_NOW | RTLD_GLOBAL);
        CHECK(layers && growing);
        failing = round % 4 == 3 ? 1000 : round % 4; /* the pool asks twice before it gives up */
        first_to_fail = 0;
        do {
            asked = 0;
            use(layers, run_layers);
            use(growing, run_streams);
        } while (failing && first_to_fail++ < asked);
        CHECK(!dlclose(layers) && !dlclose(growing));
        in_a_child(NULL, NULL, NULL, NULL);
        for (int tries = 0; entries("/proc/self/task") > 1; tries++) CHECK(tries < 1000), usleep(1000);
        CHECK(entries("/proc/self/fd") == files && !is_mapped("libmodel"));
    }
    printf("%ld\n", failures);
    return 0;
}
