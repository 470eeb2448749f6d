// Reads bytes of a file into GPU memory. One half of a pinned buffer is filled while the other is copied.
#include <errno.h>
#include <stdint.h>
#include <unistd.h>

enum { TOO_SHORT = -1, DRIVER_FAILED = -2 };

// As in upload.py. The driver's functions come as pointers, so that this builds without CUDA's headers.
typedef struct {
  int (*copy)(char *target, const char *source, size_t size, void *stream);
  int (*record)(void *event, void *stream);
  int (*await)(void *event);
  void *stream, *events[2];
  char *pinned;
  int64_t half;
} UploadSlot;

static int read_whole(int file, char *memory, int64_t size, int64_t offset) {
  for (int64_t done = 0; done < size;) {
    ssize_t count = pread(file, memory + done, size - done, offset + done);
    if (count == 0) return TOO_SHORT;
    if (count > 0) done += count;
    else if (errno != EINTR) return errno;
  }
  return 0;
}

// Returns 0, an errno or one of the codes above. Even after a failed read, no copy is still in flight.
int upload(const UploadSlot *slot, int file, int64_t offset, char *target, int64_t size) {
  int status = 0;
  for (int64_t done = 0, turn = 0; done < size; done += slot->half, turn ^= 1) {
    int64_t count = size - done < slot->half ? size - done : slot->half;
    char *half = slot->pinned + turn * slot->half;
    if (slot->await(slot->events[turn])) return DRIVER_FAILED;
    if ((status = read_whole(file, half, count, offset + done))) break;
    if (slot->copy(target + done, half, count, slot->stream)) return DRIVER_FAILED;
    if (slot->record(slot->events[turn], slot->stream)) return DRIVER_FAILED;
  }
  return slot->await(slot->events[0]) || slot->await(slot->events[1]) ? DRIVER_FAILED : status;
}
