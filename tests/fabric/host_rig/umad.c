/* A stand-in for libibumad, for what ibsim cannot show: a multi-plane adapter, whose queue pairs 0
 * and 1 are on the devices smi0 and mlx5_0; a P_Key table that starts with another partition; and
 * the kernel's ways of refusing. The subnet is the adapter alone, with 50 symbol errors.
 *
 * mlx5_1 may not be opened, and mlx5_2 has no umad device. */
#include <errno.h>
#include <infiniband/umad.h>
#include <stdlib.h>
#include <string.h>

enum { SMI = 1, GSI = 2, DEFAULT_PARTITION = 2, QUEUE = 128 };

struct pair {
    char smi_name[UMAD_CA_NAME_LEN];
    uint32_t smi_port;
    char gsi_name[UMAD_CA_NAME_LEN];
    uint32_t gsi_port;
};

static struct {
    uint8_t mads[QUEUE][256];
    int lost[QUEUE], count;
} inbox[3];

int umad_init(void) { return 0; }
int umad_close_port(int port) { return 0; }
size_t umad_size(void) { return sizeof(ib_user_mad_t); }
int umad_status(void *umad) { return ((ib_user_mad_t *)umad)->status; }

int umad_get_port(const char *name, int number, umad_port_t *port) {
    static const uint16_t pkeys[] = {0x8001, 0x7fff, 0xffff};
    *port = (umad_port_t){.portnum = 1, .state = 4, .pkeys_size = 3, .link_layer = "InfiniBand"};
    strcpy(port->ca_name, name ? name : "smi0");
    port->pkeys = memcpy(malloc(sizeof pkeys), pkeys, sizeof pkeys);
    return 0;
}

int umad_release_port(umad_port_t *port) {
    memset(port->pkeys, 0xff, port->pkeys_size * sizeof *port->pkeys);
    free(port->pkeys);
    return 0;
}

/* Under another name in C, because newer headers declare it with a type that older ones lack. */
int get_pair(const char *, uint8_t, struct pair *, unsigned) __asm__("umad_get_smi_gsi_pair_by_ca_name");
int get_pair(const char *name, uint8_t number, struct pair *pair, unsigned needs_smi) {
    *pair = (struct pair){"smi0", 1, "mlx5_0", 1};
    return strcmp(name, "smi0") && strcmp(name, "mlx5_0") ? -ENODEV : 0;
}

int umad_open_port(const char *name, int number) {
    errno = EACCES;
    if (!strcmp(name, "mlx5_1")) return -EIO;
    if (!strcmp(name, "mlx5_2")) return -EINVAL;
    return strcmp(name, "smi0") ? GSI : SMI;
}

int umad_register(int port, int class, int version, uint8_t rmpp, long methods[16 / sizeof(long)]) {
    errno = EPROTONOSUPPORT;
    return ((class & 0x7f) == 1) == (port == SMI) ? class : -EPERM;
}

int umad_set_addr(void *umad, int lid, int queue_pair, int level, int q_key) { return 0; }

int umad_set_pkey(void *umad, int index) {
    ((ib_user_mad_t *)umad)->addr.pkey_index = index;
    return 0;
}

int umad_send(int port, int agent, void *umad, int length, int timeout, int retries) {
    ib_user_mad_t *request = umad;
    if (request->data[1] == 0x81 && request->data[7] > 0 && request->data[129] != 1) {
        errno = EINVAL;
        return -EIO;
    }
    int slot = inbox[port].count++;
    uint8_t *mad = memcpy(inbox[port].mads[slot], request->data, 256), *data = mad + 64;
    inbox[port].lost[slot] = request->addr.pkey_index != (port == GSI ? DEFAULT_PARTITION : 0);
    if (inbox[port].lost[slot]) return 0;
    mad[3] = 0x81;
    if (port == GSI) data[5] = 50;
    else if (mad[17] == 0x11) data[2] = data[3] = data[19] = data[27] = data[36] = 1;
    else if (mad[17] == 0x15) data[17] = data[32] = 1;
    return 0;
}

int umad_recv(int port, void *umad, int *length, int timeout) {
    ib_user_mad_t *reply = umad;
    if (inbox[port].count == 0) return -(errno = ETIMEDOUT);
    int slot = --inbox[port].count;
    /* The kernel gives back only the common header of a request that timed out. */
    *length = inbox[port].lost[slot] ? 24 : 256;
    reply->status = inbox[port].lost[slot] ? ETIMEDOUT : 0;
    memcpy(reply->data, inbox[port].mads[slot], *length);
    return 0;
}
