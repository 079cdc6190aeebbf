/* libcuda, for one thread with at most one context per device. Memory is only counted. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cgroup_limits.h"
#include "cuda_api.h"
#include "mps.h"

#define MAX_ALLOCATIONS 4096
#define WORK_US 50000
#define EVICTION_WAIT_MS 2000
#define RETRY_EVERY_MS 10

static struct device {
    int gpu; /* a unit */
    int64_t serial;
    int server_index;
    uint64_t memory_limit; /* 0: none */
    bool has_context;
    struct context context;
} devices[MAX_GPUS], *current;

/* A device pointer is a position in this table, plus one. */
static struct allocation {
    struct device *device;
    uint64_t bytes;
    int64_t account;
} allocations[MAX_ALLOCATIONS];

static int device_count;
static double thread_percentage = 100;
static int daemon_fd = -1;
static uint64_t server_key;
static bool has_work;
static CUresult health = CUDA_ERROR_NOT_INITIALIZED;

#define REQUIRE(condition, error) \
    do {                          \
        if (!(condition))         \
            return error;         \
    } while (0)

static bool is_allocated(CUdeviceptr pointer)
{
    return pointer - 1 < MAX_ALLOCATIONS && allocations[pointer - 1].device;
}

static void release(struct allocation *allocation)
{
    release_memory(&allocation->device->context, allocation->bytes, allocation->account);
    allocation->device = NULL;
}

static void destroy_context(struct device *device)
{
    for (int i = 0; i < MAX_ALLOCATIONS; i++)
        if (allocations[i].device == device)
            release(&allocations[i]);
    context_destroy(&device->context);
    device->has_context = false;
    if (current == device)
        current = NULL;
}

/* An evicted client loses its memory. One that terminate_client ended keeps it until it exits. */
static void take_news(enum message_kind news)
{
    for (int i = 0; news == CLIENT_EVICTED && i < device_count; i++)
        if (devices[i].has_context)
            destroy_context(&devices[i]);
    if (news == CLIENT_TERMINATED || news == CLIENT_EVICTED)
        health = CUDA_ERROR_MPS_CLIENT_TERMINATED;
    else if (news == CLIENT_SERVER_FAULT)
        health = CUDA_ERROR_LAUNCH_FAILED;
    else if (news == CLIENT_SERVER_GONE)
        health = CUDA_ERROR_MPS_RPC_FAILURE;
}

static bool is_destroyed(const struct device *device)
{
    return serial_of(device->gpu) != device->serial;
}

/* The daemon says when a client is terminated or its server is gone. Its own death is harmless. */
static CUresult check_health(void)
{
    struct message message;
    while (!health && daemon_fd >= 0 && mps_receive(daemon_fd, &message, MSG_DONTWAIT))
        take_news(message.kind);
    if (!health && current && (gpu_of(current->gpu)->lost || is_destroyed(current)))
        health = CUDA_ERROR_UNKNOWN;
    return health;
}

#define REQUIRE_HEALTH() REQUIRE(!check_health(), health)
#define REQUIRE_DEVICE(device) \
    REQUIRE_HEALTH();          \
    REQUIRE(device >= 0 && device < device_count, CUDA_ERROR_INVALID_DEVICE)
#define REQUIRE_CONTEXT() \
    REQUIRE_HEALTH();     \
    REQUIRE(current, CUDA_ERROR_INVALID_CONTEXT)

static int index_of(int gpu, const int *positions, int count)
{
    for (int i = 0; i < count; i++)
        if (positions[i] == gpu)
            return i;
    return -1;
}

/* A client's environment may lower its limits but never raise them, except by a slip. */
static void lower_limits_from_environment(const int *positions)
{
    double percentage = atof(getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") ?: "0");
    if (percentage > 0 && percentage < thread_percentage)
        thread_percentage = percentage;

    char list[4096], *rest = list, *entry;
    snprintf(list, sizeof list, "%s", getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT") ?: "");
    while ((entry = strsep(&rest, ","))) {
        int index = find_gpu(strsep(&entry, "="), positions, device_count);
        if (entry && index < 0 && state->mps_v3) { /* as measured on driver 615 */
            for (int i = 0; i < device_count; i++)
                devices[i].memory_limit = 0;
            return;
        }
        uint64_t limit = entry && index >= 0 ? parse_memory_limit(entry) : 0;
        if (limit && limit < (devices[index].memory_limit ?: UINT64_MAX))
            devices[index].memory_limit = limit;
    }
}

/* Waits in the daemon's queue, for as long as it takes. */
static CUresult join_server(const int *accessible, int accessible_count)
{
    struct message message = {.kind = CLIENT_HELLO};
    if (!mps_send(daemon_fd, &message) || !mps_receive(daemon_fd, &message, 0))
        return CUDA_ERROR_MPS_CONNECTION_FAILED;
    REQUIRE(message.kind != CLIENT_SERVER_FAULT, CUDA_ERROR_MPS_SERVER_NOT_READY);
    REQUIRE(message.kind != CLIENT_NOT_PERMITTED, CUDA_ERROR_NOT_PERMITTED);
    REQUIRE(message.kind == CLIENT_ADMITTED, CUDA_ERROR_MPS_CONNECTION_FAILED);
    const struct server_offer *offer = &message.offer;
    REQUIRE(!offer->needs_shm || access(offer->shm_file, F_OK) == 0,
            CUDA_ERROR_MPS_CONNECTION_FAILED);

    int positions[MAX_GPUS], count = 0;
    for (int i = 0; i < offer->gpu_count; i++) {
        bool is_volta_or_newer = gpu_of(offer->gpus[i])->capability_major >= 7;
        REQUIRE(is_volta_or_newer || offer->uid == geteuid(), CUDA_ERROR_MPS_CONNECTION_FAILED);
        if (index_of(offer->gpus[i], accessible, accessible_count) >= 0)
            positions[count++] = offer->gpus[i];
    }
    device_count = apply_cuda_visible_devices(positions, count);
    for (int i = 0; i < device_count; i++) {
        devices[i].server_index = index_of(positions[i], offer->gpus, offer->gpu_count);
        devices[i].gpu = positions[i];
        devices[i].memory_limit = offer->limits.memory[devices[i].server_index];
    }
    server_key = text_key(offer->shm_file);
    thread_percentage = offer->limits.thread_percentage;
    lower_limits_from_environment(positions);
    return CUDA_SUCCESS;
}

static CUresult initialize(void)
{
    int positions[MAX_UNITS];
    REQUIRE(proc_is_own(), CUDA_ERROR_OPERATING_SYSTEM);
    state_open_beside(&health);
    int count = state->faults.driver_not_loaded ? 0 : accessible_units(positions);

    /* NVIDIA's library looks for a daemon with an empty connection, and fails open. */
    int probe = mps_connect("control");
    if (probe >= 0) {
        close(probe);
        daemon_fd = mps_connect("control");
        CUresult result = join_server(positions, count);
        REQUIRE(result == CUDA_SUCCESS, result);
    } else {
        device_count = apply_cuda_visible_devices(positions, count);
        for (int i = 0; i < device_count; i++)
            devices[i].gpu = positions[i];
    }
    for (int i = 0; i < device_count; i++)
        devices[i].serial = serial_of(devices[i].gpu);
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuInit(unsigned flags)
{
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    if (health == CUDA_ERROR_NOT_INITIALIZED)
        health = initialize();
    return health;
}

CUresult cuGetErrorName(CUresult result, const char **name)
{
#define NAME_CASE(constant, value) \
    case constant: *name = #constant; return CUDA_SUCCESS;
    switch (result) {
        CUDA_RESULTS(NAME_CASE)
    }
    *name = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    REQUIRE_HEALTH();
    *count = device_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    REQUIRE_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    REQUIRE_DEVICE(device);
    const char *digits = uuid_of(devices[device].gpu) + strlen("GPU");
    for (size_t i = 0; i < sizeof uuid->bytes; i++, digits += 2) {
        digits += *digits == '-';
        REQUIRE(sscanf(digits, "%2hhx", &uuid->bytes[i]) == 1, CUDA_ERROR_UNKNOWN);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, int attribute, CUdevice device)
{
    REQUIRE_DEVICE(device);
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CUDA_ERROR_INVALID_VALUE);
    /* A share is rounded down to whole pairs of multiprocessors, and is at least one pair. */
    int unit = devices[device].gpu;
    int all = mig_of(unit) ? mig_of(unit)->multiprocessors : gpu_of(unit)->multiprocessors;
    int pairs = all * thread_percentage / 200;
    *value = 2 * (pairs ?: 1);
    return CUDA_SUCCESS;
}

static enum context_result create_mps_context(struct device *device)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    int room = gpu_of(device->gpu)->capability_major >= 7 ? 48 : 16;
    for (int i = gpu_processes(device->gpu, CONTEXT_MPS_CLIENT, processes); i-- > 0;)
        room -= has_tag(processes[i].seat, server_key);
    REQUIRE(room > 0, CONTEXT_NO_SLOT);
    enum context_result result = context_create(&device->context, device->gpu, CONTEXT_MPS_CLIENT);
    if (result == CONTEXT_OK)
        context_tag(&device->context, server_key);
    return result;
}

static void set_work(bool in_flight)
{
    if (daemon_fd >= 0 && in_flight != has_work)
        mps_send(daemon_fd, &(struct message){.kind = in_flight ? CLIENT_BUSY : CLIENT_IDLE});
    has_work = in_flight;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    (void)flags;
    REQUIRE_DEVICE(device);
    struct device *chosen = &devices[device];
    REQUIRE(!chosen->has_context, CUDA_ERROR_INVALID_VALUE);
    bool uses_mps = daemon_fd >= 0;
    lock_books();
    enum context_result result = CONTEXT_GPU_BUSY;
    if (!is_destroyed(chosen))
        result = uses_mps ? create_mps_context(chosen)
                          : context_create(&chosen->context, chosen->gpu, CONTEXT_DIRECT);
    unlock_books();
    if (result != CONTEXT_OK)
        return uses_mps && result == CONTEXT_NO_SLOT ? CUDA_ERROR_MPS_MAX_CLIENTS_REACHED
                                                     : CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (uses_mps)
        mps_send(daemon_fd, &(struct message){.kind = CLIENT_USES_GPU,
                                              .gpu = chosen->server_index,
                                              .slot = chosen->context.seat % CONTEXT_SLOTS});
    chosen->has_context = true;
    *context = current = chosen;
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
    struct device *device = context;
    REQUIRE(device && device->has_context, CUDA_ERROR_INVALID_CONTEXT);
    set_work(false);
    destroy_context(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    REQUIRE_CONTEXT();
    set_work(false);
    return CUDA_SUCCESS;
}

/* Work is in flight until the process waits for it. More of it blocks, as on a full queue. */
CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, size_t bytes, CUstream stream)
{
    (void)value, (void)stream;
    REQUIRE_CONTEXT();
    REQUIRE(is_allocated(pointer) && bytes <= allocations[pointer - 1].bytes,
            CUDA_ERROR_INVALID_VALUE);
    if (has_work)
        usleep(WORK_US);
    set_work(true);
    return CUDA_SUCCESS;
}

static uint64_t room_in_mps_limit(const struct device *device)
{
    return device->memory_limit ? device->memory_limit - device->context.bytes : UINT64_MAX;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    REQUIRE_CONTEXT();
    uint64_t unused = gpu_free_bytes(current->gpu), total = memory_of(current->gpu);
    cap_memory_info(current->gpu, &unused, &total);
    *free_bytes = unused < room_in_mps_limit(current) ? unused : room_in_mps_limit(current);
    *total_bytes = total;
    return CUDA_SUCCESS;
}

/* Ask the server to end one borrower, and wait for its memory. False if it has none. */
static bool evict_borrower(void)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    struct message message = {.kind = CLIENT_WANTS_MEMORY, .gpu = current->server_index};
    for (int i = gpu_processes(current->gpu, CONTEXT_MPS_CLIENT, processes); i-- > 0;)
        message.borrowers[processes[i].seat % CONTEXT_SLOTS] =
            is_borrowing(current->gpu, &processes[i]);

    uint64_t unused = gpu_free_bytes(current->gpu);
    if (!mps_send(daemon_fd, &message) ||
        poll(&(struct pollfd){.fd = daemon_fd, .events = POLLIN}, 1, EVICTION_WAIT_MS) <= 0 ||
        !mps_receive(daemon_fd, &message, 0))
        return false;
    take_news(message.kind);
    for (int waited = 0; message.kind == CLIENT_MAY_RETRY && waited < EVICTION_WAIT_MS;
         waited += RETRY_EVERY_MS) {
        usleep(RETRY_EVERY_MS * 1000);
        if (gpu_free_bytes(current->gpu) > unused)
            return true;
    }
    return false;
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes)
{
    REQUIRE_CONTEXT();
    REQUIRE(bytes > 0, CUDA_ERROR_INVALID_VALUE);
    int slot = 0;
    while (slot < MAX_ALLOCATIONS && allocations[slot].device)
        slot++;
    REQUIRE(slot < MAX_ALLOCATIONS, CUDA_ERROR_OUT_OF_MEMORY);
    REQUIRE(bytes <= room_in_mps_limit(current), CUDA_ERROR_OUT_OF_MEMORY);
    int64_t account;
    while (take_memory(&current->context, bytes, &account) != CONTEXT_OK)
        if (daemon_fd < 0 || !is_guaranteed(current->gpu, bytes) || !evict_borrower())
            return health ?: CUDA_ERROR_OUT_OF_MEMORY;
    allocations[slot] = (struct allocation){current, bytes, account};
    *pointer = slot + 1;
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr pointer)
{
    REQUIRE_HEALTH();
    REQUIRE(is_allocated(pointer), CUDA_ERROR_INVALID_VALUE);
    release(&allocations[pointer - 1]);
    return CUDA_SUCCESS;
}
