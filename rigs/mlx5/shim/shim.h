/* The library that is preloaded into every process on the rig. */
#pragma once

#include <dlfcn.h>
#include <signal.h>
#include <stddef.h>
#include <ucontext.h>

#include "../protocol.h"

#ifndef __x86_64__
#error "the rig decodes and single-steps x86-64 instructions"
#endif

#define EXPORT __attribute__((visibility("default")))
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* The C library's own version of a function that the shim replaces. */
#define REAL(name)                                      \
    ({                                                  \
        static __typeof__(name) *real;                  \
        real ? real : (real = dlsym(RTLD_NEXT, #name)); \
    })

/* device.c */
int device_open(const char *root, int index);
int device_ask(int fd, struct request *request, struct reply *reply);
void device_report_fence(void);

/* uar.c */
void uar_add(void *page, int fd, const struct reply *mapped);
void uar_forget(int fd);
bool uar_store(void *address, ucontext_t *thread);

/* decode.c */
struct store {
    size_t instruction_bytes, size;
    uint8_t bytes[64];
};
void decode_prepare(void);
bool decode_store(const ucontext_t *thread, struct store *store);
bool is_store_fence(const uint8_t *code);

/* order.c */
void order_note(char letter);
void order_open_pages(void);
void order_before(const uint8_t *code);
bool order_access(const void *address, const ucontext_t *thread);

/* signals.c */
void signals_install(void);

/* step.c */
bool step_is_counting(void);
void step_saw_doorbell(void);
bool step_observe(ucontext_t *thread);
