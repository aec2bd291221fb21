/* The table of verbs objects. Handles are given out in rotation, so a stale one stays invalid for long. */
#include <sys/resource.h>
#include <unistd.h>

#include "adapter.h"

struct object_list objects[KINDS];
static struct object *table[MOST_OBJECTS];

void *object_new(struct context *context, enum kind kind, size_t size)
{
    enum { FIRST = 16 }; /* keeps keys clear of MLX5_INVALID_LKEY */
    static uint32_t handle = FIRST;
    for (unsigned tried = 0; table[handle] || !tried; tried++) {
        if (tried == MOST_OBJECTS)
            return NULL;
        handle = handle + 1 < MOST_OBJECTS ? handle + 1 : FIRST;
    }
    struct object *object = calloc(1, size);
    if (!object)
        return NULL;
    object->kind = kind, object->handle = handle, object->context = context;
    controls->live_objects += kind <= PD;
    LIST_INSERT_HEAD(&objects[kind], object, link);
    return table[handle] = object;
}

static uint64_t pinned_by(pid_t pid)
{
    uint64_t sum = 0;
    const struct object *object;
    for (enum kind kind = 0; kind <= MR; kind++)
        LIST_FOREACH(object, &objects[kind], link)
            sum += object->context->pid == pid ? object->pinned : 0;
    return sum;
}

/* A new object that pins the pages of this range, or NULL. */
void *object_pinning(struct context *context, enum kind kind, size_t size, uint64_t start, uint64_t length)
{
    enum { PAGE = 4096 };
    struct rlimit limit;
    uint64_t pinned = (start % PAGE + length + PAGE - 1) / PAGE * PAGE;
    if (controls->enforce_memlock && !prlimit(context->pid, RLIMIT_MEMLOCK, NULL, &limit) &&
        pinned_by(context->pid) + pinned > limit.rlim_cur)
        return NULL;
    struct object *object = object_new(context, kind, size);
    if (object)
        controls->pinned += object->pinned = pinned;
    return object;
}

void *object_find(enum kind kind, uint32_t handle)
{
    return handle < MOST_OBJECTS && table[handle] && table[handle]->kind == kind ? table[handle] : NULL;
}

void *object_of(const struct context *context, enum kind kind, uint32_t handle)
{
    struct object *object = object_find(kind, handle);
    return object && object->context == context ? object : NULL;
}

static void let_go(void *used)
{
    if (used)
        ((struct object *)used)->users--;
}

int object_destroy(void *any)
{
    struct object *object = any;
    struct qp *qp = any;
    if (!object || object->users)
        return object ? EBUSY : EINVAL;
    switch (object->kind) {
    case QP:
        let_go(qp->pd), let_go(qp->send_cq), let_go(qp->receive_cq), let_go(qp->srq);
        free(qp->sq.as_rung), free(qp->sq.rung_at);
        break;
    case SRQ:
        let_go(((struct srq *)any)->pd);
        break;
    case CQ:
        let_go(((struct cq *)any)->channel);
        break;
    case WINDOW:
        let_go(((struct window *)any)->pd);
        break;
    case MR:
        let_go(((struct mr *)any)->pd);
        break;
    case CHANNEL:
        close(((struct channel *)any)->pipe);
        break;
    default:
        break;
    }
    controls->pinned -= object->pinned;
    table[object->handle] = NULL;
    LIST_REMOVE(object, link);
    free(object);
    return 0;
}

/* Destroys an object because its process asks. */
int object_withdraw(void *object)
{
    int error = object_destroy(object);
    controls->live_objects -= !error;
    return error ?: controls->was_reset ? EIO : 0;
}

void objects_release(const struct context *context)
{
    let_go(context->async);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        for (struct object *object = LIST_FIRST(&objects[kind]), *next; object; object = next) {
            next = LIST_NEXT(object, link);
            if (object->context == context)
                object_destroy(object);
        }
    }
}
