// Uses libfabric, unloads it and uses it again, as an MPI does that opens and closes its components.
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <stdio.h>
#include <sys/mman.h>

int main(void) {
    for (int round = 0; round < 2; round++) {
        void *core = dlopen("libfabric.so.1", RTLD_NOW);
        if (!core) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
        __typeof__(fi_getinfo) *getinfo = dlsym(core, "fi_getinfo");
        __typeof__(fi_freeinfo) *freeinfo = dlsym(core, "fi_freeinfo");
        struct fi_info *info;
        Dl_info place;
        if (getinfo(FI_VERSION(1, 17), NULL, NULL, 0, NULL, &info) != 0 || !dladdr(getinfo, &place))
            return 1;
        puts(info->fabric_attr->prov_name);
        freeinfo(info);
        dlclose(core);
        // If the core has gone, it must come back elsewhere. This fails if it has not.
        (void)mmap(place.dli_fbase, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    }
    return 0;
}
