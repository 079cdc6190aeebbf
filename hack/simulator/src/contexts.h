/* Which processes hold a GPU, and how much of its memory.
 *
 * A context is a POSIX read lock on the state file. Its offset gives GPU, kind and slot, and its
 * length the memory in use. Such locks need no write access, vanish when their process is killed,
 * and the kernel reports their owner's pid as the asker's PID namespace knows it. Further locks
 * give a context's tags, and how much of its memory is charged to which account.
 */
#pragma once

#include <sys/types.h>

#include "state.h"

enum context_kind { CONTEXT_DIRECT, CONTEXT_MPS_CLIENT, CONTEXT_GRAPHICS, CONTEXT_KINDS };
enum context_result { CONTEXT_OK, CONTEXT_GPU_BUSY, CONTEXT_NO_SLOT, CONTEXT_NO_MEMORY };

#define CONTEXT_SLOTS 128 /* of one kind on one GPU, whatever their servers */
#define NO_SEAT (-1)
#define MAX_GPU_PROCESSES (CONTEXT_SLOTS + MAX_FOREIGN_PROCESSES)

struct context {
    int gpu; /* a unit, here and below */
    int seat; /* numbers GPU, kind and slot together */
    uint64_t bytes;
};

struct gpu_process {
    pid_t pid;
    uint64_t bytes;
    int seat; /* NO_SEAT for a foreign process */
};

#pragma GCC visibility push(hidden)

/* Makes looking and taking one step, among all processes and threads. */
void lock_books(void);
void unlock_books(void);

/* These two need the books locked. The compute mode counts an MPS server but not its clients. */
enum context_result context_create(struct context *context, int gpu, enum context_kind kind);
enum context_result context_grow(struct context *context, uint64_t bytes);

void context_shrink(struct context *context, uint64_t bytes);
/* Its charges must have been taken back. */
void context_destroy(struct context *context);

/* A tag says that a context belongs to something: a cgroup, or an MPS server. */
void context_tag(const struct context *context, uint64_t key);
bool has_tag(int seat, uint64_t key);
uint64_t text_key(const char *text);

void context_charge(const struct context *context, int64_t account, int64_t change);
uint64_t charged_bytes(int seat, int64_t account);

/* Foreign processes from the state file count as direct or as graphics. Returns how many. */
int gpu_processes(int gpu, enum context_kind kind, struct gpu_process found[MAX_GPU_PROCESSES]);
uint64_t gpu_free_bytes(int gpu);
bool has_processes(int gpu);

/* Which GPUs have an event set registered, in any process. `set` tells a process's sets apart. */
void mark_event_set(int gpu, unsigned set, bool is_registered);
bool has_event_set(int gpu);

#pragma GCC visibility pop
