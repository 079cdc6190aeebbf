/* What the parts of libnvidia-ml share.
 *
 * A GPU's handle points to its entry in the mapped state. Any other is a number that holds its
 * kind, its slot in a table, and the serial number that the slot must still have.
 */
#pragma once

#include <nvml.h>

#include "state.h"

#define NO_INSTANCE UINT32_MAX
#define LOOK_EVERY_US 10000
#define SERIAL_BITS 40 /* as in state_file.py */

enum handle_kind { MIG_DEVICE_HANDLE = 1, GPU_INSTANCE_HANDLE, COMPUTE_INSTANCE_HANDLE };

struct device {
    const struct gpu *gpu;
    const struct mig_device *mig; /* NULL for a whole GPU */
    int position; /* of the GPU */
    int unit;
};

#pragma GCC visibility push(hidden)

extern int sessions;
nvmlReturn_t resolve(nvmlDevice_t handle, struct device *device);
nvmlReturn_t answer_handle(nvmlDevice_t *handle, const void *entry);

void *handle_for(enum handle_kind kind, int slot);
/* -1 if the handle is of another kind, or what it named has been destroyed. */
int slot_of(enum handle_kind kind, const void *handle);
nvmlDevice_t mig_handle(const struct mig_device *mig);

#pragma GCC visibility pop

#define REQUIRE(condition, error) \
    do {                          \
        if (!(condition))         \
            return error;         \
    } while (0)

/* Declares `device`, or returns the reason why the handle is of no use. */
#define RESOLVE(handle)                               \
    struct device device;                             \
    nvmlReturn_t resolved = resolve(handle, &device); \
    REQUIRE(resolved == NVML_SUCCESS, resolved)

#define ANSWER(destination, value) (*(destination) = (value), NVML_SUCCESS)
