/* Preloaded into a process on Linux, this refuses what Windows refuses, where Wine may not:
 * deleting, renaming or replacing a mapped file, renaming a folder with a file in use, and swapping two paths.
 *
 * With KILL_AT=n, the process is killed before its n-th change to a name, once the file KILL_AFTER exists. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_within(const char *found, const char *path) {
    size_t size = strlen(path);
    return !strncmp(found, path, size) && strchr("/\n", found[size]);
}

static int is_in_use(int folder, const char *name) {
    char given[2 * PATH_MAX], path[PATH_MAX], line[PATH_MAX + 128];
    struct stat file;
    int found = 0;
    if (folder == AT_FDCWD || *name == '/') snprintf(given, sizeof given, "%s", name);
    else snprintf(given, sizeof given, "/proc/self/fd/%d/%s", folder, name);
    if (lstat(given, &file) || S_ISLNK(file.st_mode) || !realpath(given, path)) return 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (unsigned long inode; fgets(line, sizeof line, maps);)
        if (strchr(line, '/') && sscanf(line, "%*s %*s %*s %*s %lu", &inode))
            found |= is_within(strchr(line, '/'), path) || inode == file.st_ino;
    fclose(maps);
    DIR *open_files = opendir("/proc/self/fd");
    for (struct dirent *entry; S_ISDIR(file.st_mode) && (entry = readdir(open_files));) {
        ssize_t size = readlinkat(dirfd(open_files), entry->d_name, line, PATH_MAX);
        line[size < 0 ? 0 : size] = 0;
        found |= is_within(line, path) && strcmp(line, path);
    }
    closedir(open_files);
    return found;
}

static void count_a_change(void) {
    static int count;
    if (getenv("KILL_AT") && !access(getenv("KILL_AFTER"), F_OK) && ++count == atoi(getenv("KILL_AT"))) raise(SIGKILL);
}

static int refuse(int code) { return errno = code, -1; }

int unlinkat(int folder, const char *name, int flags) {
    count_a_change();
    return !flags && is_in_use(folder, name) ? refuse(EACCES) : REAL(unlinkat)(folder, name, flags);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    count_a_change();
    if (flags & RENAME_EXCHANGE) return refuse(EINVAL);
    if (is_in_use(from_folder, from) || (!flags && is_in_use(to_folder, to))) return refuse(EACCES);
    return REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    count_a_change();
    return getenv("NO_HARD_LINKS") ? refuse(EPERM) : REAL(linkat)(from_folder, from, to_folder, to, flags);
}

int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
int rename(const char *from, const char *to) { return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

/* rollstore swaps by a raw system call, since old C libraries have no function for it. */
long syscall(long number, ...) {
    __builtin_va_list list;
    long given[6];
    __builtin_va_start(list, number);
    for (int index = 0; index < 6; index++) given[index] = __builtin_va_arg(list, long);
    __builtin_va_end(list);
    if (number == SYS_renameat2) return renameat2(given[0], (char *)given[1], given[2], (char *)given[3], given[4]);
    return REAL(syscall)(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}
