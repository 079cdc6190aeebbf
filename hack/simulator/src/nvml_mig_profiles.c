/* libnvidia-ml: the GPU instance profiles of a GPU, and their placements. */
#include <stdio.h>
#include <string.h>

#include "nvml_mig.h"

static const struct mig_profile profiles[] = {MIG_PROFILES};

#define FOR_EACH_PROFILE(name, gpu)                                                       \
    for (const struct mig_profile *name = profiles; name < profiles + LENGTH(profiles); name++) \
        if (gpu->mig_capable && name->model == gpu->pci_device_id)

const struct mig_profile *profile_by_id(const struct gpu *gpu, unsigned id)
{
    FOR_EACH_PROFILE(profile, gpu)
        if (profile->id == id)
            return profile;
    return NULL;
}

const struct mig_profile *smallest_profile(const struct gpu *gpu)
{
    FOR_EACH_PROFILE(profile, gpu)
        return profile;
    return NULL;
}

const struct mig_profile *largest_profile(const struct gpu *gpu)
{
    const struct mig_profile *last = NULL;
    FOR_EACH_PROFILE(profile, gpu)
        last = profile;
    return last;
}

static nvmlReturn_t describe(const struct gpu *gpu, const struct mig_profile *profile,
                             nvmlGpuInstanceProfileInfo_v2_t *info)
{
    REQUIRE(info && info->version == nvmlGpuInstanceProfileInfo_v2, NVML_ERROR_INVALID_ARGUMENT);
    bool needs_mode =
        gpu->architecture < NVML_DEVICE_ARCH_HOPPER || state->faults.mig_profiles_need_mode;
    REQUIRE(profile && (gpu->mig_enabled || !needs_mode), NVML_ERROR_NOT_SUPPORTED);
    *info = (nvmlGpuInstanceProfileInfo_v2_t){
        .version = info->version,
        .id = profile->id,
        .sliceCount = profile->slices,
        .instanceCount = profile->instance_count,
        .multiprocessorCount = profile->multiprocessors,
        .copyEngineCount = profile->copy_engines,
        .decoderCount = profile->decoders,
        .jpegCount = profile->jpeg_engines,
        .ofaCount = profile->ofa_engines,
        .memorySizeMB = profile->memory_mib,
    };
    snprintf(info->name, sizeof info->name, "MIG %s", profile->name);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t handle, unsigned index,
                                                  nvmlGpuInstanceProfileInfo_v2_t *info)
{
    RESOLVE_MIG_CAPABLE(handle);
    REQUIRE(index < NVML_GPU_INSTANCE_PROFILE_COUNT, NVML_ERROR_INVALID_ARGUMENT);
    FOR_EACH_PROFILE(profile, device.gpu)
        if (profile->index == index)
            return describe(device.gpu, profile, info);
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoByIdV(nvmlDevice_t handle, unsigned id,
                                                      nvmlGpuInstanceProfileInfo_v2_t *info)
{
    RESOLVE_MIG_CAPABLE(handle);
    return describe(device.gpu, profile_by_id(device.gpu, id), info);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t handle, unsigned index,
                                                 nvmlGpuInstanceProfileInfo_t *info)
{
    nvmlGpuInstanceProfileInfo_v2_t v2 = {.version = nvmlGpuInstanceProfileInfo_v2};
    nvmlReturn_t result = nvmlDeviceGetGpuInstanceProfileInfoV(handle, index, &v2);
    REQUIRE(result == NVML_SUCCESS, result);
    REQUIRE(info, NVML_ERROR_INVALID_ARGUMENT);
    /* Both have the same numbers from `id` to `ofaCount`, but not the same padding after them. */
    memcpy(info, &v2.id, offsetof(__typeof__(*info), ofaCount) + sizeof info->ofaCount);
    return ANSWER(&info->memorySizeMB, v2.memorySizeMB);
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t handle, unsigned id,
                                                           nvmlGpuInstancePlacement_t *placements,
                                                           unsigned *count)
{
    RESOLVE_MIG_CAPABLE(handle);
    REQUIRE(count, NVML_ERROR_INVALID_ARGUMENT);
    const struct mig_profile *profile = profile_by_id(device.gpu, id);
    REQUIRE(profile, NVML_ERROR_NOT_SUPPORTED);
    *count = profile->last_start / profile->size + 1;
    for (unsigned i = 0; placements && i < *count; i++)
        placements[i] = (nvmlGpuInstancePlacement_t){i * profile->size, profile->size};
    return NVML_SUCCESS;
}
