/* Runs the example on a stack of 16 KiB, with inaccessible memory below it. */
#define main hello
#include "../../examples/hello.c"
#undef main

#include <sys/mman.h>
#include <ucontext.h>

enum { GUARD = 1 << 20, STACK = 16 << 10 };

static int outcome;

static void run(void)
{
    outcome = hello();
}

int main(void)
{
    static ucontext_t caller, small;
    char *low = mmap(NULL, GUARD + STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (low == MAP_FAILED || mprotect(low + GUARD, STACK, PROT_READ | PROT_WRITE) || getcontext(&small))
        return 1;
    small.uc_stack = (stack_t){.ss_sp = low + GUARD, .ss_size = STACK};
    small.uc_link = &caller;
    makecontext(&small, run, 0);
    return swapcontext(&caller, &small) || outcome;
}
