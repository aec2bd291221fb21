/* The adapters that can be plugged in. libmlx5 drives them all, whatever ids they report. */
#include <err.h>

#include "adapter.h"

#define CONNECTX .vendor = VENDOR_ID, .part = PART_ID, .blueflame = true
#define E810 .vendor = 0x8086, .part = 0x1592, .ethernet = true, .most_inline = 124
#define ACTIVE .ports = {IBV_PORT_ACTIVE}

static const struct model models[] = {
    {"mlx5_0", CONNECTX, ACTIVE},
    {"mlx5_1", CONNECTX, ACTIVE},
    {"mlx5_roce", CONNECTX, ACTIVE, .ethernet = true},
    {"unordered0", CONNECTX, ACTIVE, .out_of_order = true},
    {"vf0", CONNECTX, ACTIVE, .needs_grh = true, .no_windows = true},
    {"tenant0", CONNECTX, ACTIVE, .limited_member = true},
    {"down0", CONNECTX, .ports = {IBV_PORT_DOWN}},
    {"nosm0", CONNECTX, .ports = {IBV_PORT_INIT}},
    {"denied0", CONNECTX, ACTIVE, .denied = true},
    /* libmlx5 asks for 60 inline bytes at least. */
    {"mlx4_0", .vendor = VENDOR_ID, .part = 4099, .ports = {IBV_PORT_DOWN, IBV_PORT_ACTIVE},
     .out_of_order = true, .most_inline = 60, .grants_no_inline = true},
    {"qib0", .vendor = 0x1175, .part = 0x7322, ACTIVE, .out_of_order = true, .grants_no_inline = true},
    {"roce0", E810, ACTIVE, .out_of_order = true, .no_srq = true},
    {"linklocal0", E810, ACTIVE, .out_of_order = true, .link_local_only = true},
    {"island0", CONNECTX, ACTIVE, .own_subnet = true},
    {"efa0", .vendor = 0x1d0f, .part = 0xefa1, ACTIVE, .ethernet = true, .no_srq = true, .no_rc = true},
};
_Static_assert(sizeof models / sizeof *models == DEVICES, "protocol.h counts the models");

static bool plugged[DEVICES];

void models_plug(const char *names)
{
    char *list = strdup(names), *rest = list;
    for (const char *name; (name = strsep(&rest, ","));) {
        bool is_known = false;
        for (int device = 0; device < DEVICES; device++)
            if (!strcmp(name, "all") || !strcmp(name, models[device].name))
                plugged[device] = is_known = true;
        if (!is_known)
            errx(EXIT_RIG, "there is no model %s", name);
    }
    free(list);
}

const struct model *model_of(int device)
{
    return plugged[device] ? &models[device] : NULL;
}

int port_count(int device)
{
    return models[device].ports[1] ? 2 : 1;
}

uint16_t lid_of(int device)
{
    if (device == 0 && changes.lid)
        return changes.lid;
    return models[device].ethernet ? 0 : 0x101 + device;
}

uint64_t guid_of(int device)
{
    return 0x0002c90300e10000 + 0x10 * device;
}

uint16_t pkey_of(int device, int index)
{
    if (device == 0 && changes.swapped_pkeys)
        index = !index;
    return index ? 0x8001 : models[device].limited_member ? 0x7fff : 0xffff;
}

/* An Ethernet table looks as in a container: link-local at 6 and 7, IPv4 at 8 and 9, odd ones RoCE v2. */
bool gid_of(int device, int index, union ibv_gid *gid)
{
    const struct model *model = &models[device];
    if (model->ethernet ? index < 6 || index > (model->link_local_only ? 7 : 9) : index != 0)
        return false;
    *gid = (union ibv_gid){.global = {htobe64(0xfe80ull << 48), htobe64(guid_of(device))}};
    if (index >= 8)
        *gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, device + 1}};
    return true;
}

/* What the kernel says to a path. On Ethernet it resolves the peer, and nobody outside the subnet answers. */
int path_check(int device, int port, const struct path *path)
{
    union ibv_gid source;
    if (port < 1 || port > port_count(device))
        return EINVAL;
    if (!path->is_global)
        return models[device].ethernet || models[device].needs_grh ? EINVAL : 0;
    if (!gid_of(device, path->source_index, &source))
        return models[device].ethernet ? ENODATA : EINVAL;
    return models[device].ethernet && memcmp(source.raw, path->gid, sizeof source - 1) ? ETIMEDOUT : 0;
}

bool path_leads_to(const struct path *path, int from, int to)
{
    union ibv_gid gid;
    if (models[from].own_subnet != models[to].own_subnet)
        return false;
    if (models[from].ethernet != models[to].ethernet || (!models[to].ethernet && path->lid != lid_of(to)))
        return false;
    if (!path->is_global)
        return !models[to].needs_grh;
    for (int index = 0; index < GIDS; index++)
        if (gid_of(to, index, &gid) && !memcmp(gid.raw, path->gid, sizeof gid))
            return true;
    return false;
}

void marks_check(struct qp *qp, int level, int class, int hops)
{
    if (controls->required_marks && controls->required_marks != (level << 16 | class << 8 | hops))
        fault(qp->object.context, "QP %#x: service level %d, traffic class %d and hop limit %d", qp->number,
              level, class, hops);
}

struct path path_of_connection(const struct ib_uverbs_qp_dest *dest)
{
    return (struct path){dest->dlid, dest->is_global, dest->sgid_index, dest->dgid};
}

struct path path_of_datagram(int device, const struct mlx5_wqe_av *av)
{
    uint32_t route = be32toh(av->grh_gid_fl);
    return (struct path){be16toh(av->rlid), models[device].ethernet || (route >> 30 & 1), route >> 20 & 0xff,
                         av->rgid};
}
