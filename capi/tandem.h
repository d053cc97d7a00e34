// Tandem's C ABI: stores, process groups, futures, the caching allocator and
// errors, in C99. It is all that libtandem.so exports. docs/reference/c-abi.md
// is the guide.
//
// Errors. A function that can fail returns a tandem_error, which the caller
// frees, or NULL on success. Its results go to its last arguments, and are NULL
// after an error. No C++ exception leaves the library.
//
// Handles. Each handle is released exactly once, by the function that is named
// for that, and releasing NULL does nothing. An object lasts for as long as
// others need it, so handles may be released in any order. Any number of
// threads may use a handle at once.
//
// Structs. One that starts with `struct_size` may gain fields in later
// releases. Set that field to the struct's size and zero the others, as
// `tandem_group_options options = {sizeof options};` does. Zero then stands for
// each field's default.
//
// Compatibility. A program that was built against this header runs with every
// later libtandem.so.1.

#ifndef TANDEM_TANDEM_H_
#define TANDEM_TANDEM_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

typedef struct tandem_error tandem_error;
typedef struct tandem_bytes tandem_bytes;
typedef struct tandem_store tandem_store;
typedef struct tandem_store_server tandem_store_server;
typedef struct tandem_stream tandem_stream;
typedef struct tandem_allocator tandem_allocator;
typedef struct tandem_block tandem_block;
typedef struct tandem_future tandem_future;
typedef struct tandem_group tandem_group;

// Returns the release of the library that is loaded, such as "0.1.0".
const char* tandem_version(void);

// A time in milliseconds. A negative one means no limit.
typedef int64_t tandem_milliseconds;
enum { TANDEM_FOREVER = -1 };

// ---------------------------------------------------------------------------
// Errors
// ---------------------------------------------------------------------------

// The kind of an error. The values are those of absl::StatusCode and gRPC.
typedef int32_t tandem_code;
enum {
  TANDEM_OK = 0,
  TANDEM_CANCELLED = 1,  // A rank aborted the group.
  TANDEM_UNKNOWN = 2,
  TANDEM_INVALID_ARGUMENT = 3,   // This call is wrong.
  TANDEM_DEADLINE_EXCEEDED = 4,  // A rank or a key did not arrive in time.
  TANDEM_NOT_FOUND = 5,
  TANDEM_ALREADY_EXISTS = 6,
  TANDEM_PERMISSION_DENIED = 7,
  TANDEM_RESOURCE_EXHAUSTED = 8,   // Memory, descriptors or threads ran out.
  TANDEM_FAILED_PRECONDITION = 9,  // The ranks' calls disagree.
  TANDEM_ABORTED = 10,
  TANDEM_OUT_OF_RANGE = 11,
  TANDEM_UNIMPLEMENTED = 12,
  TANDEM_INTERNAL = 13,
  TANDEM_UNAVAILABLE = 14,  // A rank or the store is gone.
  TANDEM_DATA_LOSS = 15,
  TANDEM_UNAUTHENTICATED = 16
};

// These three describe `error`. For NULL they give TANDEM_OK, an empty message
// and no ranks. The pointers are valid until the error is freed.
tandem_code tandem_error_code(const tandem_error* error);
const char* tandem_error_message(const tandem_error* error);

// Returns how many ranks are at fault. Unless `ranks` is NULL, it points
// `*ranks` at them, in ascending order.
size_t tandem_error_ranks(const tandem_error* error, const int** ranks);

// Returns 1 if `error`, which `own_rank` got, means that the ranks at fault are
// lost, so that the others should regroup: they have died, are silent or have
// aborted the group. Returns 0 for NULL, and for a rank's own abort.
int tandem_error_is_loss(const tandem_error* error, int own_rank);

// Makes an error for a store's callback to return. TANDEM_OK gives NULL.
tandem_error* tandem_error_create(tandem_code code, const char* message);

void tandem_error_free(tandem_error* error);

// ---------------------------------------------------------------------------
// Stores: the key-value tables through which ranks find each other
// ---------------------------------------------------------------------------

// A tandem_bytes holds a value that was read from a store. A zero byte follows
// its data, and is not counted in its size.
const char* tandem_bytes_data(const tandem_bytes* bytes);
size_t tandem_bytes_size(const tandem_bytes* bytes);
tandem_error* tandem_bytes_create(const void* data, size_t size,
                                  tandem_bytes** bytes);
void tandem_bytes_free(tandem_bytes* bytes);

// Starts a server of PyTorch's TCPStore protocol, which listens only on the
// address of `host`. Port 0 lets the kernel choose.
tandem_error* tandem_store_server_start(const char* host, int port,
                                        tandem_store_server** server);
int tandem_store_server_port(const tandem_store_server* server);
// Stops the server and releases its handle.
void tandem_store_server_stop(tandem_store_server* server);

// Connects to Tandem's or PyTorch's server. `timeout` limits the wait for the
// server to start, and each later call that takes no timeout of its own.
tandem_error* tandem_store_connect(const char* host, int port,
                                   tandem_milliseconds timeout,
                                   tandem_store** store);

// Opens the store in the file `path`, which it creates if need be.
tandem_error* tandem_store_open_file(const char* path,
                                     tandem_milliseconds timeout,
                                     tandem_store** store);

// A store of your own. Each function does what the tandem_store_ function of
// the same name does, atomically, and may be called on any thread. The library
// frees the errors and the tandem_bytes that they return. Only `release` is
// optional.
typedef struct tandem_store_callbacks {
  size_t struct_size;
  void* context;  // The first argument of each function.
  tandem_error* (*set)(void* context, const char* key, const void* value,
                       size_t size);
  // Does not wait. If the key is missing, it succeeds and leaves `*value` NULL.
  // The library waits for a key by calling it again, less and less often.
  tandem_error* (*get)(void* context, const char* key, tandem_bytes** value);
  tandem_error* (*add)(void* context, const char* key, int64_t amount,
                       int64_t* total);
  tandem_error* (*append)(void* context, const char* key, const void* value,
                          size_t size);
  tandem_error* (*compare_set)(void* context, const char* key,
                               const void* expected, size_t expected_size,
                               const void* desired, size_t desired_size,
                               tandem_bytes** current);
  tandem_error* (*remove)(void* context, const char* key, int* existed);
  // Runs once, when no handle or group needs the store any more. It does not
  // run if tandem_store_from_callbacks fails.
  void (*release)(void* context);
} tandem_store_callbacks;

tandem_error* tandem_store_from_callbacks(
    const tandem_store_callbacks* callbacks, tandem_store** store);

tandem_error* tandem_store_set(tandem_store* store, const char* key,
                               const void* value, size_t size);

// Waits up to `timeout` for `key` to exist, and returns its value.
tandem_error* tandem_store_get(tandem_store* store, const char* key,
                               tandem_milliseconds timeout,
                               tandem_bytes** value);

// Adds `amount` to the counter at `key`, which is stored as decimal text. A
// missing key counts as 0.
tandem_error* tandem_store_add(tandem_store* store, const char* key,
                               int64_t amount, int64_t* total);

// Appends to the value of `key`, and creates the key if it is missing.
tandem_error* tandem_store_append(tandem_store* store, const char* key,
                                  const void* value, size_t size);

// Sets `key` to `desired` if it holds `expected`, or if it is missing and
// `expected` is empty. `*current` is the key's value afterwards, or `expected`
// if the key is still missing.
tandem_error* tandem_store_compare_set(tandem_store* store, const char* key,
                                       const void* expected,
                                       size_t expected_size,
                                       const void* desired, size_t desired_size,
                                       tandem_bytes** current);

tandem_error* tandem_store_remove(tandem_store* store, const char* key,
                                  int* existed);

void tandem_store_release(tandem_store* store);

// ---------------------------------------------------------------------------
// GPU streams
// ---------------------------------------------------------------------------

// Wraps `cuda_stream`, a cudaStream_t of the GPU `cuda_device`. NULL means the
// legacy default stream. The CUDA stream must outlive the handle, and every
// block and operation that has used it.
//
// Wherever a function takes a tandem_stream, NULL stands for the host.
tandem_error* tandem_stream_wrap_cuda(int cuda_device, void* cuda_stream,
                                      tandem_stream** stream);
void tandem_stream_release(tandem_stream* stream);

// ---------------------------------------------------------------------------
// The caching allocator
// ---------------------------------------------------------------------------

typedef struct tandem_allocator_options {
  size_t struct_size;
  // The most memory to hold, in live and cached blocks together. The default is
  // all that the device, or the container, has.
  size_t limit_bytes;
  // Every block starts at a multiple of this power of two, from 64 to 4096. The
  // default is 64, or 256 on a GPU.
  size_t alignment;
  // If `on_gpu` is not zero, the memory is that of the GPU `cuda_device`.
  int on_gpu;
  int cuda_device;
} tandem_allocator_options;

typedef struct tandem_memory_stats {
  size_t struct_size;
  size_t live_bytes;  // The requested sizes of the blocks that are not freed.
  size_t peak_live_bytes;
  size_t reserved_bytes;  // Held from the system, whether live or cached.
  size_t peak_reserved_bytes;
  size_t backing_calls;  // How many times memory was taken or returned.
} tandem_memory_stats;

// `options` may be NULL.
tandem_error* tandem_allocator_create(const tandem_allocator_options* options,
                                      tandem_allocator** allocator);

// Fills in `stats`, whose `struct_size` the caller sets.
tandem_error* tandem_allocator_stats(const tandem_allocator* allocator,
                                     tandem_memory_stats* stats);

// Returns the cached memory that nothing uses to the system.
tandem_error* tandem_allocator_trim(tandem_allocator* allocator);

void tandem_allocator_release(tandem_allocator* allocator);

// Allocates uninitialised memory that is ready for the work queued on `stream`
// from now on. For a GPU's allocator, NULL means the GPU's default stream.
tandem_error* tandem_allocate(tandem_allocator* allocator, size_t bytes,
                              const tandem_stream* stream,
                              tandem_block** block);

void* tandem_block_data(const tandem_block* block);

// Keeps the block's memory from reuse until `stream` has finished the work that
// is queued on it when the block is freed. The stream on which the block was
// allocated needs no such call.
tandem_error* tandem_block_record_stream(tandem_block* block,
                                         const tandem_stream* stream);

void tandem_block_free(tandem_block* block);

// ---------------------------------------------------------------------------
// Futures
// ---------------------------------------------------------------------------

// A future is the result of an operation. It becomes final once, whether or not
// anyone waits. From then on, and only then, nothing touches the operation's
// memory.

// Blocks until the future is final, and returns its error. The calling thread
// advances the operation meanwhile, which is faster than any other way.
tandem_error* tandem_future_wait(tandem_future* future);

// Blocks likewise for at most `timeout`, which may be 0, and returns whether
// the future is final. Giving up cancels nothing.
int tandem_future_wait_for(tandem_future* future, tandem_milliseconds timeout);

// Calls `callback` once the future is final, with its error or NULL. The error
// is valid only during that call. If the future is final already, the call
// happens before this function returns, as it may if the future becomes final
// meanwhile. Otherwise it happens on a thread of the library. There it may
// block and wait for other futures, as up to 64 callbacks of a group can at
// once.
tandem_error* tandem_future_on_ready(
    tandem_future* future,
    void (*callback)(void* context, const tandem_error* error), void* context);

// Makes the work queued on `stream` from now on wait for the operation. That
// does not show whether the operation succeeds.
tandem_error* tandem_future_wait_on(tandem_future* future,
                                    const tandem_stream* stream);

// Returns the rank whose message a single receive took, once it has succeeded.
// Before that, and for any other operation, it returns -1.
int tandem_future_sender(tandem_future* future);

// Releases the handle. The operation goes on.
void tandem_future_release(tandem_future* future);

// ---------------------------------------------------------------------------
// Process groups
// ---------------------------------------------------------------------------

typedef struct tandem_group_options {
  size_t struct_size;
  // "shm", "tcp", "hybrid", "ucx" or "nccl". The default is what TANDEM_BACKEND
  // names, or else shm within a host and tcp between hosts.
  const char* backend;
  // The limit for creating the group, and for each operation. The default is
  // ten minutes.
  tandem_milliseconds timeout;
  // This process's rank, and the number of ranks. If `size` is 0, both come
  // from the launcher's variables, such as RANK and WORLD_SIZE.
  int rank;
  int size;
  // The default is the TCP store at MASTER_ADDR and MASTER_PORT, which rank 0
  // hosts unless the launcher does.
  tandem_store* store;
  // The host of the server behind `store`, if it has one. Across hosts, each
  // rank listens on the address from which it reaches that host.
  const char* store_host;
  // Distinguishes groups that are created at the same time on one store.
  const char* name;
  // The GPU of the nccl backend. It is as wide as a pointer so that the struct
  // ends without padding, where a later field could hide.
  int64_t cuda_device;
} tandem_group_options;

// Joins a group, and returns once it is usable on every rank. `options` may be
// NULL. If TANDEM_JOIN is 1 and the options give no rank and size, it works
// like tandem_group_join.
tandem_error* tandem_group_create(const tandem_group_options* options,
                                  tandem_group** group);

// Creates an independent group of `ranks`, numbered in the order given. Each of
// them must call it with the same list. Any other rank gets NULL.
tandem_error* tandem_group_subgroup(tandem_group* group, const int* ranks,
                                    size_t count, tandem_group** subgroup);

// Creates a subgroup for each `color`, numbered by `key` and then by rank.
// Every rank must call it. One with a negative colour gets NULL.
tandem_error* tandem_group_split(tandem_group* group, int color, int key,
                                 tandem_group** subgroup);

int tandem_group_rank(const tandem_group* group);
int tandem_group_size(const tandem_group* group);

// Returns the name of the group's backend, which lasts as long as the handle.
const char* tandem_group_backend(const tandem_group* group);

// Returns an allocator of the memory on which the group is fastest.
tandem_error* tandem_group_allocator(tandem_group* group,
                                     tandem_allocator** allocator);

// Returns a store that only the group's members share, inside the store through
// which they met. When regrouping or growing replaces the group, its keys are
// deleted, except in a subgroup or a store of callbacks. This call fails after
// tandem_group_close.
tandem_error* tandem_group_store(tandem_group* group, tandem_store** store);

// Replaces this rank's timeout, for the operations whose turn has not come yet.
tandem_error* tandem_group_set_timeout(tandem_group* group,
                                       tandem_milliseconds timeout);

// Returns an error if a peer is known to have died, or a rank to have failed
// the group. It neither waits nor communicates.
tandem_error* tandem_group_check_peers(tandem_group* group);

// Fails the group on all ranks, with TANDEM_CANCELLED and `reason`.
tandem_error* tandem_group_abort(tandem_group* group, const char* reason);

// Refuses new operations, waits for those that are pending, and returns the
// group's failure if it had one. If some are still pending after
// `grace_period`, it aborts the group. A process that hosts the store waits for
// the other ranks to close too, but at most a second longer than that.
tandem_error* tandem_group_close(tandem_group* group,
                                 tandem_milliseconds grace_period);

// Closes the group if need be, and releases the handle. It waits up to five
// seconds for pending operations and callbacks, which then go on without it.
void tandem_group_release(tandem_group* group);

// ---------------------------------------------------------------------------
// Healing: a job replaces its group when ranks are lost or processes join
// ---------------------------------------------------------------------------

typedef struct tandem_regroup_options {
  size_t struct_size;
  // How long to wait for a rank that is not known to be lost, and then again
  // for the new group to form. It must cover the computation between two of a
  // rank's calls. The default is 30 seconds.
  tandem_milliseconds patience;
  // The call fails with TANDEM_FAILED_PRECONDITION if fewer of the group's
  // ranks than this go on. The default is 1.
  int min_size;
  // tandem_group_grow admits processes only until the group has this many
  // ranks. By default there is no limit. tandem_group_regroup ignores it.
  int max_size;
} tandem_regroup_options;

// Creates a group of the survivors of this group's failure, in their old order
// and with the old settings. If `group` has not failed, this call fails it.
// Each survivor calls it once, before it closes or releases `group`. A rank
// that comes too late gets TANDEM_ABORTED. `options` may be NULL.
tandem_error* tandem_group_regroup(tandem_group* group,
                                   const tandem_regroup_options* options,
                                   tandem_group** new_group);

// Admits the processes that are waiting to join. It is a collective. If none is
// waiting, it costs one allreduce of a byte, and `*new_group` is NULL.
// Otherwise it closes `group`, which the caller still releases, and
// `*new_group` has the members in their old order and then those that joined.
//
// After an error `group` has failed. If tandem_error_is_loss, call
// tandem_group_regroup. That repeats the error if it came while processes were
// being admitted, since such an error is final. `options` may be NULL.
tandem_error* tandem_group_grow(tandem_group* group,
                                const tandem_regroup_options* options,
                                tandem_group** new_group);

// Waits, for at most the options' timeout, until the running job of the
// options' name admits this process with tandem_group_grow. The job decides the
// rank and size, so the options must give neither. `options` may be NULL.
tandem_error* tandem_group_join(const tandem_group_options* options,
                                tandem_group** group);

// Returns the group's number in its job. The first group has epoch 0, and each
// group that replaces another has a higher one.
int64_t tandem_group_epoch(const tandem_group* group);

// Returns the size of the job's first group.
int tandem_group_initial_size(const tandem_group* group);

// Returns the group's size if this process made it from another group, and
// otherwise 0, as in a process that has just joined. Unless `ranks` is NULL, it
// points `*ranks` at each member's rank in that parent, or -1 for a member that
// has just joined. The array lasts as long as the handle.
size_t tandem_group_parent_ranks(const tandem_group* group, const int** ranks);

// ---------------------------------------------------------------------------
// Operations on arrays
// ---------------------------------------------------------------------------

typedef int32_t tandem_dtype;
enum {
  TANDEM_FLOAT32 = 0,
  TANDEM_FLOAT64 = 1,
  TANDEM_FLOAT16 = 2,
  TANDEM_BFLOAT16 = 3,
  TANDEM_INT8 = 4,
  TANDEM_INT16 = 5,
  TANDEM_INT32 = 6,
  TANDEM_INT64 = 7,
  TANDEM_UINT8 = 8,
  TANDEM_UINT16 = 9,
  TANDEM_UINT32 = 10,
  TANDEM_UINT64 = 11,
  TANDEM_BOOL = 12
};

typedef int32_t tandem_reduce_op;
enum {
  TANDEM_SUM = 0,
  TANDEM_AVERAGE = 1,
  TANDEM_PRODUCT = 2,
  TANDEM_MIN = 3,
  TANDEM_MAX = 4,
  TANDEM_BIT_AND = 5,
  TANDEM_BIT_OR = 6,
  TANDEM_BIT_XOR = 7
};

// The peer of a receive that takes the first message from any rank. It is not
// -1, which `rank - 1` gives by mistake.
enum { TANDEM_ANY_RANK = INT32_MIN };

// Every rank must issue the same collectives in the same order. The ranks'
// calls are compared every time. A difference, a lost rank or a timeout fails
// all pending operations on all ranks, and leaves the group failed for good.
//
// If `future` is NULL, an operation blocks until it has ended, and returns its
// error. Otherwise it returns at once, with an error only if it refuses its
// arguments, and the caller keeps the memory alive until the future is final. A
// group survives a refused collective only if every rank refused it.
//
// The arrays are in the host's memory, and hold `count` elements of `dtype`. An
// array called `whole` holds that many for each rank, in order of rank. Where
// only the root uses it, the other ranks may pass NULL.

tandem_error* tandem_barrier(tandem_group* group, tandem_future** future);

tandem_error* tandem_broadcast(tandem_group* group, void* data, int64_t count,
                               tandem_dtype dtype, int root,
                               tandem_future** future);

// Replaces `data` with its reduction. Every rank gets the same bits.
tandem_error* tandem_all_reduce(tandem_group* group, void* data, int64_t count,
                                tandem_dtype dtype, tandem_reduce_op op,
                                tandem_future** future);

// Replaces `data` with its reduction on rank `root` alone.
tandem_error* tandem_reduce(tandem_group* group, void* data, int64_t count,
                            tandem_dtype dtype, tandem_reduce_op op, int root,
                            tandem_future** future);

tandem_error* tandem_all_gather(tandem_group* group, const void* part,
                                void* whole, int64_t count, tandem_dtype dtype,
                                tandem_future** future);

tandem_error* tandem_gather(tandem_group* group, const void* part, void* whole,
                            int64_t count, tandem_dtype dtype, int root,
                            tandem_future** future);

tandem_error* tandem_scatter(tandem_group* group, const void* whole, void* part,
                             int64_t count, tandem_dtype dtype, int root,
                             tandem_future** future);

tandem_error* tandem_reduce_scatter(tandem_group* group, const void* whole,
                                    void* part, int64_t count,
                                    tandem_dtype dtype, tandem_reduce_op op,
                                    tandem_future** future);

// Copies part j of rank i's input into part i of rank j's output.
tandem_error* tandem_all_to_all(tandem_group* group, const void* whole_input,
                                void* whole_output, int64_t count,
                                tandem_dtype dtype, tandem_future** future);

// A receive takes the oldest message from its peer that has its tag, and both
// must have the same type and count. A tag must not be negative.
tandem_error* tandem_send(tandem_group* group, const void* data, int64_t count,
                          tandem_dtype dtype, int to, int tag,
                          tandem_future** future);
tandem_error* tandem_recv(tandem_group* group, void* data, int64_t count,
                          tandem_dtype dtype, int from, int tag,
                          tandem_future** future);

// ---------------------------------------------------------------------------
// Operations in their general form: strides, lists, uneven parts and GPUs
// ---------------------------------------------------------------------------

// A strided view of the caller's memory, whose elements are taken in row-major
// order. `shape` and `strides` need to last only for the call.
typedef struct tandem_tensor {
  void* data;  // The first element, which must be aligned for its type.
  tandem_dtype dtype;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides;  // In elements. NULL means contiguous.
} tandem_tensor;

typedef int32_t tandem_collective_kind;
enum {
  TANDEM_BARRIER = 0,
  TANDEM_BROADCAST = 1,
  TANDEM_ALL_REDUCE = 2,
  TANDEM_REDUCE = 3,
  TANDEM_ALL_GATHER = 4,
  TANDEM_GATHER = 5,
  TANDEM_SCATTER = 6,
  TANDEM_REDUCE_SCATTER = 7,
  TANDEM_ALL_TO_ALL = 8,
  // Takes the place of a collective that the caller has refused for its own
  // reasons, so that ranks which did issue it get an error.
  TANDEM_REFUSED = 9
};

typedef struct tandem_collective {
  size_t struct_size;
  tandem_collective_kind kind;
  tandem_reduce_op op;
  // What the collective reads and writes. Each list stands for the elements of
  // its tensors, end to end. A broadcast, allreduce or reduce works in place on
  // `outputs`, and ignores `inputs`.
  const tandem_tensor* inputs;
  size_t num_inputs;
  const tandem_tensor* outputs;
  size_t num_outputs;
  // For a list that the collective divides among the ranks: the number of
  // elements in each rank's part, or NULL if the parts are equal. An all-to-all
  // takes both or neither.
  const int64_t* input_counts;
  const int64_t* output_counts;
  // If it is not NULL, the tensors are in the memory of this stream's GPU, and
  // the collective starts after the work that is queued on the stream.
  const tandem_stream* stream;
  // If it is not 0, it replaces the group's timeout for this call.
  tandem_milliseconds timeout;
  int64_t root;
} tandem_collective;

tandem_error* tandem_issue(tandem_group* group,
                           const tandem_collective* collective,
                           tandem_future** future);

typedef struct tandem_transfer {
  tandem_tensor tensor;
  int32_t sends;  // 1 for a send, 0 for a receive.
  int32_t peer;   // TANDEM_ANY_RANK only in a batch of one receive.
  int32_t tag;
  int32_t reserved;  // Must be 0.
} tandem_transfer;

// Sends and receives that are issued as one operation. They progress together,
// so their order cannot cause a deadlock.
typedef struct tandem_batch {
  size_t struct_size;
  const tandem_transfer* transfers;
  size_t num_transfers;
  const tandem_stream* stream;  // As in tandem_collective.
} tandem_batch;

tandem_error* tandem_issue_batch(tandem_group* group, const tandem_batch* batch,
                                 tandem_future** future);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // TANDEM_TANDEM_H_
