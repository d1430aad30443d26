// Runs a kernel's threads as coroutines. Each runs until it must wait, which is the least forgiving order for a
// kernel that lacks a barrier.

#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

struct Index {
    unsigned x, y, z;
};
Index threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr int THREADS = 1024, STACK = 1 << 17;
struct Barrier {
    unsigned members, arrived, generation;
};
struct Thread {
    void* resume[5];
    bool created, done;
    Barrier* barrier;
    unsigned generation, turn, votes;
};

Thread threads[THREADS];
Barrier block, warps[THREADS / 32];
unsigned mailboxes[2][THREADS][8], ballots[3];
void* scheduler[5];
void (*kernel)(const void*);
const void* arguments;

[[gnu::noinline]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void give_way() {
    if (!__builtin_setjmp(threads[threadIdx.x].resume)) jump(scheduler);
}

void open_if_full(Barrier& barrier) {
    if (barrier.arrived == barrier.members) barrier.arrived = 0, barrier.generation++;
}

void serve() {
    for (;; give_way()) {
        kernel(arguments);
        threads[threadIdx.x].done = true;
        block.members--, open_if_full(block);
        warps[threadIdx.x / 32].members--, open_if_full(warps[threadIdx.x / 32]);
    }
}

[[gnu::noinline]] void resume(Thread& thread) {
    if (__builtin_setjmp(scheduler)) return;
    if (thread.created) jump(thread.resume);
    ucontext_t* context = (ucontext_t*)calloc(1, sizeof(ucontext_t));
    getcontext(context);
    context->uc_stack.ss_sp = malloc(STACK), context->uc_stack.ss_size = STACK, thread.created = true;
    makecontext(context, serve, 0);
    setcontext(context);
}

void run_block() {
    block = {blockDim.x}, ballots[0] = 0;
    for (unsigned t = 0; t < blockDim.x; t++)
        warps[t / 32] = {32}, threads[t].done = false, threads[t].barrier = 0, threads[t].turn = threads[t].votes = 0;
    while (block.members) {
        bool moved = false;
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
            Thread& thread = threads[threadIdx.x];
            if (!thread.done && (!thread.barrier || thread.barrier->generation != thread.generation))
                resume(thread), moved = true;
        }
        if (!moved) fputs("deadlock: threads wait at different barriers\n", stderr), abort();
    }
}
}  // namespace

extern "C" void synchronize(bool whole_block) {
    Thread& thread = threads[threadIdx.x];
    Barrier& barrier = whole_block ? block : warps[threadIdx.x / 32];
    thread.barrier = &barrier, thread.generation = barrier.generation;
    barrier.arrived++, open_if_full(barrier);
    give_way();
}

// Each lane gives up to eight words, and gets those of its whole warp.
extern "C" const unsigned (*gather(const unsigned* mine, int words))[8] {
    auto* mailbox = mailboxes[threads[threadIdx.x].turn++ % 2];
    for (int i = 0; i < words; i++) mailbox[threadIdx.x][i] = mine[i];
    if (warps[threadIdx.x / 32].members < 32) fputs("a lane has left its warp\n", stderr), abort();
    synchronize(false);
    return mailbox + threadIdx.x / 32 * 32;
}

extern "C" int count_votes(bool vote) {
    const unsigned round = threads[threadIdx.x].votes++;
    ballots[round % 3] += vote, ballots[(round + 1) % 3] = 0;
    synchronize(true);
    return ballots[round % 3];
}

extern "C" void launch(void (*entry)(const void*), const void* packed, unsigned x, unsigned y, unsigned z,
                       unsigned count) {
    kernel = entry, arguments = packed, gridDim = {x, y, z}, blockDim = {count, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block();
}
