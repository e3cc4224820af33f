/* Calls the libraries of `layers` and `growing` by their prefixes, and prints what they give. It is C99, and C++. */
#include <stdio.h>
#include <string.h>

#include "libgrow.h"
#include "libnet.h"

static DLTensor tensor(void *data, int code, int bits, int ndim, int64_t *shape) {
    DLTensor x;
    memset(&x, 0, sizeof x);
    x.data = data, x.ndim = ndim, x.shape = shape, x.device.device_type = kDLCPU;
    x.dtype.code = (uint8_t)code, x.dtype.bits = (uint8_t)bits, x.dtype.lanes = 1;
    return x;
}

int main(void) {
    static float x[300 * 128];
    int64_t shape[] = {300, 128}, count = 3;
    net_options options;
    net_model *net;
    net_runner *layers;
    grow_model *grow;
    grow_runner *stream;
    DLTensor inputs[2], output, item[GROW_ITEM_COUNT];

    for (int i = 0; i < 300 * 128; i++) x[i] = (float)(i % 7);
    memset(&options, 0, sizeof options);
    options.size = sizeof options, options.threads = 3;
    if (net_open(&options, &net) || net_runner_new(net, &layers)) return printf("%s\n", net_error(NULL)), 0;
    if (grow_open(NULL, &grow) || grow_runner_new(grow, &stream)) return printf("%s\n", grow_error(NULL)), 0;

    inputs[0] = tensor(x, kDLFloat, 32, 2, shape);
    if (net_run(layers, inputs, NET_INPUT_COUNT, &output, NET_OUTPUT_COUNT) != NET_OK) return 1;
    inputs[0] = tensor((float *)output.data + 299 * 128, kDLFloat, 32, 1, shape + 1);
    inputs[1] = tensor(&count, kDLInt, 64, 0, NULL);
    if (grow_start(stream, inputs, 2) != GROW_OK) return 1;
    while (grow_next(stream, item, 2) == GROW_OK)
        printf("%d %.3f\n", (int)item[1].shape[0], ((float *)item[1].data)[item[1].shape[0] - 1]);
    if (net_run(layers, inputs, 1, &output, 1) != NET_INPUT_ERROR) return 1;
    printf("%s\n", net_error(layers));

    net_runner_free(layers), net_close(net);
    grow_close(grow), grow_runner_free(stream);
    return 0;
}
