/* libnvidia-ml: GPU instances. */
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

#include "nvml_mig.h"

#define RESOLVE_IN_MIG_MODE(handle) \
    RESOLVE_MIG_CAPABLE(handle);    \
    LOCK_BOOKS();                   \
    REQUIRE(device.gpu->mig_enabled, NVML_ERROR_NOT_SUPPORTED)

nvmlReturn_t resolve_instance(nvmlGpuInstance_t handle, const struct gpu_instance **instance)
{
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    int slot = slot_of(GPU_INSTANCE_HANDLE, handle);
    REQUIRE(slot >= 0, NVML_ERROR_INVALID_ARGUMENT);
    RESOLVE((nvmlDevice_t)&state->gpus[state->gpu_instances[slot].gpu]);
    REQUIRE(device.gpu->mig_enabled, NVML_ERROR_NOT_SUPPORTED);
    return ANSWER(instance, &state->gpu_instances[slot]);
}

nvmlGpuInstance_t instance_handle(const struct gpu_instance *instance)
{
    return handle_for(GPU_INSTANCE_HANDLE, instance - state->gpu_instances);
}

const struct gpu_instance *find_instance(int gpu, unsigned id)
{
    FOR_EACH(instance, gpu_instances)
        if (instance->gpu == gpu && instance->id == id)
            return instance;
    return NULL;
}

nvmlReturn_t fill_slot(const int64_t *serial, const void *slot, const void *entry, size_t size)
{
    uint64_t random;
    REQUIRE(getentropy(&random, sizeof random) == 0, NVML_ERROR_UNKNOWN);
    REQUIRE(state_write(slot, entry, size) && state_set(serial, random >> (64 - SERIAL_BITS) ?: 1),
            NVML_ERROR_NO_PERMISSION);
    return NVML_SUCCESS;
}

/* Of the engines, only the one OFA can run out before the memory slices do. */
static bool has_room(const struct device *device, const struct mig_profile *profile, unsigned start)
{
    unsigned ofa_engines = profile->ofa_engines;
    FOR_EACH(other, gpu_instances) {
        if (other->gpu != device->position)
            continue;
        if (span(other->start, other->size) & span(start, profile->size))
            return false;
        const struct mig_profile *its_profile = profile_by_id(device->gpu, other->profile_id);
        ofa_engines += its_profile ? its_profile->ofa_engines : 0;
    }
    return ofa_engines <= largest_profile(device->gpu)->ofa_engines;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t handle, unsigned profile_id,
                                                      const nvmlGpuInstancePlacement_t *placement,
                                                      nvmlGpuInstance_t *created)
{
    RESOLVE_IN_MIG_MODE(handle);
    REQUIRE(!device.gpu->is_vgpu, NVML_ERROR_NOT_SUPPORTED);
    const struct mig_profile *profile = profile_by_id(device.gpu, profile_id);
    REQUIRE(profile && placement && created, NVML_ERROR_INVALID_ARGUMENT);
    unsigned start = placement->start, size = placement->size;
    REQUIRE(size == profile->size && start % size == 0 && start <= profile->last_start,
            NVML_ERROR_INVALID_ARGUMENT);
    int slot = 0;
    while (slot < MAX_GPU_INSTANCES && state->gpu_instances_serials[slot])
        slot++;
    REQUIRE(slot < MAX_GPU_INSTANCES && has_room(&device, profile, start),
            NVML_ERROR_INSUFFICIENT_RESOURCES);

    struct gpu_instance fresh = {
        .gpu = device.position,
        /* The whole GPU is 0, its halves are 1 and 2, their halves 3 to 6, and so on. */
        .id = (largest_profile(device.gpu)->size + start) / size - 1,
        .profile_id = profile_id,
        .start = start,
        .size = size,
    };
    snprintf(fresh.profile, sizeof fresh.profile, "%s", profile->name);
    const struct gpu_instance *instance = &state->gpu_instances[slot];
    nvmlReturn_t result =
        fill_slot(&SERIAL(gpu_instances, instance), instance, &fresh, sizeof fresh);
    REQUIRE(result == NVML_SUCCESS, result);
    return ANSWER(created, instance_handle(instance));
}

static nvmlReturn_t destroy(nvmlGpuInstance_t handle, bool only_check)
{
    RESOLVE_INSTANCE(handle);
    REQUIRE(!state->gpus[instance->gpu].is_vgpu, NVML_ERROR_NOT_SUPPORTED);
    FOR_EACH(mig, mig_devices)
        REQUIRE(!is_inside(mig, instance), NVML_ERROR_IN_USE);
    REQUIRE(only_check || state_set(&SERIAL(gpu_instances, instance), 0), NVML_ERROR_NO_PERMISSION);
    return NVML_SUCCESS;
}

/* The books stay open while it takes its time, and the instance keeps its place. */
nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle)
{
    nvmlReturn_t result = destroy(handle, true);
    REQUIRE(result == NVML_SUCCESS, result);
    for (int64_t waited_us = 0;
         state->faults.mig_destroy_hangs || waited_us < state->faults.mig_destroy_delay_ms * 1000;
         waited_us += LOOK_EVERY_US)
        usleep(LOOK_EVERY_US);
    return destroy(handle, false);
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t handle, unsigned profile_id,
                                       nvmlGpuInstance_t *found, unsigned *count)
{
    RESOLVE_IN_MIG_MODE(handle);
    REQUIRE(profile_by_id(device.gpu, profile_id) && found && count, NVML_ERROR_INVALID_ARGUMENT);
    *count = 0;
    FOR_EACH(instance, gpu_instances)
        if (instance->gpu == device.position && instance->profile_id == profile_id)
            found[(*count)++] = instance_handle(instance);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t handle, unsigned id,
                                          nvmlGpuInstance_t *found)
{
    RESOLVE_IN_MIG_MODE(handle);
    REQUIRE(found, NVML_ERROR_INVALID_ARGUMENT);
    const struct gpu_instance *instance = find_instance(device.position, id);
    REQUIRE(instance, NVML_ERROR_NOT_FOUND);
    return ANSWER(found, instance_handle(instance));
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *info)
{
    RESOLVE_INSTANCE(handle);
    REQUIRE(info, NVML_ERROR_INVALID_ARGUMENT);
    *info = (nvmlGpuInstanceInfo_t){
        .device = (nvmlDevice_t)&state->gpus[instance->gpu],
        .id = instance->id,
        .profileId = instance->profile_id,
        .placement = {.start = instance->start, .size = instance->size},
    };
    return NVML_SUCCESS;
}
