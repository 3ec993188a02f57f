// The calls of `fabric-bench everyday`, as a plain MPI program. `ours.rs` has the same, and explains the method.
//
// Its arguments are a call and sizes in bytes. Rank 0 prints each size, and the microseconds of one call.

#define _GNU_SOURCE
#include <assert.h>
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { REPEATS = 3 };
static const double LEAST_SECONDS = 0.004;

static int rank;
static int ranks;

// The items of one message or part, two buffers with room for a part of each rank, and where those parts lie.
static int count;
static double *first;
static double *second;
static int *own_counts;
static int *counts;
static int *starts;

static void swap_buffers(void) {
    double *was_first = first;
    first = second;
    second = was_first;
}

static void lay_out(void) {
    for (int part = 1; part < ranks; part++) {
        starts[part] = starts[part - 1] + counts[part - 1];
    }
}

static void round_trip(long turn) {
    (void)turn;
    if (rank == 0) {
        MPI_Send(first, count, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(first, count, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        MPI_Recv(first, count, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(first, count, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD);
    }
}

static void send_receive(long turn) {
    (void)turn;
    MPI_Sendrecv(first, count, MPI_DOUBLE, (rank + 1) % ranks, 0, second, count, MPI_DOUBLE,
                 (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    swap_buffers();
}

static void broadcast(long turn) {
    MPI_Bcast(first, count, MPI_DOUBLE, (int)(turn % ranks), MPI_COMM_WORLD);
}

static void all_reduce(long turn) {
    (void)turn;
    MPI_Allreduce(MPI_IN_PLACE, first, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void all_gather(long turn) {
    (void)turn;
    const double *received = first + (size_t)((rank + 1) % ranks) * count;
    MPI_Allgather(&count, 1, MPI_INT, counts, 1, MPI_INT, MPI_COMM_WORLD);
    lay_out();
    MPI_Allgatherv(received, count, MPI_DOUBLE, second, counts, starts, MPI_DOUBLE, MPI_COMM_WORLD);
    swap_buffers();
}

static void all_to_all(long turn) {
    (void)turn;
    MPI_Alltoall(own_counts, 1, MPI_INT, counts, 1, MPI_INT, MPI_COMM_WORLD);
    lay_out();
    MPI_Alltoallv(first, own_counts, starts, MPI_DOUBLE, second, counts, starts, MPI_DOUBLE, MPI_COMM_WORLD);
    swap_buffers();
}

static void barrier(long turn) {
    (void)turn;
    MPI_Barrier(MPI_COMM_WORLD);
}

enum { SAMPLES = 50, ITERATIONS = 20 };

// Memory for the two programs, which `programs.rs` explains. Each has room for all ranks' items.
static void *rooms[4];

static void radix_sort(uint64_t *keys, uint64_t *spare, size_t len) {
    for (int shift = 0; shift < 64; shift += 8) {
        size_t places[257] = {0};
        for (size_t i = 0; i < len; i++) {
            places[(keys[i] >> shift & 255) + 1]++;
        }
        for (int digit = 1; digit < 257; digit++) {
            places[digit] += places[digit - 1];
        }
        for (size_t i = 0; i < len; i++) {
            spare[places[keys[i] >> shift & 255]++] = keys[i];
        }
        uint64_t *sorted = spare;
        spare = keys;
        keys = sorted;
    }
}

static void sample_sort(long turn) {
    const int len = count < SAMPLES ? SAMPLES : count;
    uint64_t *keys = rooms[0];
    uint64_t *buckets = rooms[1];
    uint64_t *received = rooms[2];
    uint64_t *spare = rooms[3];
    uint64_t random = (uint64_t)turn * ranks + rank;
    for (int i = 0; i < len; i++) {
        random = random * 6364136223846793005u + 1;
        keys[i] = random;
    }
    MPI_Allgather(keys, SAMPLES, MPI_UINT64_T, received, SAMPLES, MPI_UINT64_T, MPI_COMM_WORLD);
    radix_sort(received, spare, (size_t)SAMPLES * ranks);
    int bucket_starts[ranks];
    for (int bucket = 0; bucket < ranks; bucket++) {
        bucket_starts[bucket] = bucket * len;
        own_counts[bucket] = 0;
    }
    for (int i = 0; i < len; i++) {
        int bucket = 0;
        for (int splitter = 1; splitter < ranks; splitter++) {
            bucket += received[splitter * SAMPLES] <= keys[i];
        }
        buckets[bucket * len + own_counts[bucket]++] = keys[i];
    }
    MPI_Alltoall(own_counts, 1, MPI_INT, counts, 1, MPI_INT, MPI_COMM_WORLD);
    lay_out();
    MPI_Alltoallv(buckets, own_counts, bucket_starts, MPI_UINT64_T, received, counts, starts, MPI_UINT64_T,
                  MPI_COMM_WORLD);
    const int total = starts[ranks - 1] + counts[ranks - 1];
    radix_sort(received, spare, total);
    for (int i = 1; i < total; i++) {
        assert(received[i - 1] <= received[i]);
    }
}

static void stencil(double *image, const double *above, const double *row, const double *below, int width) {
    const int last = width - 1;
    image[0] = 4 * row[0] - row[1] - above[0] - below[0];
    for (int x = 1; x < last; x++) {
        image[x] = 4 * row[x] - row[x - 1] - row[x + 1] - above[x] - below[x];
    }
    image[last] = 4 * row[last] - row[last - 1] - above[last] - below[last];
}

static double dot(const double *a, const double *b, int len) {
    double sum = 0;
    for (int i = 0; i < len; i++) {
        sum += a[i] * b[i];
    }
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return sum;
}

// The rows beyond the band are in `first` and `second`.
static void apply(double *image, const double *band, int width) {
    const int last = (width - 1) * width;
    const int above = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    const int below = rank + 1 < ranks ? rank + 1 : MPI_PROC_NULL;
    MPI_Request requests[4];
    MPI_Status statuses[4];
    MPI_Irecv(first, width, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Irecv(second, width, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(band, width, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[2]);
    MPI_Isend(band + last, width, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[3]);
    for (int at = width; at < last; at += width) {
        stencil(image + at, band + at - width, band + at, band + at + width, width);
    }
    MPI_Waitall(4, requests, statuses);
    stencil(image, first, band, band + width, width);
    stencil(image + last, band + last - width, band + last, second, width);
}

static void conjugate_gradient(long turn) {
    (void)turn;
    int width = 8;
    while ((width + 1) * (width + 1) <= count) {
        width++;
    }
    const int len = width * width;
    double *solution = rooms[0];
    double *residual = rooms[1];
    double *direction = rooms[2];
    double *image = rooms[3];
    for (int i = 0; i < len; i++) {
        solution[i] = 0;
        residual[i] = 1;
        direction[i] = 1;
    }
    double norm = dot(residual, residual, len);
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        apply(image, direction, width);
        const double step = norm / dot(direction, image, len);
        for (int i = 0; i < len; i++) {
            solution[i] += step * direction[i];
        }
        for (int i = 0; i < len; i++) {
            residual[i] -= step * image[i];
        }
        const double last_norm = norm;
        norm = dot(residual, residual, len);
        const double ratio = norm / last_norm;
        for (int i = 0; i < len; i++) {
            direction[i] = residual[i] + ratio * direction[i];
        }
    }
    assert(solution[0] > 0);
}

static const struct call {
    const char *name;
    void (*make)(long turn);
} CALLS[] = {
    {"send_and_receive", round_trip}, {"call_with", round_trip},  {"send_receive", send_receive},
    {"broadcast", broadcast},         {"all_reduce", all_reduce}, {"all_gather", all_gather},
    {"all_to_all", all_to_all},       {"barrier", barrier},       {"sample_sort", sample_sort},
    {"conjugate_gradient", conjugate_gradient},
};

// The seconds that the slowest rank takes for so many calls.
static double time_of(const struct call *call, long turns) {
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (long turn = 0; turn < turns; turn++) {
        call->make(turn);
    }
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int compare(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

// Zeroed memory, whose pages are all this process's own.
static void *allocate(size_t bytes) {
    volatile char *memory = malloc(bytes);
    if (memory == NULL) {
        perror("the MPI program has no memory for its buffers");
        exit(EXIT_FAILURE);
    }
    for (size_t byte = 0; byte < bytes; byte++) {
        memory[byte] = 0;
    }
    return (void *)memory;
}

static void measure(const struct call *call, long bytes) {
    count = bytes < (long)sizeof(double) ? 1 : (int)(bytes / (long)sizeof(double));
    const size_t room_bytes = sizeof(double) * (count < 64 ? 64 : count) * ranks;
    const int is_program = call->make == sample_sort || call->make == conjugate_gradient;
    first = allocate(room_bytes);
    second = allocate(room_bytes);
    for (int room = 0; room < 4; room++) {
        rooms[room] = is_program ? allocate(room_bytes) : NULL;
    }
    for (int part = 0; part < ranks; part++) {
        own_counts[part] = count;
    }
    long turns = ranks;
    time_of(call, turns);
    while (time_of(call, turns) < LEAST_SECONDS) {
        turns *= 2;
    }
    double seconds[REPEATS];
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        seconds[repeat] = time_of(call, turns);
    }
    qsort(seconds, REPEATS, sizeof(double), compare);
    if (rank == 0) {
        printf("%ld %f\n", bytes, 1e6 * seconds[REPEATS / 2] / (double)turns);
    }
    free(first);
    free(second);
    for (int room = 0; room < 4; room++) {
        free(rooms[room]);
    }
}

// Gives this rank the core of its number, if every rank can have one.
static void pin(void) {
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < ranks) {
        return;
    }
    for (int core = 0, allowed = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &cores) && allowed++ != rank) {
            CPU_CLR(core, &cores);
        }
    }
    sched_setaffinity(0, sizeof cores, &cores);
#endif
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    pin();
    own_counts = allocate(sizeof(int) * ranks);
    counts = allocate(sizeof(int) * ranks);
    starts = allocate(sizeof(int) * ranks);
    for (size_t index = 0; index < sizeof CALLS / sizeof CALLS[0]; index++) {
        for (int size = 2; size < argc && strcmp(argv[1], CALLS[index].name) == 0; size++) {
            measure(&CALLS[index], strtol(argv[size], NULL, 10));
        }
    }
    MPI_Finalize();
    return EXIT_SUCCESS;
}
