/* A thread pool for many short loops.
 *
 * Threads claim indices and the caller works too, so nobody waits for a thread that has not
 * started on anything. That keeps a step moving when other pods hold some of the cores. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"

/* Long enough to bridge two loops of one step, and short enough not to eat a CPU quota. */
enum { SPIN_NANOSECONDS = 50000 };

typedef struct {
    pthread_cond_t changed;
    atomic_int sleepers;
} Waiters;

struct Pool {
    atomic_int unclaimed, unfinished, stopping;
    Task task;
    const void *context;
    int count, worker_count;
    pthread_mutex_t lock;
    Waiters workers, caller;
    pthread_t threads[];
};

static int64_t now_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static int has_news(Pool *pool) { return pool->unclaimed > 0 || pool->stopping; }
static int is_finished(Pool *pool) { return pool->unfinished == 0; }

static void wait_until(Pool *pool, int (*is_ready)(Pool *), Waiters *waiters) {
    /* Reading the clock is also the pause between looks. */
    for (int64_t end = now_nanoseconds() + SPIN_NANOSECONDS; now_nanoseconds() < end;)
        if (is_ready(pool)) return;
    pthread_mutex_lock(&pool->lock);
    waiters->sleepers++;
    while (!is_ready(pool)) pthread_cond_wait(&waiters->changed, &pool->lock);
    waiters->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake(Pool *pool, Waiters *waiters) {
    if (waiters->sleepers == 0) return;
    /* A sleeper holds the lock from its last look until it waits. */
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&waiters->changed);
}

static void take_tasks(Pool *pool) {
    for (int left = pool->unclaimed; left > 0;) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
        /* The loop can't end while this claim is unfinished, so these fields belong to it. */
        pool->task(pool->context, pool->count - left);
        if (--pool->unfinished == 0) wake(pool, &pool->caller);
        left = pool->unclaimed;
    }
}

static void *work(void *argument) {
    Pool *pool = argument;
    while (!pool->stopping) {
        take_tasks(pool);
        wait_until(pool, has_news, &pool->workers);
    }
    return NULL;
}

void pool_run(Pool *pool, Task task, const void *context, int count) {
    if (count <= 1 || pool->worker_count == 0) {
        for (int index = 0; index < count; index++) task(context, index);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->unfinished = count;
    pool->unclaimed = count;
    wake(pool, &pool->workers);
    take_tasks(pool);
    wait_until(pool, is_finished, &pool->caller);
}

/* `threads` counts the caller. Returns NULL if they can't all start. */
Pool *mf_pool_start(int threads) {
    Pool *pool = calloc(1, sizeof(Pool) + threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->workers.changed, NULL);
    pthread_cond_init(&pool->caller.changed, NULL);
    /* Workers inherit this mask, which leaves signals to Python's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (pool->worker_count < threads - 1 && !pthread_create(&pool->threads[pool->worker_count], NULL, work, pool))
        pool->worker_count++;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (pool->worker_count == threads - 1) return pool;
    mf_pool_stop(pool);
    return NULL;
}

void mf_pool_stop(Pool *pool) {
    pool->stopping = 1;
    wake(pool, &pool->workers);
    for (int index = 0; index < pool->worker_count; index++) pthread_join(pool->threads[index], NULL);
    pthread_cond_destroy(&pool->workers.changed);
    pthread_cond_destroy(&pool->caller.changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
