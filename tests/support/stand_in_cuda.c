/* Stands in for libcuda and libcufile. Device memory is host memory that was declared as such.
   Calls are appended to $STAND_IN_LOG as "thread name arguments". */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void note(const char *name, long a, long b) {
  const char *path = getenv("STAND_IN_LOG");
  int fd = path ? open(path, O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
  if (fd >= 0) dprintf(fd, "%d %s %ld %ld\n", gettid(), name, a, b), close(fd);
}

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

#ifndef CUFILE
uintptr_t device_start, device_size;
static __thread void *context;
static __thread int capture_mode;
static int on_device(uintptr_t p) { return p - device_start < device_size; }

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 0; }
int cuCtxGetCurrent(void **found) { return *found = context, 0; }
int cuCtxSetCurrent(void *chosen) { return context = chosen, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(long *found, int device) {
  return *found = (1L << 40) + device, note("context", device, 0), 0;
}
int cuThreadExchangeStreamCaptureMode(int *mode) {
  int previous = capture_mode;
  return capture_mode = *mode, *mode = previous, 0;
}
/* For a call that CUDA refuses while another thread captures a graph, unless this one is relaxed. */
void unsafe_in_capture(void) {
  if (capture_mode != 2) note("breaks_capture", 0, 0);
}
int cuCtxPushCurrent_v2(void *pushed) { return context = pushed, 0; }
int cuCtxPopCurrent_v2(void **popped) { return context = 0, 0; }
int cuPointerGetAttributes(unsigned n, int *which, void **data, uintptr_t p) {
  return *(int *)data[0] = on_device(p) ? 2 : 0, 0; /* kvikio asks for the memory's type */
}
int cuPointerGetAttribute(void **found, int which, uintptr_t p) { return *found = &device_size, 0; }
int cuMemGetAddressRange_v2(uintptr_t *base, size_t *size, uintptr_t p) {
  return *base = device_start, *size = device_size, 0;
}
int cuMemHostAlloc(void **p, size_t size, unsigned flags) { return !(*p = aligned_alloc(4096, size)); }
int cuMemFreeHost(void *p) { return free(p), 0; }
int cuMemHostRegister_v2(void *p, size_t size, unsigned flags) {
  int error = setting("STAND_IN_REGISTER_ERROR");
  unsafe_in_capture();
  return note(error ? "refused" : "cuMemHostRegister", (long)p, size), error;
}
int cuMemHostUnregister(void *p) {
  volatile char still_mapped = *(char *)p;
  return note("cuMemHostUnregister", (long)p, 0), 0;
}
int cuStreamCreate(void **stream, unsigned flags) {
  return *stream = malloc(1), note("cuStreamCreate", flags, 0), 0;
}
int cuStreamSynchronize(void *stream) { return note("cuStreamSynchronize", (long)stream, 0), 0; }
int cuMemcpyBatchAsync_v2(void **to, void **from, size_t *size, size_t count, void *attributes,
                          size_t *indexes, size_t attribute_count, void *stream) {
  return memcpy(*to, *from, *size), note("cuMemcpyAsync", *size, (long)stream), 0;
}
#else
typedef struct { int error, cuda_error; } Status;
typedef struct { int type; union { int fd; void *handle; }; void *operations; } File;
typedef struct { unsigned version[2]; size_t sizes[2]; unsigned status, control, features; } Properties;
static const Status fine;
static int opened;
volatile int paused;
int cuCtxGetCurrent(void **found);
void unsafe_in_capture(void);

/* cuFile works in the calling thread's context, and allocates and waits there. */
static int in_context(void) {
  void *context;
  return unsafe_in_capture(), cuCtxGetCurrent(&context), context != 0;
}

Status cuFileDriverOpen(void) {
  if (!in_context()) return (Status){5011};
  if (setting("STAND_IN_CLOSES_STDIN")) close(0);
  return opened = 1, fine;
}
Status cuFileDriverGetProperties(Properties *found) {
  memset(found, 0, sizeof *found); /* all that the real one tells before it is open */
  if (opened) {
    found->version[0] = found->version[1] = setting("STAND_IN_NVIDIA_FS");
    found->status = setting("STAND_IN_STATUS");
    found->control = setting("STAND_IN_ALLOW_COMPAT") << 1;
  }
  return fine;
}
Status cuFileDriverGetP2PFlags(int storage, int *flags) {
  return *flags = storage == 4 ? setting("STAND_IN_NVME_FLAGS") : 0, fine;
}
Status cuFileGetVersion(int *version) { return *version = 1170, fine; }
Status cuFileHandleRegister(long *handle, File *file) {
  if (setting("STAND_IN_REFUSES_FILES")) return (Status){5008};
  if (!in_context()) return (Status){5011};
  if (file->type != 1 || file->operations) return (Status){5022};
  if (!(fcntl(file->fd, F_GETFL) & O_DIRECT)) return (Status){5019};
  fcntl(file->fd, F_SETFL, 0); /* the real one reads unaligned ends in spite of O_DIRECT */
  return *handle = file->fd, note("cuFileHandleRegister", file->fd, 0), fine;
}
void cuFileHandleDeregister(long fd) { note("cuFileHandleDeregister", fd, fcntl(fd, F_GETFD) >= 0); }
ssize_t cuFileRead(long fd, char *base, size_t size, off_t offset, off_t at) {
  if (!in_context()) return -5011;
  if (setting("STAND_IN_READ_ERROR")) return errno = EIO, setting("STAND_IN_READ_ERROR");
  for (int waited = 0; paused && waited < 10000; waited++) usleep(1000);
  ssize_t done = pread(fd, base + at, size, offset);
  return note("cuFileRead", size, (long)base + at), done;
}
#endif
