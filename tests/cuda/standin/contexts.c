// Contexts, each thread's stack of them, and the capture of graphs.
#include "standin.h"

enum { STACK_DEPTH = 8, CAPTURE_RELAXED = 2 };

static struct cuda_context primaries[DEVICES];
static _Thread_local struct cuda_context *stack[STACK_DEPTH];
static _Thread_local int depth, capture_mode;
static bool is_capturing, is_capture_spoilt;

struct cuda_context *current_context(void) {
    return depth > 0 && stack[depth - 1]->id ? stack[depth - 1] : NULL;
}

// The handle of a primary context outlasts a reset. Any other is freed.
static void check_handle(const struct cuda_context *context) {
    if (!context->is_primary && !context->id)
        broken_rule("a context is used after it was destroyed");
}

static int push(struct cuda_context *context) {
    check_handle(context);
    if (depth == STACK_DEPTH)
        broken_rule("contexts are pushed and not popped");
    stack[depth++] = context;
    return SUCCESS;
}

static int destroy(struct cuda_context *context) {
    finish_copies(context);
    remove_allocations_of(context);
    context->id = 0;
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(struct cuda_context **context, int device) {
    BEGIN_CALL();
    *context = &primaries[device];
    if (!primaries[device].id)
        primaries[device] = (struct cuda_context){device, next_id(), .is_primary = true};
    return SUCCESS;
}

EXPORTED int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    BEGIN_CALL();
    *flags = 0;
    *is_active = primaries[device].id != 0;
    return SUCCESS;
}

// A test holds its own reference to the end.
EXPORTED int cuDevicePrimaryCtxRelease_v2(int device) {
    BEGIN_CALL();
    return primaries[device].id ? SUCCESS : INVALID_CONTEXT;
}

int cuDevicePrimaryCtxReset_v2(int device) {
    BEGIN_CALL();
    return destroy(&primaries[device]);
}

int cuCtxCreate_v2(struct cuda_context **context, unsigned flags, int device) {
    BEGIN_CALL();
    (void)flags;
    *context = allocate(sizeof **context);
    **context = (struct cuda_context){device, next_id(), .is_primary = false};
    return push(*context);
}

int cuCtxDestroy_v2(struct cuda_context *context) {
    BEGIN_CALL();
    if (!context)
        return INVALID_VALUE;
    depth -= current_context() == context;
    return destroy(context);
}

EXPORTED int cuCtxGetId(struct cuda_context *context, uint64_t *id) {
    BEGIN_CALL();
    context = context ? context : current_context();
    if (!context)
        return INVALID_CONTEXT;
    check_handle(context);
    *id = context->id;
    return *id ? SUCCESS : CONTEXT_IS_DESTROYED;
}

EXPORTED int cuCtxPushCurrent_v2(struct cuda_context *context) {
    BEGIN_CALL();
    return push(context);
}

EXPORTED int cuCtxPopCurrent_v2(struct cuda_context **context) {
    BEGIN_CALL();
    if (depth == 0)
        broken_rule("a context is popped that was not pushed");
    depth--;
    if (context)
        *context = stack[depth];
    return SUCCESS;
}

int cuCtxSetCurrent(struct cuda_context *context) {
    BEGIN_CALL();
    depth -= depth > 0;
    return context ? push(context) : SUCCESS;
}

int cuCtxGetCurrent(struct cuda_context **context) {
    BEGIN_CALL();
    *context = depth > 0 ? stack[depth - 1] : NULL;
    return SUCCESS;
}

EXPORTED int cuCtxGetDevice(int *device) {
    BEGIN_CALL_IN_CONTEXT();
    *device = current_context()->device;
    return SUCCESS;
}

EXPORTED int cuCtxGetFlags(unsigned *flags) {
    BEGIN_CALL_IN_CONTEXT();
    *flags = current_context()->flags;
    return SUCCESS;
}

EXPORTED int cuCtxSetFlags(unsigned flags) {
    BEGIN_CALL_IN_CONTEXT();
    current_context()->flags = flags;
    return SUCCESS;
}

int cuCtxSynchronize(void) {
    BEGIN_CALL_IN_CONTEXT();
    finish_copies(current_context());
    return SUCCESS;
}

EXPORTED int cuThreadExchangeStreamCaptureMode(int *mode) {
    BEGIN_CALL();
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

bool is_safe_during_capture(void) {
    bool is_safe = !is_capturing || capture_mode == CAPTURE_RELAXED;
    is_capture_spoilt |= !is_safe;
    return is_safe;
}

int cuStreamBeginCapture_v2(struct cuda_stream *stream, int mode) {
    BEGIN_CALL_IN_CONTEXT();
    is_capturing = stream && mode == CUDA_CAPTURE_GLOBALLY;
    is_capture_spoilt = false;
    return is_capturing ? SUCCESS : INVALID_VALUE;
}

int cuStreamEndCapture(struct cuda_stream *stream, void **graph) {
    BEGIN_CALL_IN_CONTEXT();
    *graph = stream;
    is_capturing = false;
    return is_capture_spoilt ? CAPTURE_INVALIDATED : SUCCESS;
}
