/* libnvidia-ml: sessions, GPUs and their processes. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cgroup_limits.h"
#include "nvml_handles.h"

#define NVIDIA_PCI_VENDOR 0x10de
#define PID_MAX_LIMIT (1 << 22)
#define SLOT_BITS 16

static pthread_mutex_t sessions_lock = PTHREAD_MUTEX_INITIALIZER;
int sessions;

static int64_t serial_at(enum handle_kind kind, int slot)
{
    bool is_instance = kind == GPU_INSTANCE_HANDLE;
    if (slot >= (is_instance ? MAX_GPU_INSTANCES : MAX_MIG_DEVICES))
        return 0;
    return (is_instance ? state->gpu_instances_serials : state->mig_devices_serials)[slot];
}

void *handle_for(enum handle_kind kind, int slot)
{
    return (void *)(((uintptr_t)kind << SERIAL_BITS | serial_at(kind, slot)) << SLOT_BITS | slot);
}

int slot_of(enum handle_kind kind, const void *handle)
{
    int slot = (uintptr_t)handle % (1 << SLOT_BITS);
    return serial_at(kind, slot) && handle == handle_for(kind, slot) ? slot : -1;
}

nvmlDevice_t mig_handle(const struct mig_device *mig)
{
    return handle_for(MIG_DEVICE_HANDLE, mig - state->mig_devices);
}

nvmlReturn_t resolve(nvmlDevice_t handle, struct device *device)
{
    if (!sessions)
        return NVML_ERROR_UNINITIALIZED;
    uintptr_t address = (uintptr_t)handle;
    size_t gpu = (address - (uintptr_t)state->gpus) / sizeof *state->gpus;
    int mig = slot_of(MIG_DEVICE_HANDLE, handle);
    if (gpu >= MAX_GPUS && mig < 0)
        return NVML_ERROR_INVALID_ARGUMENT;
    device->mig = gpu < MAX_GPUS ? NULL : &state->mig_devices[mig];
    device->position = device->mig ? (int)device->mig->gpu : (int)gpu;
    device->unit = device->mig ? unit_of(device->mig) : (int)gpu;
    device->gpu = &state->gpus[device->position];
    if (state->faults.driver_not_loaded)
        return NVML_ERROR_DRIVER_NOT_LOADED;
    return device->gpu->lost || device->gpu->removed ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

static nvmlReturn_t answer_text(char *buffer, unsigned size, const char *text)
{
    REQUIRE(strlen(text) < size, NVML_ERROR_INSUFFICIENT_SIZE);
    strcpy(buffer, text);
    return NVML_SUCCESS;
}

nvmlReturn_t answer_handle(nvmlDevice_t *handle, const void *entry)
{
    RESOLVE((nvmlDevice_t)entry);
    return ANSWER(handle, (nvmlDevice_t)entry);
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
    (void)flags;
    pthread_mutex_lock(&sessions_lock);
    bool loaded = state_open_beside(&sessions) && !state->faults.driver_not_loaded;
    while (state->faults.nvml_start_hangs)
        usleep(LOOK_EVERY_US);
    if (loaded)
        sessions++;
    else if (!sessions)
        state_close();
    pthread_mutex_unlock(&sessions_lock);
    return loaded ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED;
}

nvmlReturn_t nvmlInit_v2(void)
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlShutdown(void)
{
    pthread_mutex_lock(&sessions_lock);
    bool was_open = sessions > 0;
    if (was_open && --sessions == 0)
        state_close();
    pthread_mutex_unlock(&sessions_lock);
    return was_open ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
    switch (result) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
    case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
    case NVML_ERROR_NOT_FOUND: return "Not Found";
    case NVML_ERROR_INSUFFICIENT_SIZE: return "Insufficient Size";
    case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_ERROR_TIMEOUT: return "Timeout";
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_RESET_REQUIRED: return "GPU requires reset";
    case NVML_ERROR_IN_USE: return "In use by another client";
    case NVML_ERROR_INSUFFICIENT_RESOURCES: return "Insufficient Resources";
    case NVML_ERROR_FUNCTION_NOT_FOUND: return "Function Not Found";
    case NVML_ERROR_OPERATING_SYSTEM: return "The operating system has blocked the request.";
    default: return "Unknown Error";
    }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size)
{
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    return answer_text(version, size, state->driver_version);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version)
{
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    return ANSWER(version, state->cuda_version);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    return nvmlSystemGetCudaDriverVersion(version);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    int positions[MAX_GPUS];
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    return ANSWER(count, accessible_gpus(positions));
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *handle)
{
    int positions[MAX_GPUS];
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    REQUIRE(index < (unsigned)accessible_gpus(positions), NVML_ERROR_INVALID_ARGUMENT);
    return answer_handle(handle, &state->gpus[positions[index]]);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *handle)
{
    int positions[MAX_GPUS];
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    for (int i = accessible_gpus(positions); i-- > 0;)
        if (strcmp(state->gpus[positions[i]].uuid, uuid) == 0)
            return answer_handle(handle, &state->gpus[positions[i]]);
    FOR_EACH(mig, mig_devices)
        if (strcmp(mig->uuid, uuid) == 0)
            return answer_handle(handle, mig_handle(mig));
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t handle, unsigned *index)
{
    int positions[MAX_GPUS];
    RESOLVE(handle);
    return ANSWER(index, find_gpu(device.gpu->uuid, positions, accessible_gpus(positions)));
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *name, unsigned size)
{
    char mig_name[NVML_DEVICE_NAME_V2_BUFFER_SIZE];
    RESOLVE(handle);
    if (!device.mig)
        return answer_text(name, size, device.gpu->name);
    snprintf(mig_name, sizeof mig_name, "%s MIG %s", device.gpu->name, device.mig->profile);
    if (state->faults.mig_name_lacks_suffix)
        *strchrnul(mig_name, '+') = '\0';
    return answer_text(name, size, mig_name);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *uuid, unsigned size)
{
    RESOLVE(handle);
    return answer_text(uuid, size, device.mig ? device.mig->uuid : device.gpu->uuid);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t handle, unsigned *minor)
{
    RESOLVE(handle);
    return ANSWER(minor, device.gpu->minor);
}

nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t handle, nvmlBrandType_t *brand)
{
    RESOLVE(handle);
    return ANSWER(brand, device.gpu->brand);
}

nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t handle, nvmlDeviceArchitecture_t *architecture)
{
    RESOLVE(handle);
    return ANSWER(architecture, device.gpu->architecture);
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t handle, int *major, int *minor)
{
    RESOLVE(handle);
    *major = device.gpu->capability_major;
    return ANSWER(minor, device.gpu->capability_minor);
}

nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t handle, unsigned *node)
{
    RESOLVE(handle);
    REQUIRE(device.gpu->numa_node >= 0, NVML_ERROR_NOT_SUPPORTED);
    return ANSWER(node, device.gpu->numa_node);
}

nvmlReturn_t nvmlDeviceGetAddressingMode(nvmlDevice_t handle, nvmlDeviceAddressingMode_t *mode)
{
    RESOLVE(handle);
    REQUIRE(device.gpu->architecture >= NVML_DEVICE_ARCH_TURING, NVML_ERROR_NOT_SUPPORTED);
    return ANSWER(&mode->value, device.gpu->addressing_mode);
}

nvmlReturn_t nvmlDeviceGetVirtualizationMode(nvmlDevice_t handle, nvmlGpuVirtualizationMode_t *mode)
{
    RESOLVE(handle);
    return ANSWER(mode, device.gpu->is_vgpu ? NVML_GPU_VIRTUALIZATION_MODE_VGPU
                                            : NVML_GPU_VIRTUALIZATION_MODE_NONE);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t handle, nvmlPciInfo_t *pci)
{
    RESOLVE(handle);
    *pci = (nvmlPciInfo_t){
        .bus = device.gpu->pci_bus,
        .pciDeviceId = device.gpu->pci_device_id << 16 | NVIDIA_PCI_VENDOR,
    };
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", pci->bus);
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", pci->bus);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory)
{
    RESOLVE(handle);
    memory->total = memory_of(device.unit);
    REQUIRE(memory->total, NVML_ERROR_NOT_SUPPORTED); /* a GPU that shares the host's memory */
    memory->free = gpu_free_bytes(device.unit);
    /* A GPU's own handle covers all its MIG devices. */
    FOR_EACH(mig, mig_devices)
        if (!device.mig && mig->gpu == device.position)
            memory->free -= memory_of(unit_of(mig)) - gpu_free_bytes(unit_of(mig));
    return ANSWER(&memory->used, memory->total - memory->free);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory)
{
    nvmlMemory_t v1;
    REQUIRE(memory->version == nvmlMemory_v2, NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    nvmlReturn_t result = nvmlDeviceGetMemoryInfo(handle, &v1);
    REQUIRE(result == NVML_SUCCESS, result);
    RESOLVE(handle);
    uint64_t unused = v1.free, total = v1.total;
    cap_memory_info(device.unit, &unused, &total);
    *memory = (nvmlMemory_v2_t){
        .version = nvmlMemory_v2, .total = total, .free = unused, .used = total - unused};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t *mode)
{
    RESOLVE(handle);
    if (device.gpu->compute_mode_crashes)
        raise(SIGSEGV);
    while (device.gpu->compute_mode_hangs)
        usleep(LOOK_EVERY_US);
    return ANSWER(mode, device.gpu->compute_mode);
}

nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t mode)
{
    RESOLVE(handle);
    REQUIRE(mode < NVML_COMPUTEMODE_COUNT, NVML_ERROR_INVALID_ARGUMENT);
    if (state->faults.compute_mode_unsupported || device.gpu->mig_enabled ||
        mode == NVML_COMPUTEMODE_EXCLUSIVE_THREAD)
        return NVML_ERROR_NOT_SUPPORTED;
    return state_set(&device.gpu->compute_mode, mode) ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION;
}

static nvmlReturn_t list_processes(nvmlDevice_t handle, enum context_kind kind, unsigned *count,
                                   nvmlProcessInfo_t *infos)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    RESOLVE(handle);
    REQUIRE(!state->faults.process_calls_missing, NVML_ERROR_FUNCTION_NOT_FOUND);
    unsigned room = *count;
    pid_t shift = state->faults.pids_of_another_namespace ? PID_MAX_LIMIT : 0;
    *count = 0;
    if (kind == CONTEXT_MPS_CLIENT && state->faults.mps_clients_unlisted)
        return NVML_SUCCESS;
    for (int unit = 0; unit < MAX_UNITS; unit++) {
        /* A GPU's own handle covers all its MIG devices. */
        if (!serial_of(unit) || (device.mig ? unit != device.unit : gpu_of(unit) != device.gpu))
            continue;
        const struct mig_device *mig = mig_of(unit);
        for (int i = 0, found = gpu_processes(unit, kind, processes); i < found; i++, ++*count)
            if (*count < room)
                infos[*count] = (nvmlProcessInfo_t){
                    .pid = processes[i].pid + shift,
                    .usedGpuMemory = processes[i].bytes,
                    .gpuInstanceId = mig ? mig->gpu_instance_id : NO_INSTANCE,
                    .computeInstanceId = mig ? mig->compute_instance_id : NO_INSTANCE,
                };
    }
    return *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

/* Both versions take the same struct. */
#define PROCESS_CALLS(name, kind)                                                          \
    nvmlReturn_t name##_v2(nvmlDevice_t handle, unsigned *count, nvmlProcessInfo_t *infos) \
    {                                                                                      \
        return list_processes(handle, kind, count, infos);                                 \
    }                                                                                      \
    nvmlReturn_t name##_v3(nvmlDevice_t handle, unsigned *count, nvmlProcessInfo_t *infos) \
    {                                                                                      \
        REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);                                       \
        REQUIRE(!state->faults.process_calls_v3_missing, NVML_ERROR_FUNCTION_NOT_FOUND);   \
        return list_processes(handle, kind, count, infos);                                 \
    }

PROCESS_CALLS(nvmlDeviceGetComputeRunningProcesses, CONTEXT_DIRECT)
PROCESS_CALLS(nvmlDeviceGetMPSComputeRunningProcesses, CONTEXT_MPS_CLIENT)
PROCESS_CALLS(nvmlDeviceGetGraphicsRunningProcesses, CONTEXT_GRAPHICS)
