/* Holds the C interface to its header: adoption and launches on OpenCL if the argument is "opencl", and else the
 * rest on the mock. Each test runs in a process of its own. */
#define _GNU_SOURCE
#include <gpu_tether.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "opencl.h"

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)
#define OK(call) EXPECT((call) == GT_OK)

enum { MIB = 1 << 20, FOREVER = -1 };

static gt_context *context;
static gt_queue *queue;

static void start(const gt_options *options) {
    OK(gt_context_new("mock", GT_DEFAULT_DEVICE, options, &context, NULL));
    OK(gt_queue_new(context, &queue, NULL));
}

static void finish(void) {
    gt_close_report report = {.size = sizeof report};
    gt_queue_release(queue);
    OK(gt_context_close(context, FOREVER, NULL, &report, NULL));
    EXPECT(report.released);
    gt_context_release(context);
}

static gt_buffer *filled(size_t bytes, char value) {
    gt_buffer *buffer;
    OK(gt_queue_alloc(queue, bytes, &buffer, NULL));
    OK(gt_queue_fill(queue, buffer, 0, bytes, &value, 1, NULL, NULL));
    return buffer;
}

static void expect_bytes(gt_buffer *buffer, const char *expected) {
    gt_buffer *pinned;
    void *data;
    OK(gt_queue_download(queue, buffer, 0, strlen(expected), &pinned, NULL, NULL));
    OK(gt_buffer_map(pinned, GT_READ, FOREVER, NULL, &data, NULL));
    EXPECT(memcmp(data, expected, strlen(expected)) == 0);
    gt_buffer_release(pinned);
}

static gt_event *held(gt_gate **gate) {
    gt_event *event;
    OK(gt_mock_hold(queue, gate, NULL));
    OK(gt_queue_event(queue, &event, NULL));
    return event;
}

static bool is_readable(gt_descriptor *descriptor, int milliseconds) {
    struct pollfd entry = {.fd = gt_descriptor_fd(descriptor), .events = POLLIN};
    return poll(&entry, 1, milliseconds) == 1;
}

static gt_memory_stats memory(void) {
    gt_memory_stats stats = {.size = sizeof stats};
    OK(gt_context_stats(context, &stats, NULL, NULL, NULL));
    return stats;
}

static void devices_are_listed_and_bad_names_are_explained(void) {
    gt_devices *devices;
    gt_error *error;
    EXPECT(gt_abi_version() == GT_ABI_VERSION);
    OK(gt_devices_list("mock", &devices, NULL));
    EXPECT(strstr(gt_devices_name(devices, 1), "simulated") && !gt_devices_name(devices, 2));
    gt_devices_release(devices);
    EXPECT(gt_context_new("mock", 2, NULL, &context, NULL) == GT_UNAVAILABLE);
    EXPECT(gt_context_new("mock", -2, NULL, &context, NULL) == GT_INVALID);
    EXPECT(gt_context_new("metal", 0, NULL, &context, &error) == GT_INVALID && !context);
    EXPECT(strstr(gt_error_message(error), "opencl"));
    gt_error_release(error);
}

static void null_and_bad_arguments_get_errors_and_change_nothing(void) {
    start(NULL);
    gt_buffer *buffer = filled(8, 'a'), *untouched = NULL;
    gt_error *error;
    void *data;
    EXPECT(gt_queue_alloc(NULL, 1, &untouched, &error) == GT_NULL);
    EXPECT(strstr(gt_error_message(error), "`queue`"));
    gt_error_release(error);
    EXPECT(gt_queue_alloc(queue, 1, NULL, NULL) == GT_NULL);
    EXPECT(gt_queue_alloc(queue, SIZE_MAX, &untouched, NULL) == GT_TOO_LARGE);
    EXPECT(gt_queue_upload(queue, buffer, 0, NULL, 1, NULL, NULL) == GT_NULL);
    EXPECT(gt_queue_upload(queue, buffer, 6, "bbb", 3, NULL, NULL) == GT_OUT_OF_RANGE);
    EXPECT(gt_queue_download(queue, buffer, SIZE_MAX, 2, &untouched, NULL, NULL) == GT_OUT_OF_RANGE);
    EXPECT(gt_queue_fill(queue, buffer, 0, 6, "bbb", 3, NULL, NULL) == GT_INVALID);
    EXPECT(gt_queue_fill(queue, buffer, 0, 6, "bbbb", 4, NULL, NULL) == GT_INVALID);
    EXPECT(gt_buffer_map(buffer, GT_READ, 0, NULL, &data, NULL) == GT_INVALID);
    EXPECT(gt_event_wait(NULL, 0, NULL, NULL) == GT_NULL);
    EXPECT(gt_submission_commit(NULL, NULL, NULL) == GT_NULL);
    EXPECT(gt_context_raw(context, &data, NULL) == GT_UNSUPPORTED);
    EXPECT(gt_queue_adopt(context, NULL, GT_BORROWED, &queue, NULL) == GT_UNSUPPORTED);
    EXPECT(gt_context_adopt("mock", NULL, NULL, GT_OWNED, NULL, &context, NULL) == GT_UNSUPPORTED);
    EXPECT(gt_context_adopt("metal", NULL, NULL, GT_OWNED, NULL, &context, NULL) == GT_INVALID);
    EXPECT(gt_buffer_place(buffer, NULL) == GT_NULL);
    OK(gt_queue_upload(queue, buffer, 8, NULL, 0, NULL, NULL));

    gt_context *other;
    gt_queue *foreign;
    OK(gt_context_new("mock", 0, NULL, &other, NULL));
    OK(gt_queue_new(other, &foreign, NULL));
    EXPECT(gt_queue_fill(foreign, buffer, 0, 8, "b", 1, NULL, NULL) == GT_WRONG_CONTEXT);
    gt_context_release(other);
    gt_queue_release(foreign);

    void (*const releases[])(void *) = {
        gt_buffer_release, gt_cancel_release, gt_context_release, gt_descriptor_release,
        gt_devices_release, gt_error_release, gt_event_release, gt_kernel_release,
        gt_module_release, gt_owner_release, gt_queue_release,
    };
    for (size_t i = 0; i < sizeof releases / sizeof *releases; i++) {
        releases[i](NULL);
    }
    EXPECT(!untouched && memory().live_buffers == 1);
    expect_bytes(buffer, "aaaaaaaa");
    gt_buffer_release(buffer);
    finish();
}

static void structures_of_older_and_newer_callers_work(void) {
    struct {
        gt_options known;
        size_t newer;
    } options = {{.size = sizeof options}, 1};
    EXPECT(gt_context_new("mock", 0, &options.known, &context, NULL) == GT_UNSUPPORTED);
    options.known.size = 0;
    EXPECT(gt_context_new("mock", 0, &options.known, &context, NULL) == GT_INVALID);

    size_t *older = malloc(2 * sizeof *older);
    older[0] = 2 * sizeof *older, older[1] = 8 * MIB;
    start((gt_options *)older);
    EXPECT(memory().limit_bytes == 8 * MIB);
    OK(gt_context_stats(context, (gt_memory_stats *)older, NULL, NULL, NULL));
    EXPECT(older[0] == 2 * sizeof *older && older[1] == 0);
    free(older);
    finish();
}

static void copies_pass_through_pinned_memory(void) {
    start(NULL);
    gt_buffer *first = filled(8, 'a'), *second = filled(8, 'b'), *pinned;
    void *data;
    OK(gt_queue_alloc_pinned(queue, 4, &pinned, NULL));
    OK(gt_buffer_map(pinned, GT_WRITE, FOREVER, NULL, &data, NULL));
    memcpy(data, "wxyz", 4);
    OK(gt_queue_copy(queue, pinned, 1, first, 2, 3, NULL, NULL));
    OK(gt_queue_copy(queue, first, 1, second, 0, 5, NULL, NULL));
    OK(gt_queue_fill(queue, second, 6, 2, "12", 2, NULL, NULL));
    gt_buffer_release(pinned);
    gt_buffer_release(first);
    expect_bytes(second, "axyzab12");
    gt_buffer_release(second);
    finish();
}

static void conflicting_claims_are_refused_and_a_release_may_come_before_the_commit(void) {
    start(NULL);
    gt_buffer *buffer = filled(8, 'a');
    gt_submission *first, *second;
    gt_place place;
    OK(gt_queue_begin(queue, &first, NULL));
    OK(gt_queue_begin(queue, &second, NULL));
    OK(gt_submission_claim(first, buffer, GT_READ, &place, NULL));
    EXPECT(place.address != 0);
    EXPECT(gt_submission_claim(first, buffer, GT_WRITE, &place, NULL) == GT_IN_USE);
    EXPECT(gt_submission_claim(second, buffer, GT_WRITE, &place, NULL) == GT_IN_USE);
    EXPECT(gt_submission_claim(second, buffer, 7, &place, NULL) == GT_INVALID);
    EXPECT(gt_queue_fill(queue, buffer, 0, 8, "b", 1, NULL, NULL) == GT_IN_USE);
    OK(gt_submission_commit(first, NULL, NULL));
    OK(gt_submission_claim(second, buffer, GT_WRITE, &place, NULL));
    OK(gt_submission_claim(second, buffer, GT_READ, &place, NULL));
    gt_buffer_release(buffer);
    EXPECT(memory().live_bytes == 8);
    OK(gt_submission_commit(second, NULL, NULL));
    EXPECT(memory().live_bytes == 0);
    finish();
}

static gt_cancel *cancel;

static void on_signal(int number) {
    (void)number;
    gt_cancel_trigger(cancel);
}

static void a_wait_ends_by_deadline_signal_cancel_or_descriptor_and_can_be_repeated(void) {
    start(NULL);
    gt_gate *gate;
    gt_event *event = held(&gate);
    gt_descriptor *descriptor;
    OK(gt_event_descriptor(event, &descriptor, NULL));
    EXPECT(gt_event_wait(event, 1000000, NULL, NULL) == GT_TIMED_OUT);

    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    const struct itimerval often = {{0, 2000}, {0, 2000}}, never = {0};
    cancel = gt_cancel_new();
    EXPECT(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, NULL) == 0);
    EXPECT(gt_event_wait(event, FOREVER, NULL, NULL) == GT_INTERRUPTED);
    EXPECT(setitimer(ITIMER_REAL, &never, NULL) == 0);
    EXPECT(gt_event_wait(event, FOREVER, cancel, NULL) == GT_CANCELLED);
    EXPECT(gt_context_close(context, FOREVER, cancel, NULL, NULL) == GT_CANCELLED);
    gt_cancel_reset(cancel);

    bool finished;
    OK(gt_event_poll(event, &finished, NULL));
    EXPECT(!finished && !is_readable(descriptor, 0));
    OK(gt_mock_open(gate, NULL));
    EXPECT(is_readable(descriptor, FOREVER));
    OK(gt_event_wait(event, 0, cancel, NULL));
    gt_cancel_release(cancel);
    gt_descriptor_release(descriptor);
    gt_event_release(event);
    finish();
}

static void count(void *counter) {
    ++*(_Atomic int *)counter;
}

static void tokens_and_callbacks_come_back_once_after_the_work(void) {
    start(NULL);
    gt_gate *gate;
    gt_event *event = held(&gate);
    gt_owner *owner = gt_owner_new();
    gt_descriptor *descriptor;
    uint64_t tokens[2], sum = 0;
    size_t taken;
    _Atomic int calls = 0;
    OK(gt_owner_descriptor(owner, &descriptor, NULL));
    for (uint64_t token = 1; token <= 4; token *= 2) {
        OK(gt_event_keep_alive(event, owner, token, NULL));
    }
    OK(gt_event_release_after(event, count, (void *)&calls, false, NULL));
    OK(gt_context_trim(context, FOREVER, NULL, NULL));
    OK(gt_owner_drain(owner, tokens, 2, &taken, NULL));
    EXPECT(taken == 0 && calls == 0 && !is_readable(descriptor, 0));

    OK(gt_mock_open(gate, NULL));
    while (sum != 7) {
        EXPECT(sum < 7 && is_readable(descriptor, FOREVER));
        do {
            OK(gt_owner_drain(owner, tokens, 2, &taken, NULL));
            sum += (taken > 0 ? tokens[0] : 0) + (taken > 1 ? tokens[1] : 0);
        } while (taken == 2);
    }
    finish();
    EXPECT(gt_event_release_after(event, count, (void *)&calls, false, NULL) == GT_CLOSED);
    EXPECT(calls == 1 && gt_event_keep_alive(event, owner, 8, NULL) == GT_CLOSED);
    OK(gt_owner_drain(owner, tokens, 2, &taken, NULL));
    EXPECT(taken == 0);
    gt_descriptor_release(descriptor);
    gt_owner_release(owner);
    gt_event_release(event);
}

static void collect_in_the_second_round(void *garbage, uint32_t round) {
    if (round == 1) {
        gt_buffer_release(*(gt_buffer **)garbage);
        *(gt_buffer **)garbage = NULL;
    }
}

static void a_retry_says_when_to_collect_and_a_slot_is_released_once(void) {
    const gt_options options = {.size = sizeof options, .budget = 10 * MIB};
    start(&options);
    gt_slot garbage = {filled(8 * MIB, 'a'), gt_buffer_release}, retry = {NULL, gt_retry_release};
    gt_retry *made;
    gt_buffer *buffer;
    gt_error *error;
    EXPECT(gt_retry_new(NULL, FOREVER, &made, NULL) == GT_NULL);
    EXPECT(gt_retry_step(NULL, NULL) == GT_STEP_STOP);

    EXPECT(gt_context_take_pressure(context));
    OK(gt_retry_new(context, FOREVER, &made, NULL));
    EXPECT(gt_retry_step(made, NULL) == GT_STEP_COLLECT_YOUNG);
    EXPECT(gt_retry_step(made, NULL) == GT_STEP_COLLECT_ALL);
    EXPECT(gt_retry_step(made, NULL) == GT_STEP_STOP);
    gt_retry_release(made);

    OK(gt_retry_new(context, FOREVER, &made, NULL));
    retry.handle = made;
    EXPECT(gt_queue_alloc(queue, 6 * MIB, NULL, &error) == GT_NULL);
    EXPECT(gt_retry_step(made, error) == GT_STEP_STOP);
    gt_error_release(error);
    const gt_step steps[] = {GT_STEP_COLLECT_YOUNG, GT_STEP_COLLECT_ALL, GT_STEP_COLLECT_ALL,
                             GT_STEP_COLLECT_ALL, GT_STEP_STOP};
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        EXPECT(gt_queue_alloc(queue, 6 * MIB, &buffer, &error) == GT_OUT_OF_MEMORY);
        EXPECT(gt_retry_step(made, error) == steps[i]);
        gt_error_release(error);
    }

    gt_slot *slots[] = {&garbage, &retry, &garbage, NULL, &(gt_slot){0}};
    for (size_t i = 0; i < sizeof slots / sizeof *slots; i++) {
        gt_slot_release(slots[i]);
    }
    EXPECT(!garbage.handle && memory().live_buffers == 0);
    finish();
}

static void a_shortage_collects_and_then_gives_the_breakdown(void) {
    gt_buffer *garbage, *buffer, *none;
    const gt_options options = {.size = sizeof options,
                                .budget = 10 * MIB,
                                .collect = collect_in_the_second_round,
                                .collect_data = &garbage};
    start(&options);
    garbage = filled(8 * MIB, 'a');
    EXPECT(gt_context_take_pressure(context) && !gt_context_take_pressure(context));
    EXPECT(gt_queue_try_alloc(queue, 6 * MIB, &none, NULL) == GT_OUT_OF_MEMORY && garbage);
    OK(gt_queue_alloc(queue, 6 * MIB, &buffer, NULL));

    gt_error *error;
    gt_memory_stats breakdown = {.size = sizeof breakdown};
    EXPECT(gt_queue_alloc(queue, 6 * MIB, &none, &error) == GT_OUT_OF_MEMORY);
    OK(gt_error_memory(error, &breakdown));
    EXPECT(!gt_error_waiting_can_help(error) && !gt_error_waiting_can_help(NULL));
    EXPECT(breakdown.live_bytes == 6 * MIB && breakdown.limit_bytes == 10 * MIB);
    gt_error_release(error);

    gt_close_report report = {.size = sizeof report};
    OK(gt_context_close(context, FOREVER, NULL, &report, NULL));
    EXPECT(report.live_buffers == 1 && report.live_queues == 1 && !report.released);
    EXPECT(gt_queue_alloc(queue, 1, &none, NULL) == GT_CLOSED);
    gt_buffer_release(buffer);
    finish();
}

static void after_a_fork_or_shut_down_releases_are_silent_and_calls_are_refused(void) {
    start(NULL);
    gt_buffer *buffer = filled(8, 'a'), *none;
    int status;
    if (fork() == 0) {
        gt_status refusal = gt_queue_alloc(queue, 1, &none, NULL);
        gt_buffer_release(buffer);
        gt_queue_release(queue);
        _exit(refusal);
    }
    EXPECT(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == GT_FORKED);
    expect_bytes(buffer, "aaaaaaaa");
    gt_shut_down();
    EXPECT(gt_queue_alloc(queue, 1, &none, NULL) == GT_EXITING);
    gt_buffer_release(buffer);
    gt_queue_release(queue);
    const char *name = gt_context_name(context);
    gt_context_release(context);
    /* Another thread's call may still be using a handle that an exiting runtime has finalized. */
    EXPECT(strlen(name) > 0);
    /* What was abandoned is no leak. */
    _exit(0);
}

/* The program's own OpenCL objects. */
static void *cl_device, *cl_context;

static void *new_cl_queue(void) {
    void *made = cl.CreateCommandQueue(cl_context, cl_device, 0, NULL);
    EXPECT(made);
    return made;
}

static void *new_cl_buffer(size_t bytes) {
    void *made = cl.CreateBuffer(cl_context, 0, bytes, NULL, NULL);
    EXPECT(made);
    return made;
}

static void make_cl_context(void) {
    EXPECT((cl_device = load_opencl()));
    EXPECT((cl_context = cl.CreateContext(NULL, 1, &cl_device, NULL, NULL, NULL)));
}

/* Returns the native queue behind `queue`. */
static void *start_adopted(gt_ownership ownership) {
    make_cl_context();
    void *native = new_cl_queue();
    OK(gt_context_adopt("opencl", cl_context, NULL, ownership, NULL, &context, NULL));
    OK(gt_queue_adopt(context, native, ownership, &queue, NULL));
    return native;
}

/* Returns the user event that a queue now waits for. */
static void *hold_cl_queue(void *native) {
    void *gate = cl.CreateUserEvent(cl_context, NULL);
    EXPECT(gate && cl.EnqueueBarrierWithWaitList(native, 1, &gate, NULL) == 0);
    return gate;
}

static void open_cl_gate(void *gate) {
    EXPECT(cl.SetUserEventStatus(gate, 0) == 0 && cl.ReleaseEvent(gate) == 0);
}

static void a_buffer_outlasts_unseen_work_on_a_queue_that_has_recorded_its_use(void) {
    void *first = start_adopted(GT_BORROWED), *second = new_cl_queue(), *raw;
    gt_queue *side;
    gt_place place;
    OK(gt_context_raw(context, &raw, NULL));
    EXPECT(raw == cl_context);
    OK(gt_queue_adopt(context, second, GT_BORROWED, &side, NULL));
    gt_buffer *buffer = filled(8, 'a');
    OK(gt_queue_record_use(side, buffer, NULL));
    OK(gt_buffer_place(buffer, &place));

    char seen[8];
    void *gate = hold_cl_queue(second);
    EXPECT(cl.EnqueueReadBuffer(second, place.memory, 0, place.offset, 8, seen, 0, NULL, NULL) == 0);
    gt_buffer_release(buffer);
    gt_event *overwritten, *last;
    OK(gt_queue_alloc(queue, 8, &buffer, NULL));
    OK(gt_queue_fill(queue, buffer, 0, 8, "b", 1, &overwritten, NULL));
    /* It ends if it has other memory, and else must wait for the read. */
    gt_status status = gt_event_wait(overwritten, 100000000, NULL, NULL);
    EXPECT(status == GT_OK || status == GT_TIMED_OUT);

    OK(gt_queue_detach(side, FOREVER, NULL, &last, NULL));
    EXPECT(gt_queue_record_use(side, buffer, NULL) == GT_DETACHED);
    EXPECT(gt_event_wait(last, 1000000, NULL, NULL) == GT_TIMED_OUT);
    open_cl_gate(gate);
    OK(gt_event_wait(last, FOREVER, NULL, NULL));
    EXPECT(memcmp(seen, "aaaaaaaa", 8) == 0);
    expect_bytes(buffer, "bbbbbbbb");

    gt_event_release(overwritten);
    gt_event_release(last);
    gt_buffer_release(buffer);
    gt_queue_release(side);
    finish();
    EXPECT(cl.ReleaseCommandQueue(first) == 0 && cl.ReleaseCommandQueue(second) == 0);
    EXPECT(cl.ReleaseContext(cl_context) == 0);
}

static void a_refused_context_or_queue_stays_the_callers(void) {
    make_cl_context();
    const gt_options bad = {.size = sizeof bad, .pressure_threshold = 2};
    EXPECT(gt_context_adopt("opencl", NULL, NULL, GT_OWNED, NULL, &context, NULL) == GT_INVALID);
    EXPECT(gt_context_adopt("opencl", cl_context, NULL, 0, NULL, &context, NULL) == GT_INVALID);
    EXPECT(gt_context_adopt("opencl", cl_context, NULL, GT_OWNED, &bad, &context, NULL) == GT_INVALID);
    EXPECT(gt_context_adopt("opencl", cl_context, NULL, GT_OWNED, NULL, NULL, NULL) == GT_NULL);
    OK(gt_context_adopt("opencl", cl_context, cl_device, GT_OWNED, NULL, &context, NULL));

    void *native = new_cl_queue();
    gt_context *other;
    OK(gt_context_new("opencl", 0, NULL, &other, NULL));
    EXPECT(gt_queue_adopt(other, native, GT_OWNED, &queue, NULL) == GT_WRONG_CONTEXT);
    OK(gt_context_close(other, FOREVER, NULL, NULL, NULL));
    gt_context_release(other);
    EXPECT(gt_queue_adopt(context, NULL, GT_OWNED, &queue, NULL) == GT_INVALID);
    EXPECT(gt_queue_adopt(context, native, GT_OWNED, NULL, NULL) == GT_NULL && !queue);
    OK(gt_queue_adopt(context, native, GT_OWNED, &queue, NULL));
    gt_buffer *buffer = filled(8, 'a');
    expect_bytes(buffer, "aaaaaaaa");
    gt_buffer_release(buffer);
    finish();
}

static void imported_memory_comes_back_once_after_its_last_use_and_not_after_a_refusal(void) {
    void *native = start_adopted(GT_OWNED), *first = new_cl_buffer(8), *second = new_cl_buffer(8);
    gt_owner *owner = gt_owner_new();
    gt_descriptor *descriptor;
    gt_buffer *from, *to;
    _Atomic int calls = 0;
    void *counter = (void *)&calls;
    uint64_t tokens[2];
    size_t taken;
    OK(gt_owner_descriptor(owner, &descriptor, NULL));
    EXPECT(gt_queue_import(queue, first, 9, count, counter, false, &from, NULL) == GT_INVALID);
    EXPECT(gt_queue_import(queue, first, 8, count, counter, false, NULL, NULL) == GT_NULL);
    EXPECT(gt_queue_import(NULL, first, 8, count, counter, false, &from, NULL) == GT_NULL);
    EXPECT(gt_queue_import(queue, first, 8, NULL, NULL, false, &from, NULL) == GT_NULL);
    EXPECT(gt_queue_import_for_owner(queue, second, 9, owner, 1, &to, NULL) == GT_INVALID);
    OK(gt_queue_import(queue, first, 8, count, counter, false, &from, NULL));
    OK(gt_queue_import_for_owner(queue, second, 8, owner, 2, &to, NULL));
    EXPECT(memory().live_bytes == 0);

    void *gate = hold_cl_queue(native);
    OK(gt_queue_fill(queue, from, 0, 8, "ab", 2, NULL, NULL));
    OK(gt_queue_copy(queue, from, 0, to, 0, 8, NULL, NULL));
    gt_buffer_release(from);
    gt_buffer_release(to);
    OK(gt_context_trim(context, FOREVER, NULL, NULL));
    OK(gt_owner_drain(owner, tokens, 2, &taken, NULL));
    EXPECT(taken == 0 && calls == 0);

    open_cl_gate(gate);
    EXPECT(is_readable(descriptor, FOREVER));
    OK(gt_owner_drain(owner, tokens, 2, &taken, NULL));
    EXPECT(taken == 1 && tokens[0] == 2);
    char seen[8];
    EXPECT(cl.EnqueueReadBuffer(native, second, 1, 0, 8, seen, 0, NULL, NULL) == 0);
    EXPECT(memcmp(seen, "abababab", 8) == 0);
    EXPECT(cl.ReleaseMemObject(first) == 0 && cl.ReleaseMemObject(second) == 0);
    finish();
    EXPECT(calls == 1);
    gt_descriptor_release(descriptor);
    gt_owner_release(owner);
}

static bool snapshot_has(const char *text) {
    gt_snapshot *snapshot;
    OK(gt_context_snapshot(context, &snapshot, NULL));
    bool has = strstr(gt_snapshot_text(snapshot), text) != NULL;
    gt_snapshot_release(snapshot);
    return has;
}

/* The start of what a descriptor's file holds, until the next call. */
static const char *contents(int file) {
    static char text[1 << 16];
    ssize_t count = pread(file, text, sizeof text - 1, 0);
    EXPECT(count >= 0);
    text[count] = 0;
    return text;
}

static void labels_and_sites_name_the_holders_in_a_shortage_and_a_snapshot(void) {
    const char *line = "held: 3145728 bytes in 1 buffer labelled \"weights\" from model.c:12";
    gt_buffer *weights, *more;
    gt_error *error;
    gt_submission *open;
    gt_place place;
    start(&(gt_options){.size = sizeof(gt_options), .budget = 4 * MIB});
    OK(gt_queue_alloc(queue, 3 * MIB, &weights, NULL));
    OK(gt_buffer_set_label(weights, "weights", NULL));
    OK(gt_buffer_set_site(weights, "model.c:12", NULL));

    EXPECT(gt_buffer_set_label(weights, "\xff", NULL) == GT_INVALID);
    EXPECT(gt_buffer_set_label(weights, NULL, NULL) == GT_NULL);
    EXPECT(gt_buffer_set_site(NULL, "", NULL) == GT_NULL);
    EXPECT(gt_queue_set_label(NULL, "", NULL) == GT_NULL);
    EXPECT(gt_event_set_site(NULL, "", NULL) == GT_NULL);
    EXPECT(gt_context_snapshot(context, NULL, NULL) == GT_NULL);
    EXPECT(!*gt_snapshot_text(NULL) && !gt_context_has_diagnostics(NULL));
    OK(gt_queue_begin(queue, &open, NULL));
    OK(gt_submission_claim(open, weights, GT_READ, &place, NULL));
    EXPECT(gt_buffer_set_label(weights, "other", NULL) == GT_IN_USE);
    OK(gt_submission_commit(open, NULL, NULL));

    EXPECT(gt_queue_alloc(queue, 2 * MIB, &more, &error) == GT_OUT_OF_MEMORY);
    EXPECT(strstr(gt_error_message(error), line));
    gt_error_release(error);
    OK(gt_context_close(context, FOREVER, NULL, NULL, NULL));
    EXPECT(snapshot_has(line));
    gt_buffer_release(weights);
    EXPECT(!snapshot_has("held:"));
    finish();
}

static long milliseconds(void) {
    struct timespec now;
    EXPECT(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void a_stalled_wait_is_reported_once_on_stderr(void) {
    const char *start_of_report = "gpu-tether: wait (submission 1 on queue 1 \"compute\")";
    gt_gate *gate;
    start(&(gt_options){.size = sizeof(gt_options), .stall_threshold_ns = 1000000});
    OK(gt_queue_set_label(queue, "compute", NULL));
    gt_event *event = held(&gate);
    OK(gt_event_set_site(event, "main.c:7", NULL));

    int log = memfd_create("log", 0), errors = dup(2);
    dup2(log, 2);
    const long began = milliseconds();
    while (!strstr(contents(log), start_of_report)) {
        gt_event_wait(event, 2000000, NULL, NULL);
    }
    gt_event_wait(event, 5000000, NULL, NULL);
    dup2(errors, 2);
    const char *report = strstr(contents(log), start_of_report);
    EXPECT(strstr(report, "behind submission 1 on queue 1 \"compute\" from main.c:7"));
    /* A thread that loses its core for 250 ms between two slices has begun another wait. */
    EXPECT(!strstr(report + 1, start_of_report) || milliseconds() - began >= 250);
    OK(gt_mock_open(gate, NULL));
    gt_event_release(event);
    finish();
}

static void options_overrule_the_environment(void) {
    setenv("GPU_TETHER_DIAGNOSTICS", "1", 1);
    for (int option = -1; option <= 0; option++) {
        start(&(gt_options){.size = sizeof(gt_options), .diagnostics = option});
        EXPECT(gt_context_has_diagnostics(context) == (option == 0));
        finish();
    }
    setenv("GPU_TETHER_DIAGNOSTICS", "0", 1);
    start(&(gt_options){.size = sizeof(gt_options), .diagnostics = 1, .stall_threshold_ns = -1});
    gt_buffer *buffer = filled(8, 0);
    EXPECT(snapshot_has("held: 8 bytes in 1 buffer"));
    gt_buffer_release(buffer);
    finish();
}

static void the_history_is_written_in_each_format_and_a_refusal_leaves_the_file(void) {
    char path[] = "/tmp/gpu-tether-history-XXXXXX";
    int file = mkstemp(path);
    EXPECT(write(file, "kept", 4) == 4);
    gt_options options = {.size = sizeof options, .record_events = (size_t)1 << 29};
    EXPECT(gt_context_new("mock", 0, &options, &context, NULL) == GT_INVALID);
    start(NULL);
    EXPECT(gt_context_write_history(context, GT_HISTORY_TRACE, path, NULL) == GT_INVALID);
    finish();

    options.record_events = 100;
    start(&options);
    gt_buffer *buffer = filled(4321, 0);
    OK(gt_buffer_set_label(buffer, "weights", NULL));
    gt_buffer_release(buffer);
    EXPECT(gt_context_write_history(context, 0, path, NULL) == GT_INVALID);
    EXPECT(gt_context_write_history(context, GT_HISTORY_TRACE, NULL, NULL) == GT_NULL);
    EXPECT(gt_context_write_history(context, GT_HISTORY_TRACE, "/", NULL) == GT_OS);
    EXPECT(strcmp(contents(file), "kept") == 0);
    const char *marks[] = {[GT_HISTORY_TRACE] = ",4321,", [GT_HISTORY_TIMELINE] = "traceEvents",
                           [GT_HISTORY_PAGE] = "<svg"};
    for (gt_history_format format = GT_HISTORY_TRACE; format <= GT_HISTORY_PAGE; format++) {
        OK(gt_context_write_history(context, format, path, NULL));
        EXPECT(strstr(contents(file), marks[format]) && strstr(contents(file), "weights"));
    }
    unlink(path);
    finish();
}

static void a_launch_checks_stated_types_and_keeps_its_dimensions(void) {
    const char source[] = "kernel void count(global int *y, int add) { y[0] = get_work_dim() + add; }";
    const size_t ones[3] = {1, 1, 1};
    const int32_t digit = '0';
    gt_module *module;
    gt_kernel *kernel;
    OK(gt_context_new("opencl", GT_DEFAULT_DEVICE, NULL, &context, NULL));
    OK(gt_queue_new(context, &queue, NULL));
    OK(gt_module_load(context, source, strlen(source), NULL, &module, NULL));
    OK(gt_module_kernel(module, "count", &kernel, NULL));
    gt_buffer *buffer = filled(8, 0);
    gt_argument given[] = {
        {.kind = GT_WRITE | GT_INT32, .pointer = buffer, .bytes = 4},
        {.kind = GT_VALUE, .pointer = &digit, .bytes = sizeof digit},
    };
    OK(gt_queue_launch(queue, kernel, ones, NULL, given, 2, NULL, NULL));
    expect_bytes(buffer, "1");
    OK(gt_queue_launch_nd(queue, kernel, 2, ones, ones, given, 2, NULL, NULL));
    expect_bytes(buffer, "2");
    EXPECT(gt_queue_launch_nd(queue, kernel, 4, ones, NULL, given, 2, NULL, NULL) == GT_INVALID);

    const uint32_t wrong[][2] = {{GT_FLOAT32, 0}, {GT_INT64, 0}, {0, GT_FLOAT32}, {0, 0x7f00}};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        given[0].kind = GT_WRITE | wrong[i][0];
        given[1].kind = GT_VALUE | wrong[i][1];
        EXPECT(gt_queue_launch(queue, kernel, ones, NULL, given, 2, NULL, NULL) == GT_INVALID);
    }
    given[0].bytes = 9;
    given[1].kind = GT_VALUE;
    EXPECT(gt_queue_launch(queue, kernel, ones, NULL, given, 2, NULL, NULL) != GT_OK);
    gt_buffer_release(buffer);
    gt_kernel_release(kernel);
    gt_module_release(module);
    finish();
}

static bool passes(const char *name, void (*test)(void)) {
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        test();
        exit(0);
    }
    int status = 0, hundredths = 6000;
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (--hundredths == 0) {
            kill(child, SIGKILL);
        }
        usleep(10000);
    }
    printf("%s ... %s\n", name, status == 0 ? "ok" : hundredths > 0 ? "FAILED" : "HUNG");
    return status == 0;
}

#define FAILS(test) !passes(#test, test)

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "opencl") == 0) {
        return FAILS(a_buffer_outlasts_unseen_work_on_a_queue_that_has_recorded_its_use) +
               FAILS(a_launch_checks_stated_types_and_keeps_its_dimensions) +
               FAILS(a_refused_context_or_queue_stays_the_callers) +
               FAILS(imported_memory_comes_back_once_after_its_last_use_and_not_after_a_refusal);
    }
    return FAILS(devices_are_listed_and_bad_names_are_explained) +
           FAILS(null_and_bad_arguments_get_errors_and_change_nothing) +
           FAILS(structures_of_older_and_newer_callers_work) +
           FAILS(copies_pass_through_pinned_memory) +
           FAILS(conflicting_claims_are_refused_and_a_release_may_come_before_the_commit) +
           FAILS(a_wait_ends_by_deadline_signal_cancel_or_descriptor_and_can_be_repeated) +
           FAILS(tokens_and_callbacks_come_back_once_after_the_work) +
           FAILS(a_shortage_collects_and_then_gives_the_breakdown) +
           FAILS(a_retry_says_when_to_collect_and_a_slot_is_released_once) +
           FAILS(labels_and_sites_name_the_holders_in_a_shortage_and_a_snapshot) +
           FAILS(a_stalled_wait_is_reported_once_on_stderr) +
           FAILS(options_overrule_the_environment) +
           FAILS(the_history_is_written_in_each_format_and_a_refusal_leaves_the_file) +
           FAILS(after_a_fork_or_shut_down_releases_are_silent_and_calls_are_refused);
}
