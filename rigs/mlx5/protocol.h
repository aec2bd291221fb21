/* What the shim, inside each process, asks of the adapter process. Each request gets one reply. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Names the folder that stands in for /sys/class/infiniband* and /dev/infiniband. */
#define ROOT_VARIABLE "MLX5_RIG_ROOT"
#define SOCKET_PATH "%s/adapter%d" /* that folder, and a device's index */

enum {
    DEVICES = 15, /* the models, of which a run plugs in some */
    UVERBS_MAJOR = 231,
    UVERBS_FIRST_MINOR = 192,
    UAR_BYTES = 4096,
    BLUEFLAME_START = 0x800,
    BLUEFLAME_HALF = 256,
    BLUEFLAME_REGISTER = 2 * BLUEFLAME_HALF,
};

enum request_kind {
    REQUEST_IOCTL,    /* value: the address of the ioctl's header */
    REQUEST_MAP,      /* value: the offset given to mmap */
    REQUEST_DOORBELL, /* value: the 8 bytes that were stored */
    REQUEST_ARM,      /* value: the 8 bytes that were stored */
    REQUEST_FENCE,    /* a thread that is being counted has reached a store fence */
    REQUEST_FAULT,    /* text: a rule that the process broke */
};

struct request {
    enum request_kind kind;
    int pipe;     /* the read end of a new pipe if the last reply wanted one, else -1 */
    uint32_t uar; /* the page that was stored to */
    bool counted; /* the thread's fences are being reported */
    uint64_t value;
    char text[200];
};

struct reply {
    int error;
    bool wants_pipe;     /* repeat the ioctl with a pipe, which becomes its event descriptor */
    bool blueflame;      /* the page that was mapped takes BlueFlame copies */
    bool first_doorbell; /* of this queue pair since it was created or reset */
    uint32_t uar;
    uint32_t wqe_bytes;
    uint8_t wqe[BLUEFLAME_HALF]; /* the start of the WQE that the doorbell named */
};
