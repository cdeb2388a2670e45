/* Tells a live process from a dead one, by a lock on one byte of a file.
 *
 * The lock belongs to an open file, which only a mapping keeps open. So it ends with the process's memory, at exit,
 * exec or SIGKILL, and depends on no PID and no descriptor. */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef F_OFD_SETLK
#define F_OFD_SETLK 37
#endif

/* `type` is F_WRLCK or F_UNLCK. It never waits. */
static inline bool set_lock(int descriptor, uint32_t byte, short type) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return fcntl(descriptor, F_OFD_SETLK, &lock) == 0;
}

/* After this the descriptor can be closed, and its locks last as long as the process. */
static inline bool keep_locks(int descriptor) {
    void *anchor = mmap(NULL, 1, PROT_NONE, MAP_SHARED, descriptor, 0);
    if (anchor != MAP_FAILED)
        madvise(anchor, 1, MADV_DONTFORK); /* or a child would keep its dead parent's locks */
    return anchor != MAP_FAILED;
}
