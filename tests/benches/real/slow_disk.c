/* Preloaded into a master, this makes each large write below $SLOW_DIR take 1.2 seconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

ssize_t write(int descriptor, const void *bytes, size_t count) {
    static ssize_t (*real_write)(int, const void *, size_t);
    const char *dir = getenv("SLOW_DIR");
    if (dir && count >= 1000000) {
        char link[64];
        char path[4096] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        if (readlink(link, path, sizeof path - 1) > 0 && strncmp(path, dir, strlen(dir)) == 0) {
            usleep(1200000);
        }
    }
    if (!real_write) {
        real_write = dlsym(RTLD_NEXT, "write");
    }
    return real_write(descriptor, bytes, count);
}
