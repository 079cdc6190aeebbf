#include "contexts.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define SLOT_SIZE ((off_t)1 << 40) /* more than any GPU's memory */
#define SEATS_PER_GPU (CONTEXT_KINDS * CONTEXT_SLOTS)
#define FIRST_EVENT_SET ((off_t)1 << 60)
#define EVENT_SETS_PER_GPU ((off_t)1 << 32)
#define FIRST_CHARGE ((off_t)1 << 61)
#define ACCOUNTS 4096
#define FIRST_TAG ((off_t)1 << 62)
#define TAGS_PER_SEAT ((off_t)1 << 44)

/* flock() does not keep threads apart, as they share the descriptor. */
static pthread_mutex_t books_lock = PTHREAD_MUTEX_INITIALIZER;

void lock_books(void)
{
    pthread_mutex_lock(&books_lock);
    TEMP_FAILURE_RETRY(flock(state_fd, LOCK_EX));
}

void unlock_books(void)
{
    flock(state_fd, LOCK_UN);
    pthread_mutex_unlock(&books_lock);
}

static off_t slot_offset(int gpu, enum context_kind kind, int slot)
{
    return ((gpu * CONTEXT_KINDS + kind) * CONTEXT_SLOTS + slot) * SLOT_SIZE;
}

/* Unlike F_GETLK, F_OFD_GETLK also reports the caller's own locks. */
static bool find_lock(off_t start, off_t length, struct flock *lock)
{
    *lock = (struct flock){.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return fcntl(state_fd, F_OFD_GETLK, lock) == 0 && lock->l_type != F_UNLCK;
}

static void set_lock(short type, off_t start, off_t length)
{
    fcntl(state_fd, F_SETLK, &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

int gpu_processes(int gpu, enum context_kind kind, struct gpu_process found[MAX_GPU_PROCESSES])
{
    struct flock lock;
    int count = 0;
    off_t end = slot_offset(gpu, kind, CONTEXT_SLOTS);

    /* Stop as soon as no lock is left in the rest of the range: an idle GPU costs one call. */
    for (off_t offset = slot_offset(gpu, kind, 0);
         offset < end && find_lock(offset, end - offset, &lock); offset += SLOT_SIZE)
        if (find_lock(offset, 1, &lock))
            found[count++] = (struct gpu_process){lock.l_pid, lock.l_len - 1, offset / SLOT_SIZE};

    for (int i = 0; i < state->foreign_processes_count; i++) {
        const struct foreign_process *process = &state->foreign_processes[i];
        const char *place = *process->mig_uuid ? process->mig_uuid : uuid_of(process->gpu);
        enum context_kind its_kind = process->is_graphics ? CONTEXT_GRAPHICS : CONTEXT_DIRECT;
        if (its_kind == kind && strcmp(place, uuid_of(gpu)) == 0)
            found[count++] = (struct gpu_process){process->pid, process->memory_mib * MIB, NO_SEAT};
    }
    return count;
}

uint64_t gpu_free_bytes(int gpu)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    uint64_t total = memory_of(gpu), used = 0;
    for (int kind = 0; kind < CONTEXT_KINDS; kind++)
        for (int i = gpu_processes(gpu, kind, processes); i-- > 0;)
            used += processes[i].bytes;
    return used < total ? total - used : 0;
}

bool has_processes(int gpu)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    for (int kind = 0; kind < CONTEXT_KINDS; kind++)
        if (gpu_processes(gpu, kind, processes))
            return true;
    return false;
}

/* A lock of the open file, which outlasts state_write(). F_GETLK reports the caller's own too. */
void mark_event_set(int gpu, unsigned set, bool is_registered)
{
    struct flock lock = {.l_type = is_registered ? F_RDLCK : F_UNLCK,
                         .l_start = FIRST_EVENT_SET + gpu * EVENT_SETS_PER_GPU + set,
                         .l_len = 1};
    fcntl(state_fd, F_OFD_SETLK, &lock);
}

bool has_event_set(int gpu)
{
    struct flock lock = {.l_type = F_WRLCK,
                         .l_start = FIRST_EVENT_SET + gpu * EVENT_SETS_PER_GPU,
                         .l_len = EVENT_SETS_PER_GPU};
    return fcntl(state_fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static bool admits_direct_context(int gpu)
{
    struct gpu_process processes[MAX_GPU_PROCESSES];
    if (gpu_of(gpu)->compute_mode == COMPUTE_EXCLUSIVE_PROCESS)
        return gpu_processes(gpu, CONTEXT_DIRECT, processes) == 0;
    return gpu_of(gpu)->compute_mode != COMPUTE_PROHIBITED;
}

enum context_result context_create(struct context *context, int gpu, enum context_kind kind)
{
    struct flock lock;
    if (!serial_of(gpu) || gpu_of(gpu)->mig_enabled != (mig_of(gpu) != NULL))
        return CONTEXT_GPU_BUSY; /* destroyed, or in another mode, since the process listed it */
    if (kind == CONTEXT_DIRECT && !admits_direct_context(gpu))
        return CONTEXT_GPU_BUSY;
    for (int slot = 0; slot < CONTEXT_SLOTS; slot++) {
        off_t offset = slot_offset(gpu, kind, slot);
        if (!find_lock(offset, 1, &lock)) {
            set_lock(F_RDLCK, offset, 1);
            *context = (struct context){.gpu = gpu, .seat = offset / SLOT_SIZE};
            return CONTEXT_OK;
        }
    }
    return CONTEXT_NO_SLOT;
}

static void set_length(off_t offset, uint64_t length)
{
    if (length) /* a length of 0 would mean "to the end" */
        set_lock(F_RDLCK, offset, length);
    set_lock(F_UNLCK, offset + length, SLOT_SIZE - length);
}

enum context_result context_grow(struct context *context, uint64_t bytes)
{
    if (bytes > gpu_free_bytes(context->gpu))
        return CONTEXT_NO_MEMORY;
    context->bytes += bytes;
    set_length(context->seat * SLOT_SIZE, context->bytes + 1);
    return CONTEXT_OK;
}

void context_shrink(struct context *context, uint64_t bytes)
{
    context->bytes -= bytes;
    set_length(context->seat * SLOT_SIZE, context->bytes + 1);
}

static off_t tag_offset(int seat, uint64_t key)
{
    return FIRST_TAG + seat * TAGS_PER_SEAT + key % TAGS_PER_SEAT;
}

void context_destroy(struct context *context)
{
    set_lock(F_UNLCK, tag_offset(context->seat, 0), TAGS_PER_SEAT);
    set_length(context->seat * SLOT_SIZE, 0);
    context->bytes = 0;
}

void context_tag(const struct context *context, uint64_t key)
{
    set_lock(F_RDLCK, tag_offset(context->seat, key), 1);
}

bool has_tag(int seat, uint64_t key)
{
    struct flock lock;
    return seat != NO_SEAT && find_lock(tag_offset(seat, key), 1, &lock);
}

/* FNV-1a. */
uint64_t text_key(const char *text)
{
    uint64_t key = 0xcbf29ce484222325;
    while (*text)
        key = (key ^ (unsigned char)*text++) * 0x100000001b3;
    return key;
}

/* An account is on one GPU, so the seat's place on its GPU is enough. */
static off_t charge_offset(int seat, int64_t account)
{
    return FIRST_CHARGE + (account % ACCOUNTS * SEATS_PER_GPU + seat % SEATS_PER_GPU) * SLOT_SIZE;
}

uint64_t charged_bytes(int seat, int64_t account)
{
    struct flock lock;
    return find_lock(charge_offset(seat, account), 1, &lock) ? lock.l_len : 0;
}

void context_charge(const struct context *context, int64_t account, int64_t change)
{
    uint64_t bytes = charged_bytes(context->seat, account) + change;
    set_length(charge_offset(context->seat, account), bytes);
}
