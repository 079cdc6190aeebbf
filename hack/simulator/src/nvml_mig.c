/* libnvidia-ml: MIG mode, and MIG devices. */
#include "nvml_mig.h"

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending)
{
    RESOLVE(handle);
    REQUIRE(device.gpu->mig_capable, NVML_ERROR_NOT_SUPPORTED);
    REQUIRE(current && pending, NVML_ERROR_INVALID_ARGUMENT);
    LOCK_BOOKS();
    *current = device.gpu->mig_enabled;
    return ANSWER(pending, *current ^ device.gpu->mig_change_pending);
}

static nvmlReturn_t activation_status(const struct device *device)
{
    if (has_processes(device->unit) ||
        (state->faults.event_sets_hold_gpu && has_event_set(device->position)))
        return NVML_ERROR_IN_USE;
    return device->gpu->architecture < NVML_DEVICE_ARCH_HOPPER ? NVML_ERROR_RESET_REQUIRED
                                                               : NVML_SUCCESS;
}

/* A test that switches the mode off in the state only hides the instances. */
static void forget_instances(int gpu)
{
    FOR_EACH(mig, mig_devices)
        if (mig->gpu == gpu)
            state_set(&SERIAL(mig_devices, mig), 0);
    FOR_EACH(instance, gpu_instances)
        if (instance->gpu == gpu)
            state_set(&SERIAL(gpu_instances, instance), 0);
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t handle, unsigned mode, nvmlReturn_t *activation)
{
    RESOLVE_MIG_CAPABLE(handle);
    REQUIRE(mode <= NVML_DEVICE_MIG_ENABLE && activation, NVML_ERROR_INVALID_ARGUMENT);
    LOCK_BOOKS();
    const struct gpu *gpu = device.gpu;
    bool changes = mode != gpu->mig_enabled;
    FOR_EACH(instance, gpu_instances)
        if (changes && gpu->mig_enabled && instance->gpu == device.position)
            return *activation = NVML_ERROR_IN_USE;
    *activation = changes ? activation_status(&device) : NVML_SUCCESS;
    REQUIRE(state_set(&gpu->mig_change_pending, *activation != NVML_SUCCESS),
            NVML_ERROR_NO_PERMISSION);
    if (changes && *activation == NVML_SUCCESS) {
        forget_instances(device.position);
        state_set(&gpu->mig_enabled, mode);
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *count)
{
    RESOLVE(handle);
    const struct mig_profile *whole = largest_profile(device.gpu);
    return ANSWER(count, whole && device.gpu->mig_enabled ? whole->slices : 0);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned index,
                                                 nvmlDevice_t *found)
{
    RESOLVE(handle);
    REQUIRE(device.gpu->mig_capable, NVML_ERROR_NOT_SUPPORTED);
    LOCK_BOOKS();
    FOR_EACH(mig, mig_devices)
        if (device.gpu->mig_enabled && mig->gpu == device.position && index-- == 0)
            return ANSWER(found, mig_handle(mig));
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t handle, unsigned *is_mig)
{
    RESOLVE(handle);
    return ANSWER(is_mig, device.mig != NULL);
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t handle, nvmlDevice_t *parent)
{
    RESOLVE(handle);
    REQUIRE(device.mig, NVML_ERROR_INVALID_ARGUMENT);
    return answer_handle(parent, device.gpu);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t handle, unsigned *id)
{
    RESOLVE(handle);
    REQUIRE(device.mig, NVML_ERROR_NOT_SUPPORTED);
    return ANSWER(id, device.mig->gpu_instance_id);
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t handle, unsigned *id)
{
    RESOLVE(handle);
    REQUIRE(device.mig, NVML_ERROR_NOT_SUPPORTED);
    return ANSWER(id, device.mig->compute_instance_id);
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t handle, nvmlDeviceAttributes_t *attributes)
{
    RESOLVE(handle);
    REQUIRE(device.mig, NVML_ERROR_NOT_SUPPORTED);
    const struct mig_device *mig = device.mig;
    const struct mig_profile *profile = profile_by_id(device.gpu, mig->profile_id);
    *attributes = (nvmlDeviceAttributes_t){
        .multiprocessorCount = mig->multiprocessors,
        .sharedCopyEngineCount = profile ? profile->copy_engines : mig->slices,
        .sharedDecoderCount = mig->decoders,
        .sharedJpegCount = mig->jpeg_engines,
        .sharedOfaCount = mig->ofa_engines,
        .gpuInstanceSliceCount = profile ? profile->slices : mig->slices,
        .computeInstanceSliceCount = mig->slices,
        .memorySizeMB = mig->memory_mib,
    };
    return NVML_SUCCESS;
}
