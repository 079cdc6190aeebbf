/* libnvidia-ml: compute instances, and their profiles. A profile's ID is its index. */
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "nvml_mig.h"

typedef nvmlComputeInstanceProfileInfo_v2_t compute_profile;

static const unsigned slices_by_index[NVML_COMPUTE_INSTANCE_PROFILE_COUNT] = {
    [NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE] = 1, [NVML_COMPUTE_INSTANCE_PROFILE_2_SLICE] = 2,
    [NVML_COMPUTE_INSTANCE_PROFILE_3_SLICE] = 3, [NVML_COMPUTE_INSTANCE_PROFILE_4_SLICE] = 4,
    [NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE] = 7, [NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1] = 1,
};

static void write_name(char *name, size_t size, unsigned slices, const struct mig_profile *outer)
{
    if (slices == outer->slices)
        snprintf(name, size, "%s", outer->name);
    else
        snprintf(name, size, "%uc.%s", slices, outer->name);
}

static nvmlReturn_t describe(const struct gpu_instance *instance, unsigned index,
                             compute_profile *info)
{
    REQUIRE(index < LENGTH(slices_by_index), NVML_ERROR_INVALID_ARGUMENT);
    const struct gpu *gpu = &state->gpus[instance->gpu];
    const struct mig_profile *outer = profile_by_id(gpu, instance->profile_id);
    unsigned slices = slices_by_index[index];
    REQUIRE(outer && slices && slices <= outer->slices, NVML_ERROR_NOT_SUPPORTED);

    /* Where one slice has more multiprocessors than usual, only the variant gets them all. */
    unsigned per_slice = smallest_profile(gpu)->multiprocessors;
    bool has_variant = outer->slices == 1 && outer->multiprocessors > per_slice;
    bool is_variant = index == NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1;
    REQUIRE(has_variant || !is_variant, NVML_ERROR_NOT_SUPPORTED);
    bool fills = slices == outer->slices && is_variant == has_variant;
    *info = (compute_profile){
        .version = nvmlComputeInstanceProfileInfo_v2,
        .id = index,
        .sliceCount = slices,
        .instanceCount = outer->slices / slices,
        .multiprocessorCount = fills ? outer->multiprocessors : slices * per_slice,
        .sharedCopyEngineCount = outer->copy_engines,
        .sharedDecoderCount = outer->decoders,
        .sharedJpegCount = outer->jpeg_engines,
        .sharedOfaCount = outer->ofa_engines,
    };
    char name[32];
    write_name(name, sizeof name, slices, outer);
    *strchrnul(name, '+') = '\0'; /* as nvidia-smi shows it */
    snprintf(info->name, sizeof info->name, "MIG %s", name);
    return NVML_SUCCESS;
}

/* The last profile that it has the slices and the multiprocessors of. */
static unsigned profile_id_of(const struct mig_device *mig, const struct gpu_instance *instance)
{
    compute_profile profile;
    unsigned id = LENGTH(slices_by_index) - 1;
    while (id && (describe(instance, id, &profile) != NVML_SUCCESS ||
                  profile.sliceCount != mig->slices ||
                  profile.multiprocessorCount > mig->multiprocessors))
        id--;
    return id;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t handle, unsigned index,
                                                           unsigned engines, compute_profile *info)
{
    RESOLVE_INSTANCE(handle);
    REQUIRE(engines == NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED, NVML_ERROR_INVALID_ARGUMENT);
    REQUIRE(info && info->version == nvmlComputeInstanceProfileInfo_v2,
            NVML_ERROR_INVALID_ARGUMENT);
    return describe(instance, index, info);
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned index,
                                                          unsigned engines,
                                                          nvmlComputeInstanceProfileInfo_t *info)
{
    compute_profile v2 = {.version = nvmlComputeInstanceProfileInfo_v2};
    nvmlReturn_t result =
        nvmlGpuInstanceGetComputeInstanceProfileInfoV(handle, index, engines, &v2);
    REQUIRE(result == NVML_SUCCESS, result);
    REQUIRE(info, NVML_ERROR_INVALID_ARGUMENT);
    memcpy(info, &v2.id, sizeof *info); /* v2 only adds a version before, and a name after */
    return NVML_SUCCESS;
}

static nvmlComputeInstance_t compute_handle(const struct mig_device *mig)
{
    return handle_for(COMPUTE_INSTANCE_HANDLE, mig - state->mig_devices);
}

static bool make_uuid(char *uuid)
{
    uint16_t parts[8];
    if (getentropy(parts, sizeof parts) != 0)
        return false;
    sprintf(uuid, "MIG-%04x%04x-%04x-%04x-%04x-%04x%04x%04x", parts[0], parts[1], parts[2],
            parts[3], parts[4], parts[5], parts[6], parts[7]);
    return true;
}

/* One that a test has emptied may still have its processes. */
static const struct mig_device *free_slot(void)
{
    for (int unit = MAX_GPUS; unit < MAX_UNITS; unit++)
        if (!serial_of(unit) && !has_processes(unit))
            return mig_of(unit);
    return NULL;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned profile_id,
                                                  nvmlComputeInstance_t *created)
{
    compute_profile profile;
    RESOLVE_INSTANCE(handle);
    REQUIRE(created, NVML_ERROR_INVALID_ARGUMENT);
    nvmlReturn_t result = describe(instance, profile_id, &profile);
    REQUIRE(result == NVML_SUCCESS, result);
    const struct mig_profile *outer =
        profile_by_id(&state->gpus[instance->gpu], instance->profile_id);

    uint64_t slices_taken = 0, ids_taken = 0;
    FOR_EACH(other, mig_devices)
        if (is_inside(other, instance)) {
            slices_taken |= span(other->first_compute_slice, other->slices);
            ids_taken |= span(other->compute_instance_id, 1);
        }
    unsigned start = 0;
    while (slices_taken & span(start, profile.sliceCount))
        start++;
    const struct mig_device *mig = free_slot();
    REQUIRE(mig && start + profile.sliceCount <= outer->slices &&
                !state->faults.compute_instance_refused,
            NVML_ERROR_INSUFFICIENT_RESOURCES);

    struct mig_device fresh = {
        .gpu = instance->gpu,
        .gpu_instance_id = instance->id,
        .slices = profile.sliceCount,
        .multiprocessors = profile.multiprocessorCount,
        .memory_mib = outer->memory_mib,
        .profile_id = instance->profile_id,
        .first_memory_slice = instance->start,
        .memory_slices = instance->size,
        .compute_instance_id = __builtin_ctzll(~ids_taken),
        .first_compute_slice = start,
        .decoders = outer->decoders,
        .jpeg_engines = outer->jpeg_engines,
        .ofa_engines = outer->ofa_engines,
    };
    write_name(fresh.profile, sizeof fresh.profile, profile.sliceCount, outer);
    REQUIRE(make_uuid(fresh.uuid), NVML_ERROR_UNKNOWN);
    result = fill_slot(&SERIAL(mig_devices, mig), mig, &fresh, sizeof fresh);
    REQUIRE(result == NVML_SUCCESS, result);
    return ANSWER(created, compute_handle(mig));
}

/* Locks the books, and declares `device`. */
#define RESOLVE_COMPUTE_INSTANCE(handle)                 \
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);         \
    LOCK_BOOKS();                                        \
    int slot = slot_of(COMPUTE_INSTANCE_HANDLE, handle); \
    REQUIRE(slot >= 0, NVML_ERROR_INVALID_ARGUMENT);     \
    RESOLVE(mig_handle(&state->mig_devices[slot]))

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle)
{
    RESOLVE_COMPUTE_INSTANCE(handle);
    REQUIRE(!has_processes(device.unit), NVML_ERROR_IN_USE);
    return state_set(&SERIAL(mig_devices, device.mig), 0) ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION;
}

nvmlReturn_t nvmlComputeInstanceGetInfo_v2(nvmlComputeInstance_t handle,
                                           nvmlComputeInstanceInfo_t *info)
{
    RESOLVE_COMPUTE_INSTANCE(handle);
    const struct gpu_instance *instance =
        find_instance(device.position, device.mig->gpu_instance_id);
    REQUIRE(instance && info, NVML_ERROR_INVALID_ARGUMENT);
    *info = (nvmlComputeInstanceInfo_t){
        .device = (nvmlDevice_t)device.gpu,
        .gpuInstance = instance_handle(instance),
        .id = device.mig->compute_instance_id,
        .profileId = profile_id_of(device.mig, instance),
        .placement = {.start = device.mig->first_compute_slice, .size = device.mig->slices},
    };
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t handle, unsigned profile_id,
                                                nvmlComputeInstance_t *found, unsigned *count)
{
    compute_profile profile;
    RESOLVE_INSTANCE(handle);
    REQUIRE(found && count, NVML_ERROR_INVALID_ARGUMENT);
    nvmlReturn_t result = describe(instance, profile_id, &profile);
    REQUIRE(result == NVML_SUCCESS, result);
    *count = 0;
    FOR_EACH(mig, mig_devices)
        if (is_inside(mig, instance) && profile_id_of(mig, instance) == profile_id &&
            *count < profile.instanceCount)
            found[(*count)++] = compute_handle(mig);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t handle, unsigned id,
                                                   nvmlComputeInstance_t *found)
{
    RESOLVE_INSTANCE(handle);
    REQUIRE(found, NVML_ERROR_INVALID_ARGUMENT);
    FOR_EACH(mig, mig_devices)
        if (is_inside(mig, instance) && mig->compute_instance_id == id)
            return ANSWER(found, compute_handle(mig));
    return NVML_ERROR_NOT_FOUND;
}
