/* A FUSE file system that shows a folder as a network mount would: late, counted and fallible.
 *
 * Usage: mount SOURCE POINT PANEL. PANEL is a file that holds one `struct panel`, through which
 * tests steer the mount and read its counters while it runs. mount.py lists the same fields.
 */
#define FUSE_USE_VERSION 31
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static volatile struct panel {
    int64_t stats, opens, listings, reads, bytes, most_in_flight;
    int64_t latency_us, direct_io, attribute_seconds, unstable, bad_from, bad_to;
} *panel;
static int source;
static int64_t in_flight;

#define COUNT(field, n) __atomic_add_fetch(&panel->field, n, __ATOMIC_RELAXED)
#define INSIDE(path) source, ((path)[1] ? (path) + 1 : ".")

/* The answer to a request, after its time on the wire. */
static int answer(long result) {
    int value = result < 0 ? -errno : result;
    int64_t now = __atomic_add_fetch(&in_flight, 1, __ATOMIC_RELAXED);
    if (now > panel->most_in_flight) panel->most_in_flight = now;
    if (panel->latency_us) usleep(panel->latency_us);
    __atomic_sub_fetch(&in_flight, 1, __ATOMIC_RELAXED);
    return value;
}

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->attr_timeout = config->entry_timeout = panel->attribute_seconds;
    config->use_ino = config->hard_remove = 1;
    return NULL;
}

static int describe(const char *path, struct stat *status, struct fuse_file_info *file) {
    int64_t count = COUNT(stats, 1);
    int result = file ? fstat(file->fh, status) : fstatat(INSIDE(path), status, 0);
    if (panel->unstable) status->st_ino = status->st_mtime = status->st_ctime = count;
    return answer(result);
}

static int list(const char *path, void *names, fuse_fill_dir_t add, off_t offset,
                struct fuse_file_info *file, enum fuse_readdir_flags flags) {
    COUNT(listings, 1);
    DIR *folder = fdopendir(openat(INSIDE(path), O_RDONLY));
    if (!folder) return answer(-1);
    for (struct dirent *entry; (entry = readdir(folder));) add(names, entry->d_name, NULL, 0, 0);
    return answer(closedir(folder));
}

static int create(const char *path, mode_t mode, struct fuse_file_info *file) {
    COUNT(opens, 1);
    int descriptor = openat(INSIDE(path), file->flags & ~O_DIRECT, mode);
    file->fh = descriptor;
    file->direct_io = panel->direct_io;
    file->keep_cache = !panel->direct_io;
    return answer(descriptor < 0 ? -1 : 0);
}

static int get(const char *path, char *out, size_t size, off_t at, struct fuse_file_info *file) {
    COUNT(reads, 1);
    if (at < panel->bad_to && at + (off_t)size > panel->bad_from) {
        errno = EIO;
        return answer(-1);
    }
    int result = answer(pread(file->fh, out, size, at));
    COUNT(bytes, result > 0 ? result : 0);
    return result;
}

static int put(const char *path, const char *in, size_t size, off_t at, struct fuse_file_info *file) {
    return answer(pwrite(file->fh, in, size, at));
}

static int cut(const char *path, off_t size, struct fuse_file_info *file) {
    int descriptor = file ? dup(file->fh) : openat(INSIDE(path), O_WRONLY);
    int result = answer(descriptor < 0 ? -1 : ftruncate(descriptor, size));
    close(descriptor);
    return result;
}

static int touch(const char *path, const struct timespec times[2], struct fuse_file_info *file) {
    return answer(file ? futimens(file->fh, times) : utimensat(INSIDE(path), times, 0));
}

static int move(const char *from, const char *to, unsigned flags) {
    return flags ? -EINVAL : answer(renameat(INSIDE(from), INSIDE(to)));
}

static int open_file(const char *path, struct fuse_file_info *file) { return create(path, 0, file); }
static int release(const char *path, struct fuse_file_info *file) { return close(file->fh); }
static int make_folder(const char *path, mode_t mode) { return answer(mkdirat(INSIDE(path), mode)); }
static int remove_file(const char *path) { return answer(unlinkat(INSIDE(path), 0)); }
static int remove_folder(const char *path) { return answer(unlinkat(INSIDE(path), AT_REMOVEDIR)); }
static int refuse_link(const char *from, const char *to) { return -EIO; /* as rclone does */ }

int main(int count, char **arguments) {
    static const struct fuse_operations operations = {
        .init = start, .getattr = describe, .readdir = list, .open = open_file, .create = create,
        .read = get, .write = put, .truncate = cut, .utimens = touch, .rename = move,
        .release = release, .mkdir = make_folder, .unlink = remove_file, .rmdir = remove_folder,
        .link = refuse_link,
    };
    if (count != 4) return 2;
    source = open(arguments[1], O_RDONLY | O_DIRECTORY);
    panel = mmap(NULL, sizeof *panel, PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[3], O_RDWR), 0);
    if (source < 0 || panel == MAP_FAILED) return 1;
    char *options[] = {arguments[0], arguments[2], "-f", "-osubtype=tests", "-omax_threads=64",
                       "-omax_idle_threads=64"};
    return fuse_main(6, options, &operations, NULL);
}
