/* Each of two processing elements puts to, gets from and updates the other, and checks every byte. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST = 3 << 20, UPDATES = 1000 };

static long counter, flag;

static unsigned char byte_of(int element, size_t size, size_t index) {
    return (unsigned char)(index % 251 + size + (size_t)element);
}

static void expect(const unsigned char *bytes, int element, size_t size) {
    for (size_t index = 0; index < size; index++)
        if (bytes[index] != byte_of(element, size, index))
            shmem_global_exit(EXIT_FAILURE);
}

int main(void) {
    static const size_t sizes[] = {1, 8, 4097, 40000, 300000, LONGEST};
    static unsigned char local[LONGEST];
    shmem_init();
    const int own = shmem_my_pe(), other = 1 - own;
    unsigned char *shared = shmem_malloc(LONGEST);
    size_t checked = 0;
    for (size_t round = 0; round < sizeof sizes / sizeof *sizes; round++) {
        const size_t size = sizes[round];
        for (size_t index = 0; index < size; index++)
            local[index] = byte_of(own, size, index);
        shmem_putmem_nbi(shared, local, size, other);
        shmem_fence();
        shmem_long_p(&flag, (long)size, other);
        shmem_long_wait_until(&flag, SHMEM_CMP_EQ, (long)size);
        expect(shared, other, size);
        shmem_barrier_all();
        for (size_t index = 0; index < size; index++)
            local[index] = 0;
        shmem_getmem(local, shared, size, other);
        expect(local, own, size);
        shmem_barrier_all();
        checked += 2 * size;
    }
    for (long update = 0; update < UPDATES; update++)
        if (shmem_long_atomic_fetch_add(&counter, 1, other) != update)
            shmem_global_exit(EXIT_FAILURE);
    shmem_barrier_all();
    if (counter != UPDATES)
        shmem_global_exit(EXIT_FAILURE);
    printf("passed bytes=%zu\n", checked);
    (void)fflush(stdout);
    shmem_free(shared);
    shmem_finalize();
    return EXIT_SUCCESS;
}
