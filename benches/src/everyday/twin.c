// The calls of `fabric-bench everyday`, as a plain MPI program. `ours.rs` has the same, and explains the method.
//
// Its arguments are a call and sizes in bytes. Rank 0 prints each size, and the microseconds of one call.

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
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

static const struct call {
    const char *name;
    void (*make)(long turn);
} CALLS[] = {
    {"send_and_receive", round_trip}, {"call_with", round_trip},  {"send_receive", send_receive},
    {"broadcast", broadcast},         {"all_reduce", all_reduce}, {"all_gather", all_gather},
    {"all_to_all", all_to_all},       {"barrier", barrier},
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
    first = allocate(sizeof(double) * count * ranks);
    second = allocate(sizeof(double) * count * ranks);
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
