/* What the MIG parts of libnvidia-ml share. A compute instance is an entry of mig_devices. */
#pragma once

#include "contexts.h"
#include "nvml_handles.h"

#pragma GCC visibility push(hidden)

/* NULL if the GPU has none such. */
const struct mig_profile *profile_by_id(const struct gpu *gpu, unsigned id);
const struct mig_profile *smallest_profile(const struct gpu *gpu);
const struct mig_profile *largest_profile(const struct gpu *gpu);

nvmlReturn_t resolve_instance(nvmlGpuInstance_t handle, const struct gpu_instance **instance);
nvmlGpuInstance_t instance_handle(const struct gpu_instance *instance);
const struct gpu_instance *find_instance(int gpu, unsigned id);

/* Fill a free slot. Its serial number comes last, so no reader sees half an entry. */
nvmlReturn_t fill_slot(const int64_t *serial, const void *slot, const void *entry, size_t size);

#pragma GCC visibility pop

static inline bool is_inside(const struct mig_device *mig, const struct gpu_instance *instance)
{
    return mig->gpu == instance->gpu && mig->gpu_instance_id == instance->id;
}

/* A bit for each slice. */
static inline uint64_t span(unsigned start, unsigned size)
{
    return ((1ULL << size) - 1) << start;
}

static inline void unlock_on_leaving(const int *guard)
{
    (void)guard;
    unlock_books();
}

/* Until the end of the block. */
#define LOCK_BOOKS() \
    __attribute__((cleanup(unlock_on_leaving))) const int books_guard = (lock_books(), 0)

/* As RESOLVE, for the calls that need a whole GPU. */
#define RESOLVE_MIG_CAPABLE(handle)                    \
    RESOLVE(handle);                                   \
    REQUIRE(!device.mig, NVML_ERROR_INVALID_ARGUMENT); \
    REQUIRE(device.gpu->mig_capable, NVML_ERROR_NOT_SUPPORTED)

/* Locks the books, and declares `instance` or returns the reason why the handle is of no use. */
#define RESOLVE_INSTANCE(handle)                                 \
    LOCK_BOOKS();                                                \
    const struct gpu_instance *instance;                         \
    nvmlReturn_t resolved = resolve_instance(handle, &instance); \
    REQUIRE(resolved == NVML_SUCCESS, resolved)
