/* Preloaded, this gives a group of processes one clock, which moves only when all of them sleep. So computing takes
 * no time, and what they do does not depend on when they get a CPU. Only one thread of each process may sleep.
 *
 * VIRTUAL_CLOCK_FILE names an empty file for the shared state. The clock stands still until VIRTUAL_CLOCK_PROCESSES
 * processes sleep, and after one of them exits. Sleepers wake one at a time, by their time and then by their PID. */
#include <fcntl.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define SECOND UINT64_C(1000000000)
#define START (1000000 * SECOND) /* of every kind of clock */

enum { MOST_PROCESSES = 64 };

static struct {
    _Atomic uint64_t elapsed;
    _Atomic int joined, asleep;
    struct sleeper {
        pid_t pid;
        uint64_t until;
        sem_t woken;
    } sleepers[MOST_PROCESSES];
} *group;
static int processes;

__attribute__((constructor)) static void open_group(void) {
    int file = open(getenv("VIRTUAL_CLOCK_FILE"), O_RDWR);
    if (file < 0 || ftruncate(file, sizeof *group) != 0)
        abort();
    group = mmap(NULL, sizeof *group, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    processes = atoi(getenv("VIRTUAL_CLOCK_PROCESSES"));
    if (group == MAP_FAILED || processes > MOST_PROCESSES)
        abort();
    close(file);
}

static uint64_t now(void) { return START + group->elapsed; }

static struct sleeper *own_sleeper(void) {
    static struct sleeper *own;
    if (!own || own->pid != getpid()) {
        int place = group->joined++;
        if (place >= processes)
            abort();
        own = &group->sleepers[place];
        own->pid = getpid();
        sem_init(&own->woken, 1, 0);
    }
    return own;
}

/* Only the last process to fall asleep calls this, so nothing else runs. */
static void wake_first(void) {
    struct sleeper *first = group->sleepers;
    for (struct sleeper *each = first; each < group->sleepers + processes; each++)
        if (each->until < first->until || (each->until == first->until && each->pid < first->pid))
            first = each;
    if (first->until > now())
        group->elapsed = first->until - START;
    group->asleep--;
    sem_post(&first->woken);
}

int clock_gettime(__attribute__((unused)) clockid_t clock, struct timespec *time) {
    *time = (struct timespec){now() / SECOND, now() % SECOND};
    return 0;
}

int clock_nanosleep(__attribute__((unused)) clockid_t clock, int flags, const struct timespec *time,
                    __attribute__((unused)) struct timespec *left) {
    struct sleeper *own = own_sleeper();
    own->until = (flags & TIMER_ABSTIME ? 0 : now()) + time->tv_sec * SECOND + time->tv_nsec;
    if (++group->asleep == processes)
        wake_first();
    while (sem_wait(&own->woken) != 0)
        continue;
    return 0;
}

int nanosleep(const struct timespec *time, struct timespec *left) {
    return clock_nanosleep(CLOCK_MONOTONIC, 0, time, left);
}
