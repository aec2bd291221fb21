/* Keeps SIGSEGV and SIGTRAP for the rig, and hands on to the program those that are not the rig's. */
#include <errno.h>
#include <pthread.h>

#include "shim.h"

static bool installed;
static struct sigaction programs_segv, programs_trap;

static struct sigaction *programs_action(int number)
{
    if (!installed)
        return NULL;
    return number == SIGSEGV ? &programs_segv : number == SIGTRAP ? &programs_trap : NULL;
}

static void hand_on(int number, siginfo_t *info, void *thread)
{
    const struct sigaction *action = programs_action(number);
    if (action->sa_handler == SIG_DFL || action->sa_handler == SIG_IGN) {
        REAL(sigaction)(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
    } else if (action->sa_flags & SA_SIGINFO) {
        action->sa_sigaction(number, info, thread);
    } else {
        action->sa_handler(number);
    }
}

static void on_signal(int number, siginfo_t *info, void *thread)
{
    int saved = errno;
    bool is_refused_access = number == SIGSEGV && info->si_code == SEGV_ACCERR;
    order_open_pages();
    if (is_refused_access && uar_store(info->si_addr, thread)) {
        order_note('D');
        step_observe(thread);
    } else if (is_refused_access ? !order_access(info->si_addr, thread)
                                 : number != SIGTRAP || !step_observe(thread)) {
        hand_on(number, info, thread);
    }
    errno = saved;
}

void signals_install(void)
{
    if (installed)
        return;
    struct sigaction ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigfillset(&ours.sa_mask);
    decode_prepare();
    REAL(sigaction)(SIGSEGV, &ours, &programs_segv);
    REAL(sigaction)(SIGTRAP, &ours, &programs_trap);
    installed = true;
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *before)
{
    struct sigaction *kept = programs_action(number);
    if (!kept)
        return REAL(sigaction)(number, action, before);
    struct sigaction old = *kept;
    if (action)
        *kept = *action;
    if (before)
        *before = old;
    return 0;
}

EXPORT sighandler_t signal(int number, sighandler_t handler)
{
    struct sigaction before;
    if (!programs_action(number))
        return REAL(signal)(number, handler);
    sigaction(number, &(struct sigaction){.sa_handler = handler}, &before);
    return before.sa_handler;
}

/* A thread that blocked the two signals would die at its first doorbell. */
static const sigset_t *without_ours(int how, const sigset_t *set, sigset_t *copy)
{
    if (!set || how == SIG_UNBLOCK)
        return set;
    *copy = *set;
    sigdelset(copy, SIGSEGV);
    sigdelset(copy, SIGTRAP);
    return copy;
}

EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *before)
{
    sigset_t copy;
    return REAL(pthread_sigmask)(how, without_ours(how, set, &copy), before);
}

EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *before)
{
    sigset_t copy;
    return REAL(sigprocmask)(how, without_ours(how, set, &copy), before);
}
