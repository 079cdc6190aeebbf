/* libnvidia-ml: Xid events, ECC counts and the recovery action. */
#include <stdlib.h>
#include <unistd.h>

#include "contexts.h"
#include "nvml_handles.h"

#define LOOK_EVERY_MS 50

struct nvmlEventSet_st {
    bool is_registered[MAX_GPUS];
    int64_t heard_from[MAX_GPUS]; /* positions in state->xids: earlier ones were not recorded */
    int64_t next;
    unsigned number;
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    static _Atomic unsigned created;
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    REQUIRE((*set = calloc(1, sizeof **set)), NVML_ERROR_UNKNOWN);
    return ANSWER(&(*set)->number, created++);
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    for (int gpu = 0; set && gpu < state->gpus_count; gpu++)
        mark_event_set(gpu, set->number, false);
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t handle, unsigned long long types,
                                      nvmlEventSet_t set)
{
    RESOLVE(handle);
    REQUIRE(set, NVML_ERROR_INVALID_ARGUMENT);
    REQUIRE(!device.mig && !state->faults.events_unsupported, NVML_ERROR_NOT_SUPPORTED);
    mark_event_set(device.position, set->number, true);
    if (types & nvmlEventTypeXidCriticalError && !set->is_registered[device.position]) {
        set->is_registered[device.position] = true;
        set->heard_from[device.position] = state->xids_count;
    }
    return NVML_SUCCESS;
}

static nvmlReturn_t take_event(nvmlEventSet_t set, nvmlEventData_t *event)
{
    while (set->next < state->xids_count) {
        const struct xid *xid = &state->xids[set->next++];
        if (set->is_registered[xid->gpu] && set->next > set->heard_from[xid->gpu]) {
            *event = (nvmlEventData_t){
                .device = (nvmlDevice_t)&state->gpus[xid->gpu],
                .eventType = nvmlEventTypeXidCriticalError,
                .eventData = xid->number,
                .gpuInstanceId = xid->gpu_instance_id,
                .computeInstanceId = xid->compute_instance_id,
            };
            return NVML_SUCCESS;
        }
    }
    for (int i = 0; i < state->gpus_count; i++)
        if (set->is_registered[i] && (state->gpus[i].lost || state->gpus[i].removed))
            return NVML_ERROR_GPU_IS_LOST;
    return NVML_ERROR_TIMEOUT;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms)
{
    REQUIRE(sessions, NVML_ERROR_UNINITIALIZED);
    REQUIRE(set && event, NVML_ERROR_INVALID_ARGUMENT);
    for (unsigned waited = 0;; waited += LOOK_EVERY_MS) {
        nvmlReturn_t result = take_event(set, event);
        if (result != NVML_ERROR_TIMEOUT || waited >= timeout_ms)
            return result;
        usleep(LOOK_EVERY_MS * 1000);
    }
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t handle, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *count)
{
    RESOLVE(handle);
    REQUIRE(!device.mig && !state->faults.ecc_unsupported, NVML_ERROR_NOT_SUPPORTED);
    REQUIRE(counter == NVML_VOLATILE_ECC, NVML_ERROR_NOT_SUPPORTED);
    bool is_uncorrected = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED;
    return ANSWER(count, is_uncorrected ? device.gpu->uncorrected_ecc_errors : 0);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t handle, int count, nvmlFieldValue_t *fields)
{
    RESOLVE(handle);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        bool is_known = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION &&
                        !state->faults.recovery_action_unsupported;
        field->nvmlReturn = is_known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        field->value.uiVal = is_known ? device.gpu->recovery_action : 0;
    }
    return NVML_SUCCESS;
}
