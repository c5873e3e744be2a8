// What the memory and the disk can do with no library in the way. Loaded by limits.py.
#include <linux/aio_abi.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { AHEAD = 8, LINE = 64, PREFETCHED = 256, TOUCHED = 64 << 10, DEPTH = 256 };

// Copies `width` bytes from each of `count` offsets, a batch at a time into the same output.
void gather_prefetching(char *out, const char *memory, const int64_t *offsets, int64_t count,
                        int64_t batch, int64_t width) {
    for (int64_t first = 0; first + batch <= count; first += batch) {
        for (int64_t row = 0; row < batch; row++) {
            if (first + row + AHEAD < count) {
                const char *next = memory + offsets[first + row + AHEAD];
                for (int64_t at = 0; at < width + LINE - 1 && at < PREFETCHED; at += LINE)
                    __builtin_prefetch(next + at);
            }
            memcpy(out + row * width, memory + offsets[first + row], width);
        }
    }
}

// The same, but loads a byte of each cache line of many rows before it copies them: some processors
// drop prefetches that come in bursts, and none drops a load.
void gather_touching(char *out, const char *memory, const int64_t *offsets, int64_t count,
                     int64_t batch, int64_t width) {
    const int64_t together = TOUCHED / width + 1;
    for (int64_t first = 0; first + batch <= count; first += batch) {
        for (int64_t start = 0; start < batch; start += together) {
            const int64_t stop = start + together < batch ? start + together : batch;
            for (int64_t row = start; row < stop; row++) {
                const volatile char *source = memory + offsets[first + row];
                for (int64_t at = 0; at < width; at += LINE) (void)source[at];
                (void)source[width - 1];
            }
            for (int64_t row = start; row < stop; row++)
                memcpy(out + row * width, memory + offsets[first + row], width);
        }
    }
}

// Returns a queue for read_all, or 0.
aio_context_t open_queue(void) {
    aio_context_t queue = 0;
    return syscall(SYS_io_setup, DEPTH, &queue) ? 0 : queue;
}

// Asks for up to DEPTH reads at once and waits for them all. Returns 0 if each was whole.
int read_all(aio_context_t queue, int file, char *out, const int64_t *offsets, int64_t count,
             int64_t width) {
    struct iocb reads[DEPTH], *pointers[DEPTH];
    struct io_event events[DEPTH];
    if (count > DEPTH) return -1;
    for (int64_t i = 0; i < count; i++) {
        reads[i] = (struct iocb){.aio_lio_opcode = IOCB_CMD_PREAD,
                                 .aio_fildes = file,
                                 .aio_buf = (uintptr_t)(out + i * width),
                                 .aio_nbytes = width,
                                 .aio_offset = offsets[i]};
        pointers[i] = &reads[i];
    }
    if (syscall(SYS_io_submit, queue, count, pointers) != count) return -1;
    if (syscall(SYS_io_getevents, queue, count, count, events, NULL) != count) return -1;
    for (int64_t i = 0; i < count; i++)
        if (events[i].res != width) return -1;
    return 0;
}
