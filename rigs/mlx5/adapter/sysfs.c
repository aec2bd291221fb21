/* The files that the kernel would show for the devices. */
#include <err.h>
#include <ftw.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "adapter.h"

static void make_parents(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0755);
    }
}

__attribute__((format(printf, 3, 4))) static void put(const char *folder, const char *name,
                                                      const char *format, ...)
{
    char path[PATH_MAX];
    va_list rest;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    make_parents(path);
    FILE *file = fopen(path, "w");
    if (!file)
        err(EXIT_RIG, "cannot write %s", path);
    va_start(rest, format);
    vfprintf(file, format, rest);
    va_end(rest);
    fputc('\n', file);
    fclose(file);
}

static void put_identifier(const char *folder, const char *name, const char *prefix, uint64_t value)
{
    put(folder, name, "%s%04x:%04x:%04x:%04x", prefix, (uint16_t)(value >> 48), (uint16_t)(value >> 32),
        (uint16_t)(value >> 16), (uint16_t)value);
}

static void describe_gids(const char *port, int device)
{
    char name[48], prefix[24];
    for (int index = 0; index < GIDS; index++) {
        union ibv_gid gid = {0};
        bool is_v2 = gid_of(device, index, &gid) && index % 2;
        if (model_of(device)->ethernet) {
            snprintf(name, sizeof name, "gid_attrs/types/%d", index);
            put(port, name, is_v2 ? "RoCE v2" : "IB/RoCE v1");
        }
        snprintf(name, sizeof name, "gids/%d", index);
        snprintf(prefix, sizeof prefix, "%02x%02x:0000:0000:0000:", gid.raw[0], gid.raw[1]);
        put_identifier(port, name, prefix, be64toh(gid.global.interface_id));
    }
}

static void describe_port(const char *folder, int device, int number)
{
    static const char *const states[] = {
        [IBV_PORT_DOWN] = "1: DOWN", [IBV_PORT_INIT] = "2: INIT", [IBV_PORT_ACTIVE] = "4: ACTIVE"};
    enum ibv_port_state state = model_of(device)->ports[number - 1];
    char port[300];
    snprintf(port, sizeof port, "%s/ports/%d", folder, number);
    put(port, "state", "%s", states[state]);
    put(port, "phys_state", state == IBV_PORT_DOWN ? "2: Polling" : "5: LinkUp");
    put(port, "link_layer", model_of(device)->ethernet ? "Ethernet" : "InfiniBand");
    put(port, "rate", model_of(device)->blueflame ? "100 Gb/sec (4X EDR)" : "56 Gb/sec (4X FDR)");
    put(port, "lid", "%#x", state == IBV_PORT_ACTIVE ? lid_of(device) : 0);
    put(port, "pkeys/0", "%#x", pkey_of(device, 0));
    put(port, "pkeys/1", "%#x", pkey_of(device, 1));
    describe_gids(port, device);
}

static void put_link(const char *folder, const char *name, const char *target)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    make_parents(path);
    if (symlink(target, path))
        err(EXIT_RIG, "cannot create %s", path);
}

static void describe_device(const char *root, int device)
{
    char function[192], folder[256], name[64];
    snprintf(function, sizeof function, "%s/sys/devices/pci0000:00/0000:%02x:00.0", root, device + 1);
    put(function, "modalias", "pci:v000015B3d%08Xsv000015B3sd00000007bc02sc07i00", PART_ID);
    put(function, "vendor", "0x15b3");
    put(function, "device", "%#x", PART_ID);
    put(function, "numa_node", model_of(device)->blueflame ? "-1" : "0");

    snprintf(folder, sizeof folder, "%s/infiniband/%s", function, model_of(device)->name);
    put(folder, "node_type", "1: CA");
    put(folder, "board_id", "EMULATED");
    put_identifier(folder, "node_guid", "", guid_of(device));
    put_link(folder, "device", function);
    for (int port = 1; port <= port_count(device); port++)
        describe_port(folder, device, port);
    snprintf(name, sizeof name, "sys/class/infiniband/%s", model_of(device)->name);
    put_link(root, name, folder);
}

static void describe_node(const char *root, int device)
{
    char folder[256], name[64];
    snprintf(folder, sizeof folder, "%s/sys/class/infiniband_verbs/uverbs%d", root, device);
    put(folder, "ibdev", "%s", model_of(device)->name);
    put(folder, "abi_version", "%d", MLX5_IB_UVERBS_ABI_VERSION);
    put(folder, "dev", "%d:%d", UVERBS_MAJOR, UVERBS_FIRST_MINOR + device);

    /* Only for `stat`, which must find a character device. The shim never opens it. */
    snprintf(name, sizeof name, "dev/infiniband/uverbs%d", device);
    put_link(root, name, "/dev/null");
}

void sysfs_create(const char *root)
{
    put(root, "sys/class/infiniband_verbs/abi_version", "%d", IB_USER_VERBS_ABI_VERSION);
    for (int device = 0; device < DEVICES; device++) {
        if (!model_of(device))
            continue;
        describe_device(root, device);
        describe_node(root, device);
    }
}

void sysfs_update(const char *root, int device)
{
    char folder[256];
    snprintf(folder, sizeof folder, "%s/sys/class/infiniband/%s", root, model_of(device)->name);
    describe_port(folder, device, 1);
}

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *walk)
{
    (void)facts, (void)type, (void)walk;
    return remove(path);
}

void sysfs_remove(const char *root)
{
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}
