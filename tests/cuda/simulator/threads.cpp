// Runs a kernel's blocks one after another, and a block's threads as fibers that switch at each barrier.
// Both go backwards, so that a kernel which counts on their order gives itself away.

#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include "device.h"

enum Fault { NONE, MISALIGNED, DIVERGED };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

Index threadIdx, blockIdx;
// Fibers switch by jumps, since swapcontext makes a system call each time.
static jmp_buf scheduler, starts[MOST_THREADS], pauses[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static long long offered[MOST_THREADS];
static void (*kernel)(const void*);
static const void* arguments;
static int fibers, finished, fault;
static bool in_fiber;

static void switch_between(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

extern "C" void __syncthreads() {
    if (in_fiber) switch_between(pauses[threadIdx.x], scheduler);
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

// This never returns, so each later block can enter it again at `starts`.
static void fiber() {
    if (_setjmp(starts[fibers])) run_thread();
    _longjmp(scheduler, 1);
}

static void add_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[fibers], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
    fibers++;
}

static void run_block(int threads) {
    while (fibers < threads) add_fiber();
    finished = 0;
    for (jmp_buf* places = starts; !finished; places = pauses)
        for (threadIdx.x = threads; threadIdx.x--;) switch_between(scheduler, places[threadIdx.x]);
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
