/* What a program on the rig may call. It is in the preloaded shim: find it with dlsym(RTLD_DEFAULT, ...). */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct mlx5rig_counts {
    uint64_t instructions; /* from the function's first to its return; a `rep` instruction is one */
    uint64_t to_doorbell;  /* up to and with the first store of a send doorbell; 0 if there was none */
    uint64_t fences;       /* sfence, mfence and locked instructions */
};

/* Single-steps function(argument) on the calling thread. A send doorbell in it is a fault unless a store
 * fence lies between it and the write of its doorbell record. `trace` takes the addresses of the first
 * `room` instructions. */
struct mlx5rig_counts mlx5rig_count(void (*function)(void *), void *argument, void **trace, size_t room);

/* Within a count, runs function(argument) without counting it. */
void mlx5rig_uncounted(void (*function)(void *), void *argument);

/* Memory whose use `mlx5rig_order` notes: a store as `store`, and a load as `load`, unless that is 0. */
struct mlx5rig_region {
    const void *start;
    size_t length;
    char store, load;
};

/* Single-steps function(argument), and writes what it did, in order, as a string. Besides the regions'
 * letters that has `S` for sfence, `L` for lfence, and `D` for a store to a doorbell page. The first
 * region that holds an address counts. No other thread, and no late DMA, may use the regions' pages. */
void mlx5rig_order(void (*function)(void *), void *argument, const struct mlx5rig_region *regions,
                   size_t count, char *order, size_t room);

struct mlx5rig_store {
    uintptr_t address;
    uint64_t value;
};

/* Gives the first words that this thread has stored to doorbell pages since the last call, and their count. */
enum { MLX5RIG_STORES = 64 };
size_t mlx5rig_take_stores(struct mlx5rig_store stores[static MLX5RIG_STORES]);

/* The file `controls` in $MLX5_RIG_ROOT, for any process of the run to map. */
struct mlx5rig_controls {
    _Atomic int64_t work_requests, doorbells;
    _Atomic int64_t address_handles; /* ever created, on Ethernet */
    _Atomic int64_t strict_regions;  /* ever registered without relaxed ordering */
    _Atomic int64_t bound_windows;   /* binds that have run */
    _Atomic int64_t live_objects;    /* created and not destroyed, even if their device has been closed */
    _Atomic int64_t lose_rc;         /* this many RC requests exceed their retries, undelivered */
    _Atomic int64_t misplace_writes; /* this many RDMA writes have their first byte inverted */
    _Atomic int64_t fail_destroy_qp; /* while not 0, destroying a queue pair fails */
    _Atomic int64_t was_reset;       /* while not 0, a destroy releases its object and says EIO */
    _Atomic int64_t enforce_memlock; /* while not 0, regions and queues keep to RLIMIT_MEMLOCK */
    _Atomic int64_t max_qp;          /* while not 0, no more queue pairs than this less one can exist */
    _Atomic int64_t pinned;          /* the bytes of all regions and queues */
    _Atomic int64_t vectors;         /* a bit for each completion vector that a channel has used */
    _Atomic int64_t required_marks;  /* while not 0, each path's SL << 16 | traffic class << 8 | hop limit */
    /* These happen to mlx5_0 when the adapter is next called. */
    _Atomic int64_t moved_lid, swap_pkeys, removed;
};
