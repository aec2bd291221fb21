/* Counts a thread's instructions with the trap flag. Signal handlers run with that flag clear, so the
 * rig's own work at a doorbell is not counted. */
#include "../mlx5rig.h"
#include "shim.h"

enum { TRAP_FLAG = 0x100 };

static THREAD_LOCAL struct step {
    bool is_on, is_paused;
    greg_t function, entry_stack, previous;
    void **trace;
    size_t room;
    struct mlx5rig_counts counts;
} step;

bool step_is_counting(void)
{
    return step.is_on && step.entry_stack && !step.is_paused;
}

void step_saw_doorbell(void)
{
    if (step_is_counting() && !step.counts.to_doorbell)
        step.counts.to_doorbell = step.counts.instructions;
}

static void note(const uint8_t *code)
{
    if (step.counts.instructions < step.room)
        step.trace[step.counts.instructions] = (void *)code;
    step.counts.instructions++;
    if (code[0] == 0x0f && code[1] == 0x05) {
        note(code + 2); /* no trap comes between a system call and the next instruction */
    } else if (is_store_fence(code)) {
        step.counts.fences++;
        device_report_fence();
    }
}

static void start_stepping(void)
{
    __asm__ volatile("" ::: "memory");
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | TRAP_FLAG);
    __asm__ volatile("" ::: "memory");
}

/* The trap at its first instruction stops the stepping. */
__attribute__((noipa)) static void run_uncounted(void (*function)(void *), void *argument)
{
    function(argument);
    if (step.is_paused) {
        step.is_paused = false;
        start_stepping();
    }
}

EXPORT void mlx5rig_uncounted(void (*function)(void *), void *argument)
{
    run_uncounted(function, argument);
}

/* Called before each instruction. False if this thread is not being stepped. */
bool step_observe(ucontext_t *thread)
{
    greg_t *registers = thread->uc_mcontext.gregs;
    if (!step.is_on || step.is_paused)
        return false;
    if (!step.entry_stack && registers[REG_RIP] == step.function)
        step.entry_stack = registers[REG_RSP];
    if (!step.entry_stack || registers[REG_RIP] == step.previous)
        return true;
    step.previous = registers[REG_RIP];
    if (registers[REG_RIP] == (greg_t)run_uncounted) {
        registers[REG_EFL] &= ~TRAP_FLAG;
        step.is_paused = true;
    } else if (registers[REG_RSP] <= step.entry_stack) {
        note((const uint8_t *)registers[REG_RIP]);
        order_before((const uint8_t *)registers[REG_RIP]);
    } else {
        registers[REG_EFL] &= ~TRAP_FLAG;
        step.is_on = false;
    }
    return true;
}

EXPORT struct mlx5rig_counts mlx5rig_count(void (*function)(void *), void *argument, void **trace,
                                           size_t room)
{
    signals_install();
    step = (struct step){.is_on = true, .function = (greg_t)function, .trace = trace, .room = room};
    start_stepping();
    function(argument);
    __asm__ volatile("" ::: "memory");
    return step.counts;
}
