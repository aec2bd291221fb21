/* What can happen to mlx5_0 while it is in use: a new LID, a new order of P_Keys, and removal. */
#include <unistd.h>

#include "adapter.h"

struct changes changes;

static void raise_event(enum ibv_event_type type)
{
    struct object *object;
    struct ib_uverbs_async_event_desc event = {.element = 1, .event_type = type};
    LIST_FOREACH(object, &objects[CHANNEL], link)
        if (object->context->device == 0 && object->context->async == (struct channel *)object)
            (void)!write(object->context->async->pipe, &event, sizeof event);
}

/* As in the kernel, every descriptor for events is then ready for ever, and has nothing more to read. */
static void remove_device(void)
{
    struct object *object;
    /* An event that was left in a closed pipe would count as read, and its object's destroy would hang. */
    for (enum kind kind = QP; kind <= CQ; kind++) {
        LIST_FOREACH(object, &objects[kind], link) {
            if (object->context->device != 0)
                continue;
            if (kind == QP)
                qp_fail((struct qp *)object);
            if (kind == CQ)
                events_withdraw_completions((struct cq *)object);
            events_withdraw_async(object);
        }
    }
    raise_event(IBV_EVENT_DEVICE_FATAL);
    LIST_FOREACH(object, &objects[CHANNEL], link) {
        struct channel *channel = (struct channel *)object;
        if (object->context->device == 0)
            close(channel->pipe), channel->pipe = -1;
    }
}

void changes_apply(const char *root)
{
    struct changes before = changes;
    changes = (struct changes){controls->moved_lid, controls->swap_pkeys, controls->removed};
    if (changes.lid != before.lid || changes.swapped_pkeys != before.swapped_pkeys) {
        sysfs_update(root, 0);
        raise_event(changes.lid != before.lid ? IBV_EVENT_LID_CHANGE : IBV_EVENT_PKEY_CHANGE);
    }
    if (changes.removed && !before.removed)
        remove_device();
}
