/* Preloaded, this makes the C library answer as a cluster's poorer file systems do.

   FLOCK_ERROR, FOLDER_RENAME_ERROR and FILE_RENAME_ERROR give the errno of those calls.
   With DIE_AT=N, the process is killed before its Nth change to a folder's entries. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>

#define REAL(name) ((int (*)())dlsym(RTLD_NEXT, name))

static int fails(const char *variable) {
    const char *code = getenv(variable);
    if (code) errno = atoi(code);
    return code != NULL;
}

static void count_change(void) {
    static int changes;
    const char *last = getenv("DIE_AT");
    if (last && ++changes == atoi(last)) raise(SIGKILL);
}

int flock(int descriptor, int operation) {
    return fails("FLOCK_ERROR") ? -1 : REAL("flock")(descriptor, operation);
}

int rename(const char *source, const char *target) {
    struct stat status;
    count_change();
    if (!stat(source, &status)
        && fails(S_ISDIR(status.st_mode) ? "FOLDER_RENAME_ERROR" : "FILE_RENAME_ERROR"))
        return -1;
    return REAL("rename")(source, target);
}

int mkdir(const char *path, mode_t mode) { count_change(); return REAL("mkdir")(path, mode); }
int rmdir(const char *path) { count_change(); return REAL("rmdir")(path); }
int unlink(const char *path) { count_change(); return REAL("unlink")(path); }
