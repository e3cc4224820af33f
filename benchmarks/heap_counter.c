/* Preloaded by meter.py: counts the bytes that a process holds from glibc's malloc, and the most that it has held. */
#include <errno.h>
#include <malloc.h>
#include <stddef.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

long heap_now, heap_peak;

static void *taken(void *p) {
  long now = __atomic_add_fetch(&heap_now, malloc_usable_size(p), __ATOMIC_RELAXED);
  long peak = __atomic_load_n(&heap_peak, __ATOMIC_RELAXED);
  while (now > peak && !__atomic_compare_exchange_n(&heap_peak, &peak, now, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return p;
}

static void given_back(size_t n) { __atomic_sub_fetch(&heap_now, n, __ATOMIC_RELAXED); }

void *malloc(size_t n) { return taken(__libc_malloc(n)); }
void *calloc(size_t count, size_t n) { return taken(__libc_calloc(count, n)); }
void *memalign(size_t alignment, size_t n) { return taken(__libc_memalign(alignment, n)); }
void *aligned_alloc(size_t alignment, size_t n) { return memalign(alignment, n); }
int posix_memalign(void **p, size_t alignment, size_t n) { return (*p = memalign(alignment, n)) ? 0 : ENOMEM; }

void *realloc(void *p, size_t n) {
  size_t old = malloc_usable_size(p);
  void *moved = __libc_realloc(p, n);
  if (moved || !n) given_back(old); /* a failed realloc leaves the old block held */
  return taken(moved);
}

void free(void *p) {
  given_back(malloc_usable_size(p));
  __libc_free(p);
}
