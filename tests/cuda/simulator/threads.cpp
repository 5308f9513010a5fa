// Runs a kernel's blocks one after another, and a block's threads as fibers that switch at each barrier.
// Both go backwards, so that a kernel which counts on their order gives itself away.

#include <ucontext.h>

#include "device.h"

enum Fault { NONE, MISALIGNED, DIVERGED };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

Index threadIdx, blockIdx;
static ucontext_t scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static long long offered[MOST_THREADS];
static void (*kernel)(const void*);
static const void* arguments;
static int finished, fault;
static bool in_fiber;

extern "C" void __syncthreads() {
    if (in_fiber) swapcontext(&fibers[threadIdx.x], &scheduler);
    else fault = DIVERGED;
}

extern "C" void exchange(void* value, int bytes, int distance) {
    memcpy(&offered[threadIdx.x], value, bytes);
    __syncthreads();
    memcpy(value, &offered[threadIdx.x ^ distance], bytes);
    __syncthreads();
}

extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { fault = MISALIGNED; }

static void run_thread() { kernel(arguments); finished++; }

static void run_block(int threads) {
    for (int thread = 0; thread < threads; thread++) {
        getcontext(&fibers[thread]);
        fibers[thread].uc_stack = {stacks[thread], 0, STACK_BYTES};
        fibers[thread].uc_link = &scheduler;
        makecontext(&fibers[thread], run_thread, 0);
    }
    for (finished = 0; !finished;)
        for (threadIdx.x = threads; threadIdx.x--;) swapcontext(&scheduler, &fibers[threadIdx.x]);
    if (finished != threads) fault = DIVERGED;
}

extern "C" int launch(void (*function)(const void*), const void* words, int blocks, int threads, bool meets) {
    kernel = function, arguments = words, in_fiber = meets, fault = NONE;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        if (meets) run_block(threads);
        else for (threadIdx.x = threads; threadIdx.x--;) run_thread();
    }
    return fault;
}
