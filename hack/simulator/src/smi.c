/* nvidia-smi: a summary, -L, -c and compute-policy. */
#include <dlfcn.h>
#include <nvml.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "state.h"

#define EXIT_BAD_ARGUMENT 2
#define EXIT_NO_LIBRARY 12
/* nvidia-smi's other exit statuses are NVML's return codes. */

#define NVML(function) ((__typeof__(&function))dlsym(libnvml, #function))

static const char *const compute_modes[] = {"DEFAULT", "EXCLUSIVE_THREAD", "PROHIBITED",
                                            "EXCLUSIVE_PROCESS"};
static const char *const mode_labels[] = {"Default", "E. Thread", "Prohibited", "E. Process"};
static const char *const time_slices[] = {"Default", "Short", "Medium", "Long"};

static void *libnvml;
static int new_value;

struct device {
    int index;
    const struct gpu *gpu;
    nvmlDevice_t handle;
    nvmlPciInfo_t pci;
};

typedef nvmlReturn_t action(const struct device *device);

static nvmlReturn_t list(const struct device *device)
{
    printf("GPU %d: %s (UUID: %s)\n", device->index, device->gpu->name, device->gpu->uuid);
    int index = 0;
    FOR_EACH(mig, mig_devices)
        if (device->gpu->mig_enabled && &state->gpus[mig->gpu] == device->gpu)
            printf("  MIG %-11s Device %2d: (UUID: %s)\n", mig->profile, index++, mig->uuid);
    return NVML_SUCCESS;
}

static nvmlReturn_t summarize(const struct device *device)
{
    nvmlMemory_t memory = {0};
    NVML(nvmlDeviceGetMemoryInfo)(device->handle, &memory);
    printf("| %3d  %-22s | %s | %6lluMiB / %6lluMiB | %10s |\n", device->index, device->gpu->name,
           device->pci.busId, memory.used / MIB, memory.total / MIB,
           mode_labels[device->gpu->compute_mode]);
    return NVML_SUCCESS;
}

static nvmlReturn_t set_compute_mode(const struct device *device)
{
    nvmlReturn_t result = NVML(nvmlDeviceSetComputeMode)(device->handle, new_value);
    if (result == NVML_SUCCESS)
        printf("Set compute mode to %s for GPU %s.\n", compute_modes[new_value], device->pci.busId);
    else if (result == NVML_ERROR_NOT_SUPPORTED)
        printf("Setting compute mode to %s is not supported.\n", compute_modes[new_value]);
    else
        printf("Unable to set the compute mode for GPU %s: %s\n", device->pci.busId,
               NVML(nvmlErrorString)(result));
    return result;
}

/* NVML has no public call for the time slice. */
static nvmlReturn_t set_time_slice(const struct device *device)
{
    nvmlReturn_t result = NVML_SUCCESS;
    if (state->faults.time_slice_unsupported || device->gpu->mig_enabled)
        result = NVML_ERROR_NOT_SUPPORTED;
    else if (!state_set(&device->gpu->time_slice, new_value))
        result = NVML_ERROR_NO_PERMISSION;

    const char *reason = NVML(nvmlErrorString)(result), *name = time_slices[new_value];
    if (result == NVML_SUCCESS)
        printf("Successfully set timeslice policy with value %s for GPU %d\n", name, device->index);
    else
        printf("Failed to set timeslice policy with value %s for GPU %d : %s\n"
               "Failed to set timeslice for requested devices : %s\n",
               name, device->index, reason, reason);
    return result;
}

static nvmlReturn_t show_time_slice(const struct device *device)
{
    if (state->faults.time_slice_unsupported) {
        printf("Failed to get compute policies for GPU %d : Not Supported\n", device->index);
        return NVML_ERROR_NOT_SUPPORTED;
    }
    printf("| %3d     Timeslice      %-12s |\n", device->index,
           time_slices[device->gpu->time_slice]);
    return NVML_SUCCESS;
}

static void print_heading(action *act)
{
    if (act == summarize)
        printf("| NVIDIA-SMI %s    Driver Version: %s    CUDA Version: %d.%d\n"
               "| GPU  %-22s | %-16s | %21s | Compute M. |\n",
               state->driver_version, state->driver_version, (int)state->cuda_version / 1000,
               (int)state->cuda_version % 1000 / 10, "Name", "Bus-Id", "Memory-Usage");
    if (act == show_time_slice)
        puts("+-------------------------------------+\n"
             "| GPU compute policies:               |\n"
             "| GPU     Name           Value        |\n"
             "|=====================================|");
}

static _Noreturn void fail(int status, const char *message)
{
    puts(message);
    exit(status);
}

static _Noreturn void reject_arguments(void)
{
    fail(EXIT_BAD_ARGUMENT, "Invalid combination of input arguments.");
}

/* One of four values, by number or by name. */
static int choice(const char *text, const char *const names[4])
{
    for (int i = 0; i < 4; i++)
        if ((text[0] == '0' + i && !text[1]) || (names && strcmp(text, names[i]) == 0))
            return i;
    reject_arguments();
}

/* The value of the option at *argument, as `-x V`, `--long V` or `--long=V`; else NULL. */
static char *option_value(char ***argument, const char *short_name, const char *long_name)
{
    char *option = **argument;
    size_t length = strlen(long_name);
    if (strncmp(option, long_name, length) == 0 && option[length] == '=')
        return option + length + 1;
    if (strcmp(option, long_name) != 0 && strcmp(option, short_name) != 0)
        return NULL;
    if (!*++*argument)
        reject_arguments();
    return **argument;
}

static action *parse(char **argument, char **ids)
{
    bool is_policy = *argument && strcmp(*argument, "compute-policy") == 0;
    action *act = is_policy ? NULL : summarize;
    for (argument += is_policy; *argument; argument++) {
        char *value;
        if ((value = option_value(&argument, "-i", "--id"))) {
            *ids = value;
        } else if (is_policy && (value = option_value(&argument, "", "--set-timeslice"))) {
            new_value = choice(value, NULL);
            act = set_time_slice;
        } else if (!is_policy && (value = option_value(&argument, "-c", "--compute-mode"))) {
            new_value = choice(value, compute_modes);
            act = set_compute_mode;
        } else if (is_policy && (!strcmp(*argument, "-l") || !strcmp(*argument, "--list"))) {
            act = show_time_slice;
        } else if (!is_policy && (!strcmp(*argument, "-L") || !strcmp(*argument, "--list-gpus"))) {
            act = list;
        } else {
            reject_arguments();
        }
    }
    if (!act)
        reject_arguments();
    return act;
}

static void open_driver(void)
{
    libnvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!libnvml)
        fail(EXIT_NO_LIBRARY, "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system.");
    if (NVML(nvmlInit_v2)() != NVML_SUCCESS || !state_open_beside(NVML(nvmlInit_v2)))
        fail(NVML_ERROR_DRIVER_NOT_LOADED,
             "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
    if (state->faults.nvidia_smi_crashes)
        raise(SIGSEGV);
    if (state->faults.nvidia_smi_hangs)
        for (;;)
            pause();
}

/* A bit for each index that the comma-separated ids name; all of them when there are no ids. */
static uint64_t select_gpus(char *ids, const int *positions, int count)
{
    uint64_t selected = ids ? 0 : (1ULL << count) - 1;
    for (char *id; (id = strsep(&ids, ","));) {
        int index = find_gpu(id, positions, count);
        if (index < 0)
            return 0;
        selected |= 1ULL << index;
    }
    return selected;
}

int main(int argc, char **argv)
{
    (void)argc;
    char *ids = NULL;
    int positions[MAX_GPUS], status = 0;
    open_driver();
    action *act = parse(argv + 1, &ids);
    int count = accessible_gpus(positions);
    uint64_t selected = select_gpus(ids, positions, count);
    if (!selected)
        fail(NVML_ERROR_NOT_FOUND, "No devices were found");

    print_heading(act);
    for (int index = 0; index < count; index++) {
        if (!(selected >> index & 1))
            continue;
        struct device device = {.index = index, .gpu = &state->gpus[positions[index]]};
        nvmlReturn_t result = NVML(nvmlDeviceGetHandleByIndex_v2)(index, &device.handle);
        if (result == NVML_SUCCESS) {
            NVML(nvmlDeviceGetPciInfo_v3)(device.handle, &device.pci);
            result = act(&device);
        } else {
            printf("Unable to determine the device handle for GPU%d: %s\n", index,
                   NVML(nvmlErrorString)(result));
        }
        /* nvidia-smi treats "Not Supported" as a warning. */
        if (result != NVML_SUCCESS && result != NVML_ERROR_NOT_SUPPORTED)
            status = result;
    }
    return status;
}
