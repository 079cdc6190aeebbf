/* The state file, as the simulated libraries and programs see it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "state_layout.h" /* generated from state.py and mig_profiles.py */

#define MIB (1024ULL * 1024)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The entries of a table, whose free slots have the serial number 0: see state_file.py. */
#define SERIAL(table, entry) (state->table##_serials[(entry) - state->table])
#define FOR_EACH(name, table)                                                                 \
    for (__auto_type name = state->table; name < state->table + LENGTH(state->table); name++) \
        if (SERIAL(table, name))

enum { COMPUTE_DEFAULT = 0, COMPUTE_PROHIBITED = 2, COMPUTE_EXCLUSIVE_PROCESS = 3 };

#pragma GCC visibility push(hidden)

/* A live, read-only mapping. All zeros while the file is not open: no GPUs and no faults. */
extern const struct state *state;
extern int state_fd;

/* Open the state file that lies beside the library that holds `symbol`. */
bool state_open_beside(const void *symbol);
void state_close(void);

/* Set one number in *state. Fails without write access to the file. */
bool state_set(const int64_t *field, int64_t value);
bool state_write(const void *field, const void *value, size_t size);

/* Positions in state->gpus of the GPUs this process may use, in index order. Returns how many. */
int accessible_gpus(int positions[MAX_GPUS]);

/* A unit is what CUDA runs on: a position in state->gpus, or MAX_GPUS plus a slot of mig_devices. */
#define MAX_UNITS (MAX_GPUS + MAX_MIG_DEVICES)

const struct mig_device *mig_of(int unit); /* NULL for a whole GPU */
int unit_of(const struct mig_device *mig);
/* Differs from an earlier result once the MIG device is destroyed. 0: the unit does not exist. */
int64_t serial_of(int unit);
const struct gpu *gpu_of(int unit);
const char *uuid_of(int unit);
uint64_t memory_of(int unit);

/* The accessible GPUs, with those in MIG mode replaced by their accessible MIG devices. */
int accessible_units(int units[MAX_UNITS]);

/* Reduce and reorder `units` as CUDA does, to at most MAX_GPUS. Returns the new count. */
int apply_cuda_visible_devices(int *units, int count);

/* Which of `positions` an index or a UUID prefix names, or -1. */
int find_gpu(const char *name, const int *positions, int count);

#pragma GCC visibility pop
