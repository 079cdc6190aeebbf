#include "state.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define STATE_FILE "libnvidia-state.so.1"
/* Present in a driver root, but not among the files that a container is given. */
#define NODE_MARKER "simulated-node"

static struct state no_state;
const struct state *state = &no_state;
int state_fd = -1;

static char state_path[PATH_MAX];
static bool in_container;

static bool exists_beside(const char *library, const char *name, char path[PATH_MAX])
{
    const char *slash = strrchr(library, '/');
    int directory_length = slash ? slash - library + 1 : 0;
    snprintf(path, PATH_MAX, "%.*s%s", directory_length, library, name);
    return access(path, F_OK) == 0;
}

/* The path as loaded comes first: below /proc/1/root, realpath() leads to the wrong root. */
static bool locate(const char *library)
{
    char resolved[PATH_MAX], marker[PATH_MAX];
    const char *views[] = {library, realpath(library, resolved) ? resolved : library};

    in_container = false;
    for (size_t i = 0; i < LENGTH(views); i++)
        if (exists_beside(views[i], NODE_MARKER, marker))
            return exists_beside(views[i], STATE_FILE, state_path);
    in_container = true;
    return exists_beside(library, STATE_FILE, state_path);
}

bool state_open_beside(const void *symbol)
{
    Dl_info library;
    if (state_fd >= 0)
        return true;
    if (!dladdr(symbol, &library) || !locate(library.dli_fname))
        return false;
    int fd = open(state_path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    void *mapping = mmap(NULL, sizeof *state, PROT_READ, MAP_SHARED, fd, STATE_OFFSET);
    if (mapping == MAP_FAILED) {
        close(fd);
        return false;
    }
    state = mapping;
    state_fd = fd;
    return true;
}

void state_close(void)
{
    if (state_fd < 0)
        return;
    void *mapping = (void *)state;
    state = &no_state;
    munmap(mapping, sizeof *state);
    close(state_fd);
    state_fd = -1;
}

bool state_set(const int64_t *field, int64_t value)
{
    return state_write(field, &value, sizeof value);
}

bool state_write(const void *field, const void *value, size_t size)
{
    int fd = open(state_path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    off_t offset = STATE_OFFSET + ((const char *)field - (const char *)state);
    bool written = pwrite(fd, value, size, offset) == (ssize_t)size;
    close(fd);
    return written;
}

/* access() obeys the device cgroup, and unlike open() it needs no kernel driver. */
static bool has_device_nodes(const struct gpu *gpu)
{
    char node[32];
    snprintf(node, sizeof node, "/dev/nvidia%d", (int)gpu->minor);
    return access("/dev/nvidiactl", R_OK | W_OK) == 0 && access(node, R_OK | W_OK) == 0;
}

int accessible_gpus(int positions[MAX_GPUS])
{
    int count = 0;
    for (int i = 0; i < state->gpus_count; i++)
        if (!state->gpus[i].removed && (!in_container || has_device_nodes(&state->gpus[i])))
            positions[count++] = i;
    return count;
}

const struct mig_device *mig_of(int unit)
{
    return unit < MAX_GPUS ? NULL : &state->mig_devices[unit - MAX_GPUS];
}

int unit_of(const struct mig_device *mig)
{
    return MAX_GPUS + (mig - state->mig_devices);
}

int64_t serial_of(int unit)
{
    return mig_of(unit) ? SERIAL(mig_devices, mig_of(unit)) : unit < state->gpus_count;
}

const struct gpu *gpu_of(int unit)
{
    return &state->gpus[mig_of(unit) ? mig_of(unit)->gpu : unit];
}

const char *uuid_of(int unit)
{
    return mig_of(unit) ? mig_of(unit)->uuid : gpu_of(unit)->uuid;
}

uint64_t memory_of(int unit)
{
    return (mig_of(unit) ? mig_of(unit)->memory_mib : gpu_of(unit)->memory_mib) * MIB;
}

static bool has_capability(int minor)
{
    char node[64];
    snprintf(node, sizeof node, "/dev/nvidia-caps/nvidia-cap%d", minor);
    return access(node, R_OK) == 0;
}

/* Two global capabilities, then 15 GPU instances per GPU, each followed by 8 compute instances. */
static bool has_capabilities(const struct mig_device *mig)
{
    int instance = 3 + (state->gpus[mig->gpu].minor * 15 + mig->gpu_instance_id) * 9;
    return has_capability(instance) && has_capability(instance + 1 + mig->compute_instance_id);
}

int accessible_units(int units[MAX_UNITS])
{
    int positions[MAX_GPUS], gpu_count = accessible_gpus(positions), count = 0;
    for (int i = 0; i < gpu_count; i++) {
        bool is_divided = state->gpus[positions[i]].mig_enabled;
        if (!is_divided)
            units[count++] = positions[i];
        FOR_EACH(mig, mig_devices)
            if (is_divided && mig->gpu == positions[i] && (!in_container || has_capabilities(mig)))
                units[count++] = unit_of(mig);
    }
    return count;
}

int find_gpu(const char *name, const int *positions, int count)
{
    char *end;
    long index = strtol(name, &end, 10);
    if (end != name && !*end)
        return index >= 0 && index < count ? index : -1;
    for (int i = 0; i < count && strlen(name) > strlen("GPU-"); i++)
        if (strncmp(uuid_of(positions[i]), name, strlen(name)) == 0)
            return i;
    return -1;
}

static int choose_by_environment(int *positions, int count)
{
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable)
        return count;

    char list[4096], *rest = list, *name;
    int chosen[MAX_GPUS], chosen_count = 0;
    snprintf(list, sizeof list, "%s", variable);
    while (chosen_count < MAX_GPUS && (name = strsep(&rest, ","))) {
        int index = find_gpu(name, positions, count);
        if (index < 0)
            break; /* CUDA ignores everything from the first bad entry on */
        chosen[chosen_count++] = positions[index];
    }
    memcpy(positions, chosen, chosen_count * sizeof *chosen);
    return chosen_count;
}

int apply_cuda_visible_devices(int *units, int count)
{
    count = choose_by_environment(units, count);
    /* A process that sees a MIG device gets the first one, and nothing else. */
    for (int i = 0; i < count; i++)
        if (mig_of(units[i])) {
            units[0] = units[i];
            return 1;
        }
    return count;
}
