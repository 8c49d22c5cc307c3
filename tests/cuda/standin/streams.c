// Copies, which happen as late as they may: not before the caller waits for them, or has polled for a while.
#include <time.h>

#include "standin.h"

enum { POLLS_BEFORE_READY = 3, NANOSECONDS_BEFORE_READY = 100000 };

struct cuda_stream {
    struct cuda_context *context;
    uint64_t context_id;
};

struct cuda_event {
    struct cuda_stream owner, *stream;
    // It follows the copies with lower ids.
    uint64_t id;
    int64_t recorded_at;
    int polls;
};

struct copy {
    struct copy *next;
    uint64_t id;
    // It is NULL for the default stream.
    const struct cuda_stream *stream;
    const struct cuda_context *context;
    char *to;
    const char *from;
    size_t length;
    void *own_source;
};

static struct copy *copies;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void finish_where(bool (*is_due)(const struct copy *, const void *), const void *argument) {
    for (struct copy **link = &copies; *link;) {
        struct copy *copy = *link;
        if (!is_due(copy, argument)) {
            link = &copy->next;
            continue;
        }
        memmove(copy->to, copy->from, copy->length);
        *link = copy->next;
        free(copy->own_source);
        free(copy);
    }
}

static bool is_in_context(const struct copy *copy, const void *context) {
    return !context || copy->context == context;
}

static bool is_on_stream(const struct copy *copy, const void *stream) {
    return copy->stream == stream;
}

static bool is_before_event(const struct copy *copy, const void *argument) {
    const struct cuda_event *event = argument;
    return copy->stream == event->stream && copy->id < event->id;
}

void finish_copies(const struct cuda_context *context) {
    finish_where(is_in_context, context);
}

void finish_default_stream(void) {
    finish_where(is_on_stream, NULL);
}

bool is_being_copied(const struct allocation *allocation) {
    for (struct copy *copy = copies; copy; copy = copy->next)
        if ((size_t)(copy->to - allocation->bytes) < allocation->length ||
            (size_t)(copy->from - allocation->bytes) < allocation->length)
            return true;
    return false;
}

static int enqueue(struct copy copy) {
    struct copy **link = &copies;
    while (*link)
        link = &(*link)->next;
    copy.id = next_id();
    copy.context = current_context();
    *link = memcpy(allocate(sizeof copy), &copy, sizeof copy);
    return SUCCESS;
}

// Returns where the contents of device memory are, or NULL if the bytes leave their allocation.
static char *contents_of(const void *start, size_t length) {
    struct allocation *known = allocation_of(start, length);
    if (known && known->kind == IMPORTED && known->context != current_context())
        broken_rule("an IPC handle is used in another context than has opened it");
    return known && known->kind != REGISTERED ? known->bytes + ((const char *)start - known->start) : NULL;
}

static void check_stream(const struct cuda_stream *stream) {
    if (!stream)
        broken_rule("the default stream is the application's");
    if (stream->context != current_context() || stream->context_id != stream->context->id)
        broken_rule("a stream or an event is used outside its context, or after that was destroyed");
}

static int start_copy(void *to, const void *from, size_t length, const struct cuda_stream *stream) {
    check_stream(stream);
    return to && from ? enqueue((struct copy){.stream = stream, .to = to, .from = from, .length = length})
                      : INVALID_VALUE;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t length, struct cuda_stream *stream) {
    BEGIN_CALL_IN_CONTEXT();
    return start_copy(contents_of(to, length), from, length, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t length, struct cuda_stream *stream) {
    BEGIN_CALL_IN_CONTEXT();
    return start_copy(to, contents_of(from, length), length, stream);
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t length, struct cuda_stream *stream) {
    BEGIN_CALL_IN_CONTEXT();
    return start_copy(contents_of(to, length), contents_of(from, length), length, stream);
}

// As the real one may, it returns once it has read the source.
int cuMemcpyHtoD_v2(void *to, const void *from, size_t length) {
    BEGIN_CALL_IN_CONTEXT();
    char *contents = contents_of(to, length);
    if (!contents)
        return INVALID_VALUE;
    void *source = memcpy(allocate(length), from, length);
    enqueue((struct copy){.to = contents, .from = source, .length = length, .own_source = source});
    if (allocation_of(to, length)->is_synchronous || current_context()->flags & CONTEXT_SYNC_MEMOPS)
        finish_default_stream();
    return SUCCESS;
}

// It waits for no other stream, so it shows what has really landed.
int cuMemcpyDtoH_v2(void *to, const void *from, size_t length) {
    BEGIN_CALL_IN_CONTEXT();
    const char *contents = contents_of(from, length);
    finish_default_stream();
    if (contents)
        memcpy(to, contents, length);
    return contents ? SUCCESS : INVALID_VALUE;
}

EXPORTED int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    BEGIN_CALL_IN_CONTEXT();
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

int cuStreamCreateWithPriority(struct cuda_stream **stream, unsigned flags, int priority) {
    BEGIN_CALL_IN_CONTEXT();
    (void)priority;
    if (flags != CUDA_NON_BLOCKING_STREAM)
        broken_rule("a blocking stream holds up the default stream");
    *stream = allocate(sizeof **stream);
    **stream = (struct cuda_stream){current_context(), current_context()->id};
    return SUCCESS;
}

int cuStreamSynchronize(struct cuda_stream *stream) {
    BEGIN_CALL_IN_CONTEXT();
    check_stream(stream);
    if (!is_safe_during_capture())
        return CAPTURE_UNSUPPORTED;
    finish_where(is_on_stream, stream);
    return SUCCESS;
}

EXPORTED int cuEventCreate(struct cuda_event **event, unsigned flags) {
    BEGIN_CALL_IN_CONTEXT();
    (void)flags;
    *event = allocate(sizeof **event);
    (*event)->owner = (struct cuda_stream){current_context(), current_context()->id};
    return SUCCESS;
}

EXPORTED int cuEventRecord(struct cuda_event *event, struct cuda_stream *stream) {
    BEGIN_CALL_IN_CONTEXT();
    check_stream(&event->owner);
    check_stream(stream);
    *event = (struct cuda_event){event->owner, stream, next_id(), now(), 0};
    return SUCCESS;
}

static int reach(const struct cuda_event *event, bool is_due) {
    check_stream(&event->owner);
    if (!is_safe_during_capture())
        return CAPTURE_UNSUPPORTED;
    if (is_due)
        finish_where(is_before_event, event);
    return is_due ? SUCCESS : NOT_READY;
}

EXPORTED int cuEventSynchronize(struct cuda_event *event) {
    BEGIN_CALL_IN_CONTEXT();
    return reach(event, true);
}

EXPORTED int cuEventQuery(struct cuda_event *event) {
    BEGIN_CALL_IN_CONTEXT();
    return reach(event, ++event->polls > POLLS_BEFORE_READY &&
                            now() > event->recorded_at + NANOSECONDS_BEFORE_READY);
}
