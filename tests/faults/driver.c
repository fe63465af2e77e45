/* Stands in for CUDA's driver, with its one rule: a fork cannot use what its parent has started. */
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALISED = 3 };

static pid_t starter;

int cuInit(unsigned flags) {
    if (!starter) starter = getpid();
    return starter == getpid() ? SUCCESS : NOT_INITIALISED;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return starter == getpid() ? SUCCESS : NOT_INITIALISED;
}
